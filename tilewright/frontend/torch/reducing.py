"""Translates the ATen operators that reduce or accumulate along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tilewright.frontend import selecting
from tilewright.frontend.emitter import rank_of, shape_of
from tilewright.frontend.torch.node import Node, axes_of, translates
from tilewright.ir import index as ix
from tilewright.ir.expr import apply
from tilewright.ir.graph import Call, Operator, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions

Axes = int | Sequence[int] | None


def _reduced(
    op: Callable[..., Call], emit: Node, x: Value, dim: Axes = None, keepdim: bool = False
) -> Value:
    axes = axes_of(x, dim)
    result = emit(op(emit.tensor(x), axes=axes))
    return result if keepdim else emit.squeeze(result, *axes)


def _combined(how: str, emit: Node, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return _reduced(partial(reductions.reduce, combine=how), emit, x, dim, keepdim)


def _arg(how: str, emit: Node, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dim)
    rows = emit.widened(emit.reshape(x, [-1]) if dim is None or not axes else x)
    found = emit(reductions.arg_extreme(rows, combine=how, axis=dim or 0))
    kept = emit.reshape(found, [1 if d in axes else n for d, n in enumerate(shape_of(x))])
    return kept if keepdim else emit.squeeze(kept, *axes)


def _extreme(
    how: str, emit: Node, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value | list[Value]:
    values = _combined(how, emit, x, dim, keepdim)
    return values if dim is None else [values, _arg(how, emit, x, dim, keepdim)]


def _accumulated(how: str, emit: Node, x: Value, dim: int) -> Value:
    return emit(reductions.cumulative(emit.tensor(x), combine=how, axis=dim)) if rank_of(x) else x


def _normalised(op: Operator, emit: Node, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return emit(op(emit.tensor(x), axes=axes_of(x, dim)))


for _name, _how in {"sum": "add", "prod": "mul"}.items():
    translates(_name)(partial(_combined, _how))
    translates(f"cum{_name}")(partial(_accumulated, _how))
for _how in ("max", "min"):
    translates(f"a{_how}")(partial(_combined, _how))
    translates(f"arg{_how}")(partial(_arg, _how))
    translates(_how)(partial(_extreme, _how))
translates("mean")(partial(_reduced, reductions.mean))
translates("logsumexp")(partial(_reduced, reductions.log_sum_exp))
translates("_softmax")(partial(_normalised, reductions.softmax))
translates("_log_softmax")(partial(_normalised, reductions.log_softmax))


@translates("any")
def _any(emit: Node, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    flags = emit.cast(x, "bool")
    return flags if dim == [] else _combined("max", emit, flags, dim, keepdim)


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
    total = _combined("add", emit, squares, dim, keepdim)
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
    return [variance, _reduced(reductions.mean, emit, x, dim, keepdim)]


@translates("linalg_vector_norm")
def _norm(emit: Node, x: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    sizes = emit(ew.absolute(emit.tensor(x)))
    if math.isinf(ord):
        return _combined("max" if ord > 0 else "min", emit, sizes, dim, keepdim)
    if ord == 0:
        return _combined("add", emit, emit.cast(sizes, "bool"), dim, keepdim)
    total = _combined("add", emit, emit(ew.power(sizes, emit.tensor(ord))), dim, keepdim)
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
