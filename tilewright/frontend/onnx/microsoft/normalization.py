"""Translates ONNX Runtime's layer norms of a sum: of a residual connection, or of embeddings."""

from collections.abc import Sequence

from tilewright.frontend.emitter import like, shape_of
from tilewright.frontend.onnx import layers, reducing
from tilewright.frontend.onnx.microsoft.fused import plus
from tilewright.frontend.onnx.node import Node
from tilewright.ir.expr import apply
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.shapes import require

EPSILON = 1e-12  # the default of all these operators


def SkipLayerNormalization(
    emit: Node,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Value]:
    total = plus(emit, x, bias, skip)
    normal, *statistics = layers.LayerNormalization(emit, total, gamma, beta, epsilon=epsilon)
    return [normal, *statistics, total] if statistics else [normal]


def SkipSimplifiedLayerNormalization(
    emit: Node,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Value]:
    # Nothing is subtracted before the scaling, so the mean that this reports is zero.
    total = plus(emit, x, bias, skip)
    normal = layers.RMSNormalization(emit, total, gamma, epsilon=epsilon)
    squares = emit(reductions.mean(emit(ew.multiply(total, total)), axes=(-1,)))
    inverse = emit.map(lambda v: 1 / apply("sqrt", v + epsilon), squares)
    return [normal, emit.expand(like(0, total), shape_of(inverse)), inverse, total]


def looked_up(
    emit: Node, tables: Sequence[Value | None], ids: Sequence[Value | None]
) -> list[Value]:
    """Look `ids` up in the tables of words, positions and, if there is one, segments."""
    word_ids, position_ids, segment_ids = ids
    require(
        (segment_ids is None) == (tables[2] is None),
        "It has only one of segment_ids and segment_embedding. Give it both, or neither.",
    )
    assert word_ids
    places = word_ids, position_ids or emit.arange(shape_of(word_ids)[1]), segment_ids
    pairs = zip(tables, places, strict=True)
    return [emit(movement.gather(table, at, axis=0)) for table, at in pairs if table and at]


def normalized_embedding(
    emit: Node,
    rows: Sequence[Value],
    gamma: Value,
    beta: Value,
    mask: Value | None,
    epsilon: float,
) -> list[Value]:
    """Return the layer norm of the sum of `rows`, the count of each mask's ones, and the sum."""
    total = plus(emit, *rows)
    normal = layers.LayerNormalization(emit, total, gamma, beta, epsilon=epsilon)[0]
    if mask:
        return [normal, reducing.ReduceSum(emit, mask, [1], keepdims=0), total]
    return [normal, emit.expand(emit.number(0, "int32"), shape_of(total)[:1]), total]


def EmbedLayerNormalization(
    emit: Node,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,  # only guides ONNX Runtime's shape inference
) -> list[Value]:
    rows = looked_up(emit, (words, positions, segments), (ids, position_ids, segment_ids))
    return normalized_embedding(emit, rows, gamma, beta, mask, epsilon)
