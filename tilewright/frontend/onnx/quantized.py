"""Translates ONNX's quantised operators. Products are exact, with their sums in int32."""

from typing import Any

import numpy as np

from tilewright.base.dtypes import BYTES, HALVES, INTEGERS, NARROW
from tilewright.frontend import narrow, packing
from tilewright.frontend.emitter import dtype_of, like, rank_of, shape_of
from tilewright.frontend.layers import channel_affine, sliding
from tilewright.frontend.narrow import Narrow, held
from tilewright.frontend.onnx.node import Node
from tilewright.frontend.onnx.reader import any_dtype_name, dtype_name
from tilewright.frontend.packing import known
from tilewright.ir import index as ix
from tilewright.ir.graph import Constant, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, quantized
from tilewright.ops.narrow import in_range
from tilewright.ops.shapes import axis_number, replaced, require


def _along(emit: Node, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Shape a per-tensor, per-axis or per-block scale or zero point to broadcast with `x`."""
    if ix.product(shape_of(parameter)) == 1:
        return emit.reshape(parameter, ())
    d = axis_number(axis, rank_of(x))
    require(block_size >= 0, f"Its block_size is {block_size}, and must be positive.")
    own, length = shape_of(parameter), shape_of(x)[d]
    if len(own) > 1 and not block_size:
        return parameter
    wanted = replaced(shape_of(x), d, ix.ceil_div(length, block_size)) if block_size else (length,)
    gaps = (a - b for a, b in zip(own, wanted, strict=True))
    require(
        len(own) == len(wanted) and not any(isinstance(gap, int) and gap for gap in gaps),
        f"Its scales or zero points are {list(own)}, and {list(shape_of(x))} needs {list(wanted)}. "
        "Quantise the model again.",
    )
    if block_size:
        blocks = emit.map(lambda i: i / block_size, emit.arange(length))
        return emit(movement.gather(parameter, blocks, axis=d))
    return emit.reshape(parameter, replaced([1] * rank_of(x), d, *own))


def _is_zero(x: Value) -> bool:
    return isinstance(x, Constant) and not x.data.any()


def _is_packable(x: Value, scale: Value, zero: Value) -> bool:
    """Return whether a matrix and the parameters of its blocks are weights that can stay packed."""
    are_constants = all(isinstance(held(each), Constant) for each in (x, scale, zero))
    are_matrices = rank_of(x) == rank_of(scale) == 2 and ix.product(shape_of(scale)) != 1
    has_codes = dtype_of(held(x)) in BYTES or (dtype_of(x) == "float4_e2m1fn" and _is_zero(zero))
    return are_constants and are_matrices and has_codes


def _zero_of(x: Value, zero: Value | None) -> Value:
    """Return the zero point of `x`, in the type that holds its values."""
    if zero is None:
        return like(0, held(x))
    require(
        dtype_of(zero) == dtype_of(x),
        f"A zero point is {dtype_of(zero)}, and its tensor is {dtype_of(x)}. Give both one type.",
    )
    return held(zero)


def _centred(emit: Node, x: Value, zero: Value | None, axis: int) -> Value:
    return emit(quantized.centre(x, _along(emit, _zero_of(x, zero), x, axis), dtype="int16"))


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
    named = any_dtype_name(output_dtype) if output_dtype else "uint8"
    zero = zero or narrow.constant(np.zeros((), named))
    target, dtype = dtype_of(zero), dtype_name(precision) if precision else dtype_of(held(scale))
    scale, zero = (_along(emit, held(each), x, axis, block_size) for each in (scale, zero))
    if dtype_of(zero) in INTEGERS:
        codes = emit(quantized.quantize(emit.cast(held(x), dtype), emit.cast(scale, dtype), zero))
        codes = emit(in_range(codes, dtype=target)) if target in NARROW else codes
        return narrow.labelled(codes, target)
    require(target in NARROW, f"It quantises to {target}. Use integers, float8 or float4.")
    dtype = dtype if precision else "float32"  # as in ONNX Runtime, also for half floats
    codes = emit.widened(emit(ew.divide(emit.cast(held(x), dtype), emit.cast(scale, dtype))))
    if not _is_zero(zero):
        codes = emit(ew.add(codes, emit.cast(zero, dtype_of(codes))))
    return narrow.converted(emit, codes, target, bool(saturate))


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
    dtype = "float32" if isinstance(scale, Narrow) else dtype_of(scale)
    scale, zero = held(scale), _zero_of(x, zero)
    if block_size and _is_packable(x, scale, zero):
        parameters = known(scale, "scale"), known(zero, "zero point")
        result = packing.dequantized(emit, x, *parameters, axis_number(axis, 2), block_size)
    else:
        x = held(x)
        scale, zero = (_along(emit, each, x, axis, block_size) for each in (scale, zero))
        decode = quantized.dequantize_floats if dtype_of(x) in HALVES else quantized.dequantize
        result = emit(decode(x, emit.cast(scale, "float32"), zero))
    return emit.cast(result, dtype_name(output_dtype) if output_dtype else dtype)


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
