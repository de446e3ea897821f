"""Translates ONNX Runtime's quantised operators.

Most stand for a float operator between a DequantizeLinear and a QuantizeLinear, and are built so.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.frontend.emitter import dtype_of, like, rank_of, shape_of
from tilewright.frontend.layers import pooling, scaled
from tilewright.frontend.onnx import arithmetic, quantized, recurrent, reducing
from tilewright.frontend.onnx.microsoft import attention, normalization
from tilewright.frontend.onnx.microsoft.fused import plus
from tilewright.frontend.onnx.node import Node
from tilewright.ir.expr import apply
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, reductions
from tilewright.ops.shapes import require


def QuantizeLinear(
    emit: Node, x: Value, scale: Value, zero: Value | None = None, **attrs: int
) -> Value:
    return quantized.QuantizeLinear(emit, x, scale, zero, **attrs)


def DequantizeLinear(
    emit: Node, x: Value, scale: Value, zero: Value | None = None, **attrs: int
) -> Value:
    return quantized.DequantizeLinear(emit, x, scale, zero, **attrs)


def _quantized_as(emit: Node, x: Value, y: Value, scale: Value, zero: Value | None = None) -> Value:
    """Quantise the result `y`. Without a zero point, the codes take the type of the input `x`."""
    return QuantizeLinear(emit, y, scale, zero or like(0, x))


def _operands(emit: Node, args: Sequence[Value]) -> list[Value]:
    """Dequantise tensors that are each followed by their scale and zero point."""
    require(len(args) % 3 == 0, "Each tensor needs a scale and a zero point. Export it again.")
    return [DequantizeLinear(emit, *args[at : at + 3]) for at in range(0, len(args), 3)]


def QLinearAdd(emit: Node, *args: Value) -> Value:
    return _quantized_as(emit, args[0], emit(ew.add(*_operands(emit, args[:6]))), *args[6:])


def QLinearMul(emit: Node, *args: Value) -> Value:
    return _quantized_as(emit, args[0], emit(ew.multiply(*_operands(emit, args[:6]))), *args[6:])


def QLinearWhere(emit: Node, condition: Value, *args: Value) -> Value:
    chosen = emit(ew.where(condition, *_operands(emit, args[:6])))
    return _quantized_as(emit, args[0], chosen, *args[6:])


def QLinearConcat(emit: Node, scale: Value, zero: Value, *args: Value, axis: int) -> Value:
    return emit.concat([QuantizeLinear(emit, x, scale, zero) for x in _operands(emit, args)], axis)


def QLinearSigmoid(emit: Node, *args: Value) -> Value:
    y = arithmetic.Sigmoid(emit, DequantizeLinear(emit, *args[:3]))
    return _quantized_as(emit, args[0], y, *args[3:])


def QLinearLeakyRelu(emit: Node, *args: Value, alpha: float = 0.01) -> Value:
    y = arithmetic.LeakyRelu(emit, DequantizeLinear(emit, *args[:3]), alpha=alpha)
    return _quantized_as(emit, args[0], y, *args[3:])


def QLinearSoftmax(
    emit: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    x = DequantizeLinear(emit, x, x_scale, x_zero)
    y = reducing.Softmax(replace(emit, opset=opset), x, axis=axis)
    # ONNX Runtime divides the range from 0 to 1 into a whole number of codes.
    scale = emit.map(lambda k: 1 / apply("floor", 1 / k), scale)
    return QuantizeLinear(emit, y, scale, zero)


def QLinearGlobalAveragePool(emit: Node, *args: Value, channels_last: int = 0) -> Value:
    x = DequantizeLinear(emit, *args[:3])
    axes = range(1, rank_of(x) - 1) if channels_last else range(2, rank_of(x))
    return _quantized_as(emit, args[0], reducing.ReduceMean(emit, x, list(axes)), *args[3:])


def QLinearAveragePool(
    emit: Node, *args: Value, channels_last: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Value:
    channels = -1 if channels_last else 1
    x = emit.move_axis(DequantizeLinear(emit, *args[:3]), channels, 1)
    window = pooling(x, **attrs)
    if count_include_pad:  # Unlike AveragePool, this also counts what ceil_mode adds.
        sums = emit(linear.sum_pool(x, window=window))
        y = emit(ew.divide(sums, like(math.prod(attrs["kernel_shape"]), sums)))
    else:
        y = emit(linear.average_pool(x, window=window, count_padding=False))
    return _quantized_as(emit, args[0], emit.move_axis(y, 1, channels), *args[3:])


def QGemm(
    emit: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(
        (scale is None) == (zero is None),
        "It has only one of y_scale and y_zero_point. Give it both, or neither.",
    )
    a, b = (emit.move_axis(x, 0, 1) if flip else x for x, flip in ((a, transA), (b, transB)))
    sums = plus(emit, quantized.MatMulInteger(emit, a, b, a_zero, b_zero), c)
    a_scale = scaled(emit, a_scale, alpha)
    if scale and zero:
        return quantized.requantized(emit, sums, a_scale, b_scale, scale, zero)
    return _in_floats(emit, sums, a_scale, b_scale)


def _in_floats(emit: Node, sums: Value, a_scale: Value, b_scale: Value) -> Value:
    return emit(
        ew.multiply(emit.cast(sums, dtype_of(a_scale)), emit(ew.multiply(a_scale, b_scale)))
    )


def MatMulIntegerToFloat(
    emit: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    require(
        not a_zero or rank_of(a_zero) != 1 or shape_of(a_zero) == (1,),
        "An a_zero_point for each column is not supported. Quantise its input per tensor.",
    )
    sums = quantized.MatMulInteger(emit, a, b, a_zero, b_zero)
    return plus(emit, _in_floats(emit, sums, a_scale, b_scale), bias)


def DynamicQuantizeMatMul(
    emit: Node,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero = quantized.DynamicQuantizeLinear(emit, a)
    return MatMulIntegerToFloat(emit, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def QAttention(
    emit: Node,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    projected = MatMulIntegerToFloat(emit, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return attention.self_attention(emit, projected, mask_index, past, None, **attrs)


def QEmbedLayerNormalization(
    emit: Node,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *parameters: Value,
    epsilon: float = normalization.EPSILON,
) -> list[Value]:
    # `parameters` are the scales of the five weights, and then their zero points.
    rows = normalization.looked_up(emit, (words, positions, segments), (ids, None, segment_ids))
    weights = *rows[:2], rows[2] if segments else None, gamma, beta
    triples = zip(weights, parameters[:5], parameters[5:], strict=True)
    *rows, gamma, beta = (DequantizeLinear(emit, x, k, zero) for x, k, zero in triples if x)
    return normalization.normalized_embedding(emit, rows, gamma, beta, mask, epsilon)[:2]


def DynamicQuantizeLSTM(
    emit: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    p: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attrs: Any,
) -> list[Value]:
    # The input is rounded to 8 bits as a whole, and the batch's hidden state at every position.

    def weights(matrix: Value, *parameters: Value) -> Value:
        scale, zero = (emit.reshape(each, [shape_of(matrix)[0], 1, -1]) for each in parameters)
        return emit.move_axis(DequantizeLinear(emit, matrix, scale, zero), 1, 2)

    def rounded(values: Value) -> Value:
        return DequantizeLinear(emit, *quantized.DynamicQuantizeLinear(emit, values))

    if sequence_lens:  # Positions that no sequence reaches do not widen the range.
        longest = emit(reductions.reduce(emit.number(sequence_lens), combine="max", axes=(0,)))
        reached = emit(ew.less(emit.arange(shape_of(x)[0], 0, 3), longest))
        x = emit(ew.where(reached, x, like(0, x)))
    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    rest = b, sequence_lens, initial_h, initial_c, p
    return recurrent.LSTM(emit, rounded(x), w, r, *rest, round_state=rounded, **attrs)
