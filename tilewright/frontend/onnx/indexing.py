"""ONNX operators that gather, scatter and select by data."""

import math
from typing import Any

from tilewright.frontend import selecting
from tilewright.frontend.emitter import LARGEST_FOUND, dtype_of, like, rank_of, shape_of
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Constant, Operator, Value, Var
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, ordering, scattering
from tilewright.ops.shapes import axis_number, replaced, require


def Gather(emit: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    if isinstance(indices, Constant) and indices.data.size == 1:
        shape = replaced(shape_of(x), axis_number(axis, rank_of(x)), *indices.data.shape)
        return emit.reshape(emit.pick(x, axis, indices.data.item()), shape)
    return emit(movement.gather(x, indices, axis=axis))


def GatherElements(emit: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return emit(movement.gather_elements(x, indices, axis=axis))


def GatherND(emit: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return emit(movement.gather_nd(x, indices, batch=batch_dims))


def _scatter(emit: Node, op: Operator, *args: Value, reduction: str, **attrs: Any) -> Value:
    how = None if reduction == "none" else reduction
    return emit.cast(
        selecting.scatter(emit, op, *map(emit.widened, args), how=how, **attrs), dtype_of(args[0])
    )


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
    updates = emit.conformed(updates, (*outer, *shape_of(x)[ix.upper(depth) :]))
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

    places, ends = (
        emit.arange(size, axis, rank_of(wanted)),
        (emit.pick(values, 0, n) for n in (0, 1)),
    )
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


def _along(emit: Node, x: Value, axis: int | None) -> tuple[Value, int]:
    return (emit.reshape(x, [-1]), 0) if axis is None else (x, axis)


def Compress(emit: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = _along(emit, x, axis)
    return emit(movement.gather(x, selecting.true_positions(emit, condition), axis=axis))


def Unique(emit: Node, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = _along(emit, x, axis)
    items, *rest = selecting.unique(emit, emit.move_axis(x, axis, 0), bool(sorted))
    return [emit.move_axis(items, 0, axis), *rest]


def NonMaxSuppression(
    emit: Node,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    batch, classes, n = shape_of(scores)
    boxes = emit.conformed(boxes, (batch, n, 4))
    require(shape_of(boxes) == (batch, n, 4), "The boxes do not fit the scores.")
    if center_point_box:
        middle, size = emit.chunks(boxes, 2, 2)
        corners = (
            emit.map(lambda m, s, k: m + s * k, middle, size, like(k, size)) for k in (-0.5, 0.5)
        )
        boxes = emit.concat(list(corners), 2)
    ranked, order = selecting.top(emit, scores, n, 2, largest=True)
    most, overlap, lowest = (
        emit.reshape(given or default, ())
        for given, default in (
            (most, emit.number(0)),
            (iou_threshold, like(0, scores)),
            (score_threshold, like(-math.inf, scores)),
        )
    )
    in_order = emit(movement.gather_nd(boxes, emit.unsqueeze(order, -1), batch=1))
    stay = emit(ordering.survivors(in_order, emit(ew.less(lowest, ranked)), most, overlap))
    positions = selecting.true_positions(emit, stay)
    image, kind, _ = selecting.coordinates(emit, positions, (batch, classes, n))
    box = emit(movement.gather(emit.reshape(order, [-1]), positions, axis=0))
    return selecting.stacked(emit, [image, kind, box], 1)
