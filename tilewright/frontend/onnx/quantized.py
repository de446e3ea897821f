"""ONNX's quantised operators. Products are exact, in int32, through the usual contraction rule."""

from typing import Any

import numpy as np

from tilewright.frontend.emitter import dtype_of, rank_of, shape_of
from tilewright.frontend.onnx.layers import Conv
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.onnx.reader import dtype_name
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Constant, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions
from tilewright.ops.sampling import clamp
from tilewright.ops.shapes import axis_number, replaced


def _along(emit: Node, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, for the whole tensor, an axis or blocks, shaped to broadcast."""
    if ix.product(shape_of(parameter)) == 1:
        return emit.reshape(parameter, ())
    d = axis_number(axis, rank_of(x))
    if block_size:
        blocks = emit.map(lambda i: i / block_size, emit.arange(shape_of(x)[d]))
        return emit(movement.gather(parameter, blocks, axis=d))
    if rank_of(parameter) > 1:
        return parameter
    return emit.reshape(parameter, replaced([1] * rank_of(x), d, *shape_of(parameter)))


def centred(emit: Node, x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    wide = emit.cast(x, "int32")
    if zero is None:
        return wide
    return emit(ew.subtract(wide, emit.cast(_along(emit, zero, x, axis, block_size), "int32")))


def _saturated(x: Expr, zero: Expr) -> Expr:
    limits = np.iinfo(zero.dtype)
    shifted = apply("round", te.cast(x, "float32")) + te.cast(zero, "float32")
    return te.cast(te.cast(clamp(shifted, limits.min, limits.max), "int32"), zero.dtype)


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
    return emit.map(_saturated, emit(ew.divide(emit.cast(x, dtype), emit.cast(scale, dtype))), zero)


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
    factor = emit.cast(_along(emit, scale, x, axis, block_size), "float32")
    steps = emit.cast(centred(emit, x, zero, axis, block_size), "float32")
    result = emit(ew.multiply(steps, factor))
    return emit.cast(result, dtype_name(output_dtype) if output_dtype else dtype_of(scale))


def DynamicQuantizeLinear(emit: Node, x: Value) -> list[Value]:
    every = tuple(range(rank_of(x)))
    low, high = (
        emit.reshape(emit(reductions.reduce(x, combine=c, axes=every)), ()) for c in ("min", "max")
    )

    def step(low: Expr, high: Expr) -> Expr:
        span = apply("max", high, 0) - apply("min", low, 0)
        return te.select(span > 0, span / 255, 1)

    scale = emit.map(step, low, high)
    zero = emit.map(
        lambda low, k: _saturated(-apply("min", low, 0) / k, te.const(0, "uint8")), low, scale
    )
    return [QuantizeLinear(emit, x, scale, zero), scale, zero]


def MatMulInteger(
    emit: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return emit.matmul(centred(emit, a, a_zero, -2), centred(emit, b, b_zero, -1))


def ConvInteger(
    emit: Node,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **attrs: Any,
) -> Value:
    return Conv(emit, centred(emit, x, x_zero, 1), centred(emit, w, w_zero, 0), **attrs)


def _requantized(emit: Node, sums: Value, a: Value, b: Value, scale: Value, zero: Value) -> Value:
    factor = emit.map(lambda a, b, y: a * b / y, *map(emit.widened, (a, b, scale)))
    return emit.map(lambda n, k, z: _saturated(te.cast(n, k.dtype) * k, z), sums, factor, zero)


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
    by_row = (_along(emit, each, sums, -2) for each in (a_scale, scale, zero))
    a_scale, scale, zero = by_row
    return _requantized(emit, sums, a_scale, _along(emit, b_scale, sums, -1), scale, zero)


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
    sums = ConvInteger(emit, x, w, x_zero, w_zero, b=bias, **attrs)
    return _requantized(
        emit, sums, *(_along(emit, v, sums, 1) for v in (x_scale, w_scale, scale, zero))
    )
