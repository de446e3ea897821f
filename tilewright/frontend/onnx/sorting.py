"""Translates the ONNX operators that sort."""

import math

from tilewright.frontend import selecting, sorting
from tilewright.frontend.emitter import Known, like, rank_of, shape_of
from tilewright.frontend.onnx.node import Node
from tilewright.ir.graph import Value
from tilewright.ops import suppression
from tilewright.ops.shapes import axis_number, require


def TopK(
    emit: Node, x: Value, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    (count,) = emit.sizes(k, shape_of(x)[axis_number(axis, rank_of(x))])
    return sorting.top(emit, x, count, axis, bool(largest))


def Unique(emit: Node, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (emit.reshape(x, [-1]), 0) if axis is None else (x, axis)
    items, *rest = sorting.unique(emit, emit.move_axis(x, axis, 0), bool(sorted))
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
    most = emit.reshape(most or emit.number(0), ())
    overlap = emit.reshape(iou_threshold or like(0, scores), ())
    lowest = emit.reshape(score_threshold or like(-math.inf, scores), ())
    order = emit(suppression.candidates(emit.unsqueeze(scores, -1), lowest))
    lists = emit(suppression.survivors(boxes, scores, order, most, overlap))
    positions = selecting.counted(emit, emit(suppression.listed_positions(lists)))
    return selecting.stacked(emit, selecting.coordinates(emit, positions, (batch, classes, n)), 1)
