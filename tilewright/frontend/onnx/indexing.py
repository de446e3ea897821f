"""Translates the ONNX operators that gather, scatter and select by data."""

from typing import Any

from tilewright.frontend import selecting
from tilewright.frontend.emitter import LARGEST_FOUND, dtype_of, rank_of, shape_of
from tilewright.frontend.onnx.node import Node
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Constant, Operator, Value, Var
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, scattering
from tilewright.ops.shapes import axis_number, replaced, require


def Gather(emit: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    if isinstance(indices, Constant) and indices.data.size == 1:
        shape = replaced(shape_of(x), axis_number(axis, rank_of(x)), *indices.data.shape)
        return emit.reshape(emit.pick(x, axis, indices.data.item()), shape)
    return emit(movement.gather(x, indices, axis=axis))


def GatherElements(emit: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return emit(movement.gather_elements(x, indices, axis=axis))


def GatherND(emit: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    *outer, depth = shape_of(indices)
    require(isinstance(depth, int), f"Its rank depends on {depth}, the last size of its indices.")
    pairs = zip(shape_of(x)[:batch_dims], outer, strict=False)
    batch = [m if 1 in (n, m) else n for n, m in pairs]
    indices = emit.conformed(indices, (*batch, *outer[len(batch) :], depth))
    return emit(movement.gather_nd(x, indices, batch=batch_dims))


def _scatter(emit: Node, op: Operator, *args: Value, reduction: str, **attrs: Any) -> Value:
    if reduction == "none":
        return emit(op(*args, **attrs))
    result = selecting.scatter(emit, op, *map(emit.widened, args), how=reduction, **attrs)
    return emit.cast(result, dtype_of(args[0]))


def ScatterElements(
    emit: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    args = x, indices, emit.conformed(updates, shape_of(indices))
    return _scatter(emit, scattering.scatter_elements, *args, reduction=reduction, axis=axis)


Scatter = ScatterElements


def ScatterND(
    emit: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    *outer, depth = shape_of(indices)
    if not isinstance(depth, int):
        depth = rank_of(x) + len(outer) - rank_of(updates)
        indices = emit.conformed(indices, (*outer, depth))
    updates = emit.conformed(updates, (*outer, *shape_of(x)[depth:]))
    return _scatter(emit, scattering.scatter_nd, x, indices, updates, reduction=reduction)


def TensorScatter(
    emit: Node,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    rank, d = rank_of(cache), axis_number(axis, rank_of(cache))
    places = emit.arange(shape_of(update)[d], d, rank)
    if starts:
        places = emit(ew.add(places, emit.unsqueeze(starts, *range(1, rank))))
    if mode == "circular":
        places = emit(ew.modulo(places, emit.number(shape_of(cache)[d])))
    return ScatterElements(emit, cache, emit.expand(places, shape_of(update)), update, axis=d)


def OneHot(emit: Node, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    if isinstance(depth, Var):
        emit.on_unknown_size(depth)
    size = emit.size(emit.reshape(emit.number(depth), ()), LARGEST_FOUND)
    wanted = emit.unsqueeze(emit.number(indices), axis)

    def element(i: Expr, place: Expr, n: Expr, off: Expr, on: Expr) -> Expr:
        counted = te.select(i < 0, i + n, i) if emit.opset >= 11 else i
        return te.select(apply("eq", counted, place), on, off)

    places = emit.arange(size, axis, rank_of(wanted))
    ends = (emit.pick(values, 0, n) for n in (0, 1))
    return emit.map(element, wanted, places, emit.number(size), *ends)


def ReverseSequence(
    emit: Node, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    rank = rank_of(x)
    ends = emit.reshape(emit.number(lengths), replaced([1] * rank, batch_axis, *shape_of(lengths)))
    times = emit.arange(shape_of(x)[time_axis], time_axis, rank)
    sources = emit.map(lambda t, end: te.select(t < end, end - 1 - t, t), times, ends)
    return GatherElements(emit, x, emit.expand(sources, shape_of(x)), axis=time_axis)


def NonZero(emit: Node, x: Value) -> Value:
    return selecting.nonzero(emit, x)


def Compress(emit: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (emit.reshape(x, [-1]), 0) if axis is None else (x, axis)
    return emit(movement.gather(x, selecting.true_positions(emit, condition), axis=axis))
