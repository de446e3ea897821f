"""Translates ONNX's quantised operators. Products are exact, with their sums in int32."""

from typing import Any

import numpy as np

from tilewright.base.dtypes import BYTES
from tilewright.frontend import packing
from tilewright.frontend.emitter import dtype_of, like, rank_of, shape_of
from tilewright.frontend.layers import channel_affine, sliding
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.onnx.reader import dtype_name
from tilewright.frontend.packing import Codes, known
from tilewright.ir import index as ix
from tilewright.ir.graph import Constant, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, quantized
from tilewright.ops.shapes import axis_number, replaced


def _along(emit: Node, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Shape a per-tensor, per-axis or per-block scale or zero point to broadcast with `x`."""
    if ix.product(shape_of(parameter)) == 1:
        return emit.reshape(parameter, ())
    d = axis_number(axis, rank_of(x))
    if block_size:
        blocks = emit.map(lambda i: i / block_size, emit.arange(shape_of(x)[d]))
        return emit(movement.gather(parameter, blocks, axis=d))
    if rank_of(parameter) > 1:
        return parameter
    return emit.reshape(parameter, replaced([1] * rank_of(x), d, *shape_of(parameter)))


def _are_known(x: Value, scale: Value, zero: Value) -> bool:
    """Return whether a matrix and the parameters of its blocks are all weights."""
    are_constants = all(isinstance(each, Constant) for each in (x, scale, zero))
    return are_constants and rank_of(scale) == 2 and ix.product(shape_of(scale)) != 1


def _centred(emit: Node, x: Value, zero: Value | None, axis: int) -> Value:
    return emit(quantized.centre(x, _along(emit, zero or like(0, x), x, axis), dtype="int16"))


def QuantizeLinear(
    emit: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = zero or Constant(np.zeros((), dtype_name(output_dtype) if output_dtype else "uint8"))
    scale, zero = (_along(emit, each, x, axis, block_size) for each in (scale, zero))
    dtype = dtype_name(precision) if precision else dtype_of(scale)
    return emit(quantized.quantize(emit.cast(x, dtype), emit.cast(scale, dtype), zero))


def DequantizeLinear(
    emit: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    zero = zero or like(0, x)
    if block_size and rank_of(x) == 2 and dtype_of(x) in BYTES and _are_known(x, scale, zero):
        assert isinstance(x, Constant)
        bits = x.bits if isinstance(x, Codes) else 8
        codes, zeros = packing.unsigned(x, known(zero, "zero point"), bits)
        scales, along = known(scale, "scale"), axis_number(axis, 2)
        result = packing.tensor(emit, codes, scales, zeros, along, block_size, bits)
    else:
        factor, zero = (_along(emit, each, x, axis, block_size) for each in (scale, zero))
        result = emit(quantized.dequantize(x, emit.cast(factor, "float32"), zero))
    return emit.cast(result, dtype_name(output_dtype) if output_dtype else dtype_of(scale))


def DynamicQuantizeLinear(emit: Node, x: Value) -> list[Value]:
    ends = emit(quantized.extremes(x))
    low, high = (emit.pick(ends, 0, n) for n in range(2))
    scale = emit(quantized.dynamic_scale(low, high))
    zero = QuantizeLinear(emit, emit(ew.negative(low)), scale)
    return [QuantizeLinear(emit, x, scale, zero), scale, zero]


def MatMulInteger(
    emit: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return emit.matmul(_centred(emit, a, a_zero, -2), _centred(emit, b, b_zero, -1), dtype="int32")


def ConvInteger(
    emit: Node,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Value:
    window.setdefault("kernel_shape", shape_of(w)[2:])
    args = _centred(emit, x, x_zero, 1), _centred(emit, w, w_zero, 0)
    return emit(linear.conv(*args, window=sliding(x, **window), groups=group, dtype="int32"))


def requantized(emit: Node, sums: Value, a: Value, b: Value, scale: Value, zero: Value) -> Value:
    """Quantise the integer sums of a product whose operands have the scales `a` and `b`."""
    factor = emit.map(lambda a, b, y: a * b / y, *map(emit.widened, (a, b, scale)))
    return emit(quantized.saturate(emit(quantized.rescale(sums, factor, like(0, factor))), zero))


def QLinearMatMul(
    emit: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    sums = MatMulInteger(emit, a, b, a_zero, b_zero)
    a_scale, scale, zero = (_along(emit, each, sums, -2) for each in (a_scale, scale, zero))
    return requantized(emit, sums, a_scale, _along(emit, b_scale, sums, -1), scale, zero)


def QLinearConv(
    emit: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attrs: Any,
) -> Value:
    sums = channel_affine(emit, ConvInteger(emit, x, w, x_zero, w_zero, **attrs), None, bias)
    parameters = (_along(emit, each, sums, 1) for each in (x_scale, w_scale, scale, zero))
    return requantized(emit, sums, *parameters)
