"""ATen operators that reduce or accumulate along axes."""

import math
from collections.abc import Callable, Sequence

from tilewright.frontend import selecting
from tilewright.frontend.emitter import rank_of, shape_of
from tilewright.frontend.torch.node import Node, axes_of, translates
from tilewright.ir import index as ix
from tilewright.ir.expr import apply
from tilewright.ir.graph import Operator, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions

Axes = int | Sequence[int] | None


def _reduction(op: Operator, **attrs: str) -> Callable[..., Value]:
    def translate(emit: Node, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
        axes = axes_of(x, dim)
        result = emit(op(emit.tensor(x), axes=axes, **attrs))
        return result if keepdim else emit.squeeze(result, *axes)

    return translate


for _name, _combine in {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.items():
    translates(_name)(_reduction(reductions.reduce, combine=_combine))
translates("mean")(_reduction(reductions.mean))
translates("logsumexp")(_reduction(reductions.log_sum_exp))


@translates("any")
def _any(emit: Node, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    flags = emit.cast(x, "bool")
    return (
        flags
        if dim == []
        else _reduction(reductions.reduce, combine="max")(emit, flags, dim, keepdim)
    )


def _argument(combine: str) -> Callable[..., Value]:
    def translate(emit: Node, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        axes = axes_of(x, dim)
        rows = emit.widened(emit.reshape(x, [-1]) if dim is None or not axes else x)
        found = emit(reductions.arg_extreme(rows, combine=combine, axis=dim or 0))
        kept = emit.reshape(found, [1 if d in axes else n for d, n in enumerate(shape_of(x))])
        return kept if keepdim else emit.squeeze(kept, *axes)

    return translate


def _extreme(combine: str) -> Callable[..., Value | list[Value]]:
    def translate(
        emit: Node, x: Value, dim: int | None = None, keepdim: bool = False
    ) -> Value | list[Value]:
        values = _reduction(reductions.reduce, combine=combine)(emit, x, dim, keepdim)
        return values if dim is None else [values, _argument(combine)(emit, x, dim, keepdim)]

    return translate


def _accumulation(combine: str) -> Callable[..., Value]:
    def translate(emit: Node, x: Value, dim: int) -> Value:
        return (
            emit(reductions.cumulative(emit.tensor(x), combine=combine, axis=dim))
            if rank_of(x)
            else x
        )

    return translate


def _normalisation(op: Operator) -> Callable[..., Value]:
    return lambda emit, x, dim, half_to_float=False: emit(op(emit.tensor(x), axes=axes_of(x, dim)))


for _name in ("max", "min"):
    translates(f"arg{_name}")(_argument(_name))
    translates(_name)(_extreme(_name))
translates("cumsum")(_accumulation("add"))
translates("cumprod")(_accumulation("mul"))
translates("_softmax")(_normalisation(reductions.softmax))
translates("_log_softmax")(_normalisation(reductions.log_softmax))


@translates("var")
def _var(
    emit: Node,
    x: Value,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    x, axes = emit.tensor(x), axes_of(x, dim)
    squares = emit.map(lambda a, b: (a - b) * (a - b), x, emit(reductions.mean(x, axes=axes)))
    total = _reduction(reductions.reduce, combine="add")(emit, squares, dim, keepdim)
    lost = float(unbiased if correction is None else correction)
    count = emit.tensor(ix.product(shape_of(x)[d] for d in axes))
    return emit.map(lambda total, n: total / apply("max", n - lost, 0), total, count)


@translates("var_mean")
def _var_mean(
    emit: Node,
    x: Value,
    dim: Axes = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Value]:
    variance = _var(emit, x, dim, keepdim=keepdim, correction=correction)
    return [variance, _reduction(reductions.mean)(emit, x, dim, keepdim)]


@translates("linalg_vector_norm")
def _norm(emit: Node, x: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    def reduced(terms: Value, combine: str) -> Value:
        return _reduction(reductions.reduce, combine=combine)(emit, terms, dim, keepdim)

    sizes = emit(ew.absolute(emit.tensor(x)))
    if math.isinf(ord):
        return reduced(sizes, "max" if ord > 0 else "min")
    if ord == 0:
        return reduced(emit.cast(sizes, "bool"), "add")
    total = reduced(emit(ew.power(sizes, emit.tensor(ord))), "add")
    return emit(ew.sqrt(total) if ord == 2 else ew.power(total, emit.tensor(1 / ord)))


@translates("_cdist_forward")
def _cdist(emit: Node, a: Value, b: Value, p: float, compute_mode: int | None = None) -> Value:
    a, b = emit.unsqueeze(emit.tensor(a), -2), emit.unsqueeze(emit.tensor(b), -3)
    return _norm(emit, emit(ew.subtract(a, b)), p, -1)


@translates("_pdist_forward")
def _pdist(emit: Node, x: Value, p: float = 2) -> Value:
    n = shape_of(x)[0]
    pairs = selecting.true_positions(emit, emit(ew.less(emit.arange(n, 0, 2), emit.arange(n))))
    return emit(movement.gather(emit.reshape(_cdist(emit, x, x, p), [-1]), pairs, axis=0))
