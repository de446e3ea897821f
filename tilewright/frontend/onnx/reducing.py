"""Translates the ONNX operators that reduce or accumulate along axes."""

from collections.abc import Callable
from functools import partial

from tilewright.frontend import layers, selecting
from tilewright.frontend.emitter import Known, dtype_of, rank_of, shape_of
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Constant, Operator, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.shapes import axis_number


def _in_floats(translate: Callable[..., Value]) -> Callable[..., Value]:
    """Wrap a reduction so that it computes integers in float64, where sums cannot overflow."""

    def widely(emit: Node, x: Value, axes: Known | None = None, **attrs: int) -> Value:
        wide = emit.cast(x, "float64") if "int" in dtype_of(x) else x
        return emit.cast(translate(emit, wide, axes, **attrs), dtype_of(x))

    return widely


def _reduction(
    op: Operator,
    before: Callable[[Expr], Expr] | None = None,
    after: Callable[[Expr], Expr] | None = None,
    **attrs: str,
) -> Callable[..., Value]:
    def translate(
        emit: Node,
        x: Value,
        axes: Known | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        over = [] if axes is None or _is_empty(axes) else emit.numbers(axes)
        over = over or ([] if noop_with_empty_axes else list(range(rank_of(x))))
        x = emit.map(before, x) if before else x
        x = emit(op(x, axes=tuple(over), **attrs)) if over else x
        x = emit.map(after, x) if after else x
        return x if keepdims else emit.squeeze(x, *over)

    return translate


def _is_empty(axes: Known) -> bool:
    return isinstance(axes, Value) and 0 in shape_of(axes)


ReduceMean = _reduction(reductions.mean)
ReduceSum, ReduceProd, ReduceMax, ReduceMin = (
    _reduction(reductions.reduce, combine=combine) for combine in ("add", "mul", "max", "min")
)
ReduceL1 = _reduction(reductions.reduce, abs, combine="add")
ReduceL2 = _in_floats(
    _reduction(reductions.reduce, lambda x: x * x, partial(apply, "sqrt"), combine="add")
)
ReduceSumSquare = _reduction(reductions.reduce, lambda x: x * x, combine="add")
ReduceLogSum = _in_floats(_reduction(reductions.reduce, after=partial(apply, "log"), combine="add"))
ReduceLogSumExp = _in_floats(_reduction(reductions.log_sum_exp))


def _argument(combine: str) -> Callable[..., Value]:
    def translate(
        emit: Node, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        last = bool(select_last_index)
        found = emit(reductions.arg_extreme(x, combine=combine, axis=axis, last=last))
        return found if keepdims else emit.squeeze(found, axis)

    return translate


ArgMax, ArgMin = map(_argument, ("max", "min"))


def _accumulation(combine: str) -> Callable[..., Value]:
    def translate(
        emit: Node, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
    ) -> Value:
        def along(d: int) -> Value:
            form = {"exclusive": bool(exclusive), "reverse": bool(reverse)}
            return emit(reductions.cumulative(x, combine=combine, axis=d, **form))

        if isinstance(axis, Constant):
            return along(emit.numbers(axis)[0])
        every = selecting.stacked(emit, list(map(along, range(rank_of(x)))), 0)
        return emit(movement.gather(every, emit.reshape(axis, ()), axis=0))

    return translate


CumSum, CumProd = map(_accumulation, ("add", "mul"))


def _softmax_axes(emit: Node, x: Value, axis: int | None) -> tuple[int, ...]:
    """Return a softmax's axes. Before opset 13, they are `axis` and all the axes after it."""
    if emit.opset < 13:
        return tuple(range(axis_number(1 if axis is None else axis, rank_of(x)), rank_of(x)))
    return (axis_number(-1 if axis is None else axis, rank_of(x)),)


def Softmax(emit: Node, x: Value, *, axis: int | None = None) -> Value:
    return emit(reductions.softmax(x, axes=_softmax_axes(emit, x, axis)))


def LogSoftmax(emit: Node, x: Value, *, axis: int | None = None) -> Value:
    return emit(reductions.log_softmax(x, axes=_softmax_axes(emit, x, axis)))


def Hardmax(emit: Node, x: Value, *, axis: int | None = None) -> Value:
    axes, shape = _softmax_axes(emit, x, axis), shape_of(x)
    d, end = axes[0], axes[-1] + 1
    rows = emit.reshape(x, [*shape[:d], ix.product(shape[d:end]), *shape[end:]])
    places = emit.arange(shape_of(rows)[d], d, rank_of(rows))
    hot = emit(ew.equal(ArgMax(emit, rows, axis=d), places))
    return emit.reshape(emit.cast(hot, dtype_of(x)), shape)


def LpNormalization(emit: Node, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = {1: ReduceL1, 2: ReduceL2}[p](emit, x, [axis])
    return emit.map(lambda x, norm: te.select(apply("eq", norm, 0), 0, x / norm), x, norm)


def Einsum(emit: Node, *operands: Value, equation: str) -> Value:
    return layers.einsum(emit, equation, operands)
