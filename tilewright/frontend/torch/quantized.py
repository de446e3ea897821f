"""Translates the operators that PyTorch's quantisers write, which round and scale explicitly.

Each rounds in the type and the order that eager mode does, so both give the same integers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tilewright.base.dtypes import BYTES, INTEGERS
from tilewright.frontend import packing
from tilewright.frontend.emitter import dtype_of, rank_of, shape_of
from tilewright.frontend.torch.node import Node, Scalar, Translation, translates
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Constant, Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import quantized, reductions
from tilewright.ops.sampling import clamp
from tilewright.ops.shapes import axis_number, replaced

_EPSILON = float(np.finfo(np.float32).eps)


def _decomposed(names: str) -> Callable[[Translation], Translation]:
    return translates(" ".join(f"quantized_decomposed::{name}" for name in names.split()))


def _scalar(emit: Node, x: Scalar, dtype: str) -> Value:
    return emit.reshape(emit.tensor(x, dtype), ())


def _along(emit: Node, parameter: Value, x: Value, axis: int) -> Value:
    return emit.reshape(parameter, replaced([1] * rank_of(x), axis_number(axis, rank_of(x)), -1))


def _unclamped(
    emit: Node, x: Value, inverse: Value, zero: Scalar, rounds_first: bool = True
) -> Value:
    """Return the codes of `x`, as floats that are not clamped to their range yet."""

    def whole(x: Expr, inverse: Expr, zero: Expr) -> Expr:
        if rounds_first:
            return apply("round", x * inverse) + zero
        return apply("round", x * inverse + zero)

    dtype = "float64" if "float64" in (dtype_of(x), dtype_of(inverse)) else "float32"
    return emit.map(whole, *(emit.tensor(each, dtype) for each in (x, inverse, zero)))


def _clamped(emit: Node, codes: Value, low: Scalar, high: Scalar) -> Value:
    return emit.map(clamp, codes, *(_scalar(emit, end, dtype_of(codes)) for end in (low, high)))


def _dequantized(emit: Node, x: Value, scale: Value, zero: Value) -> Value:
    """Return (x - zero) · scale, if possible as the operator that integer products absorb."""
    if isinstance(zero, Constant) and dtype_of(x) in INTEGERS and emit.dtype == "float32":
        with np.errstate(invalid="ignore"):
            own = zero.data.astype(dtype_of(x))
        if np.array_equal(own, zero.data):
            return emit(quantized.dequantize(x, emit.cast(scale, "float32"), Constant(own)))
    return emit.map(lambda x, k, zero: (x - zero) * k, *map(emit.tensor, (x, scale, zero)))


@_decomposed("quantize_per_tensor")
def quantize_per_tensor(
    emit: Node, x: Value, scale: Scalar, zero: Scalar, low: Scalar, high: Scalar, dtype: Any = None
) -> Value:
    inverse = emit.cast(emit(ew.reciprocal(_scalar(emit, scale, "float64"))), "float32")
    return _clamped(emit, _unclamped(emit, x, inverse, _scalar(emit, zero, "int64")), low, high)


@_decomposed("dequantize_per_tensor")
def dequantize_per_tensor(
    emit: Node, x: Value, scale: Scalar, zero: Scalar, *unused: Any, **types: Any
) -> Value:
    return _dequantized(emit, x, _scalar(emit, scale, "float64"), _scalar(emit, zero, "int64"))


@_decomposed("quantize_per_channel")
def quantize_per_channel(
    emit: Node, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int, *dtype: Any
) -> Value:
    inverse, zeros = (_along(emit, each, x, axis) for each in (emit(ew.reciprocal(scales)), zeros))
    return _clamped(emit, _unclamped(emit, x, inverse, zeros), low, high)


@_decomposed("dequantize_per_channel")
def dequantize_per_channel(
    emit: Node, x: Value, scales: Value, zeros: Value | None, axis: int, *unused: Any, **types: Any
) -> Value:
    zeros = _along(emit, zeros, x, axis) if zeros else emit.number(0)
    return _dequantized(emit, x, _along(emit, scales, x, axis), zeros)


@_decomposed("quantize_per_token")
def quantize_per_token(
    emit: Node, x: Value, scales: Value, zeros: Value, low: int, high: int, *dtype: Any
) -> Value:
    codes = _unclamped(emit, x, emit(ew.reciprocal(scales)), zeros, rounds_first=False)
    return _clamped(emit, codes, low, high)


@_decomposed("dequantize_per_token")
def dequantize_per_token(
    emit: Node, x: Value, scales: Value, zeros: Value, *unused: Any, **types: Any
) -> Value:
    return _dequantized(emit, x, scales, zeros)


def _group_size(x: Value, scales: Value, given: int) -> Dim:
    """Return the length of a group. A row that has one scale may be shorter than a group."""
    return ix.minimum(given, shape_of(x)[-1]) if shape_of(scales)[-1:] == (1,) else given


@_decomposed("quantize_per_channel_group")
def quantize_per_channel_group(
    emit: Node,
    x: Value,
    scales: Value,
    zeros: Value,
    low: int,
    high: int,
    dtype: Any = None,
    group_size: int = 128,
) -> Value:
    groups = emit.reshape(x, [-1, _group_size(x, scales, group_size)])
    scales, zeros = (emit.reshape(each, [-1, 1]) for each in (scales, zeros))
    return emit.reshape(quantize_per_token(emit, groups, scales, zeros, low, high), shape_of(x))


@_decomposed("dequantize_per_channel_group")
def dequantize_per_channel_group(
    emit: Node,
    x: Value,
    scales: Value,
    zeros: Value | None,
    low: int,
    high: int,
    dtype: Any = None,
    group_size: int = 128,
    output_dtype: Any = None,
) -> Value:
    size, scales = _group_size(x, scales, group_size), emit.reshape(scales, [-1, 1])
    zeros = emit.expand(emit.reshape(zeros or emit.number(0), [-1, 1]), shape_of(scales))
    is_matrix = rank_of(x) == 2 and dtype_of(x) in BYTES and emit.dtype == "float32"
    match x, scales, zeros, size:
        case Constant(codes), Constant(k), Constant(points), int() if is_matrix and codes.size:
            return _packed(emit, codes, k, points, size)
    groups = _dequantized(emit, emit.reshape(x, [-1, size]), scales, zeros)
    return emit.reshape(groups, shape_of(x))


def _packed(emit: Node, x: np.ndarray, scales: np.ndarray, zeros: np.ndarray, size: int) -> Value:
    """Return a matrix that is quantised in groups of each row, stored in as few bits as hold it."""
    least = int(x.min())
    bits = 4 if int(x.max()) - least < 16 else 8
    codes = (x.astype(np.int16) - least).astype(np.uint8)
    scales, zeros = (each.astype(np.float32).reshape(len(x), -1) for each in (scales, zeros))
    return packing.tensor(emit, codes, scales, zeros - least, 1, size, bits)


def _range(emit: Node, x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """Return the lowest and the highest of the elements and zero."""
    x = emit.widened(x)
    low, high = (emit(reductions.reduce(x, combine=how, axes=axes)) for how in ("min", "max"))
    return emit.map(lambda x: apply("min", x, 0), low), emit(ew.relu(high))


@_decomposed("choose_qparams")
def choose_qparams(
    emit: Node, x: Value, low: int, high: int, eps: float, *dtype: Any
) -> list[Value]:
    def point(least: Expr, scale: Expr) -> Expr:
        return clamp(low - apply("round", least / scale), low, high)

    least, most = _range(emit, emit.reshape(x, [-1]), (0,))
    scale = emit.map(lambda a, b: apply("max", (b - a) / (high - low), eps), least, most)
    return [scale, emit.map(point, least, scale)]


@_decomposed("choose_qparams_symmetric")
def choose_symmetric(
    emit: Node, x: Value, low: int, high: int, eps: float, dtype: torch.dtype
) -> list[Value]:
    def scale_of(least: Expr, most: Expr) -> Expr:
        return apply("max", apply("max", -least, most) / ((high - low) / 2), eps)

    scale = emit.map(scale_of, *_range(emit, emit.reshape(x, [-1]), (0,)))
    return [scale, Constant(np.array([128 if dtype == torch.uint8 else 0]))]


@_decomposed("choose_qparams_per_token")
def choose_per_token(emit: Node, x: Value, *dtype: Any) -> list[Value]:
    ends = _range(emit, x, (rank_of(x) - 1,))
    scales = emit.map(lambda a, b: apply("max", apply("max", -a, b), 1e-5) / 127, *ends)
    return [scales, emit.expand(emit.number(0), shape_of(scales))]


@_decomposed("choose_qparams_per_token_asymmetric")
def choose_per_token_asymmetric(emit: Node, x: Value, *dtype: Any) -> list[Value]:
    def point(least: Expr, most: Expr, scale: Expr) -> Expr:
        below, above = least / scale, most / scale
        nearer = select((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
        return apply("round", clamp(nearer, -128, 127))

    ends = _range(emit, x, (rank_of(x) - 1,))
    scales = emit.map(lambda a, b: apply("max", (b - a) / 255, _EPSILON), *ends)
    return [scales, emit.map(point, *ends, scales)]


@_decomposed("convert_element_type")
def convert_element_type(emit: Node, x: Value, *dtype: Any) -> Value:
    return x


def _faked(emit: Node, x: Value, scale: Value, zero: Value, low: int, high: int) -> list[Value]:
    """Return `x` quantised and dequantised, and which of its elements needed no clamping."""
    scale = emit.cast(scale, "float32")
    codes = _unclamped(emit, x, emit(ew.reciprocal(scale)), zero, dtype_of(zero) in INTEGERS)
    kept = _clamped(emit, codes, low, high)
    args = (emit.cast(each, dtype_of(kept)) for each in (scale, zero))
    return [emit.map(lambda q, k, zero: (q - zero) * k, kept, *args), emit(ew.equal(kept, codes))]


@translates("fake_quantize_per_tensor_affine_cachemask")
def fake_per_tensor(
    emit: Node, x: Value, scale: Scalar, zero: Scalar, low: int, high: int
) -> list[Value]:
    return _faked(emit, x, _scalar(emit, scale, "float32"), _scalar(emit, zero, "int64"), low, high)


@translates("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_if_enabled(
    emit: Node, x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int
) -> list[Value]:
    rounded, within = fake_per_tensor(emit, x, scale, zero, low, high)
    is_on = _scalar(emit, enabled, "bool")
    pairs = (rounded, emit.cast(x, dtype_of(rounded))), (within, emit.tensor(1, "bool"))
    return [emit(ew.where(is_on, *pair)) for pair in pairs]


@translates("fake_quantize_per_channel_affine_cachemask")
def fake_per_channel(
    emit: Node, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int
) -> list[Value]:
    return _faked(emit, x, _along(emit, scales, x, axis), _along(emit, zeros, x, axis), low, high)
