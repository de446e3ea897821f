"""A variant computes a product by constant weights with narrower numbers. This module has them all.

Activations get their scales at run time, so no variant depends on calibration data.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.ir import BlockBuilder, Constant
from tilewright.ir import index as ix
from tilewright.ir.graph import Call, Value, tensor_type
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, packed, quantized, row_scales
from tilewright.transform.quantization.layers import Layer
from tilewright.transform.quantization.packed_products import multiply_packed

# By Cauchy and Schwarz, rows and columns with norms of so many steps cannot overflow an int32 sum.
_ROW_NORM, _COLUMN_NORM = 32000, 65000
_ROTATED = 32  # the elements that one Hadamard matrix mixes, which spreads an outlier over them all
_BUTTERFLY = np.array([[1, 1], [1, -1]], "float32")
_HADAMARD = Constant(reduce(np.kron, [_BUTTERFLY] * int(math.log2(_ROTATED))))
_GROUP = 32  # weights of 4 bits that share a scale
_NO_SHIFT = Constant(np.zeros((), "float32"))


@dataclass(frozen=True)
class Variant:
    name: str  # plans hold it
    precision: str  # what `--precision` calls it
    operands: str | None  # the type that it multiplies in, if it narrows more than the weights
    prepare: Callable[[Layer], Sequence[np.ndarray]]  # its constants, the weights first
    emit: Callable[..., Value]  # given a builder, the layer's call and those constants
    suits: Callable[[Layer], bool] = lambda layer: True


def _product(builder: BlockBuilder, call: Call, x: Value, weights: Value, dtype: str) -> Value:
    return builder.emit(Call(call.op, (x, weights), {**call.attrs, "dtype": dtype}))


def _floats(builder: BlockBuilder, call: Call) -> Value:
    """Return a layer's input in float32, which it is unless the model holds half floats."""
    x = call.args[0]
    return x if tensor_type(x).dtype == "float32" else builder.emit(ew.cast(x, dtype="float32"))


def _halves(layer: Layer, dtype: str) -> list[np.ndarray]:
    return [layer.weights.astype(numpy_type(dtype))]


def _half_weights(builder: BlockBuilder, call: Call, weights: Value) -> Value:
    return _product(builder, call, call.args[0], weights, "float32")


def _half_floats(builder: BlockBuilder, call: Call, weights: Value) -> Value:
    x = builder.emit(ew.cast(call.args[0], dtype=tensor_type(weights).dtype))
    return _product(builder, call, x, weights, "float32")


def _float16(builder: BlockBuilder, call: Call, weights: Value) -> Value:
    """Multiply in float16. Its range is short, so rows of any other type are scaled into it."""
    if tensor_type(call.args[0]).dtype == "float16":
        return _half_floats(builder, call, weights)
    x, call, rows = _rows(builder, call)
    step = builder.emit(row_scales.half_steps(x, **rows))
    sums = _product(builder, call, builder.emit(row_scales.in_halves(x, step)), weights, "float32")
    return builder.emit(ew.multiply(sums, step))


def _rounded(layer: Layer, weights: np.ndarray, dtype: str) -> list[np.ndarray]:
    """Return weights in whole steps, and each column's step and negated sum."""
    steps = abs(weights).max(layer.summed, keepdims=True) / np.iinfo(dtype).max
    if dtype == "int16":  # a window's norm is up to the root of its taps times one pixel's
        squares = np.square(weights, dtype="float64").sum(layer.summed, keepdims=True)
        norms = np.sqrt(squares * layer.taps)
        steps = np.maximum(steps, norms / _COLUMN_NORM)
    steps = np.maximum(steps, np.finfo("float32").tiny).astype("float32")
    whole = np.rint(weights / steps).astype(dtype)
    sums = whole.sum(layer.summed, keepdims=True).astype("float32")
    by_column = -1, *[1] * len(layer.window)
    return [whole, steps.reshape(by_column), -sums.reshape(by_column)]


def _in_int16(layer: Layer) -> list[np.ndarray]:
    return _rounded(layer, layer.weights, "int16")[:2]


def _in_int8(layer: Layer) -> list[np.ndarray]:
    return _rounded(layer, layer.weights, "int8")


def _rotated_in_int8(layer: Layer) -> list[np.ndarray]:
    blocks = layer.weights.reshape(-1, _ROTATED, layer.columns)
    return _rounded(layer, (_HADAMARD.data / _ROTATED @ blocks).reshape(-1, layer.columns), "int8")


def _rows(builder: BlockBuilder, call: Call) -> tuple[Value, Call, dict[str, object]]:
    """Return a layer's input, the call that takes it, and which of its rows share a scale.

    All pixels of an image do if windows overlap, since one sum then covers several.
    """
    x = _floats(builder, call)
    if call.op is linear.matmul:
        return x, call, {"axis": -1, "shared": ()}
    window = call.attrs["window"]
    pixels = tuple(range(2, 2 + len(window.size)))
    is_pointwise = max(window.size) == 1 and not any((*window.before, *window.after))
    if not is_pointwise:
        return x, call, {"axis": 1, "shared": pixels}
    for axis, step in zip(pixels, window.strides, strict=True):
        size = (tensor_type(x).shape[axis] + step - 1) // step
        x = builder.emit(movement.slice_(x, axis=axis, start=0, size=size, step=step))
    dense = replace(window, strides=(1,) * len(pixels))
    return x, replace(call, attrs={**call.attrs, "window": dense}), {"axis": 1, "shared": ()}


def _int16(builder: BlockBuilder, call: Call, weights: Value, steps: Value) -> Value:
    x, call, rows = _rows(builder, call)
    step = builder.emit(row_scales.norm_steps(x, norm=_ROW_NORM, **rows))
    whole = builder.emit(row_scales.in_steps(x, step, _NO_SHIFT, dtype="int16"))
    sums = _product(builder, call, whole, weights, "int32")
    return builder.emit(row_scales.in_floats(sums, steps, step))


def _int8(builder: BlockBuilder, call: Call, weights: Value, steps: Value, totals: Value) -> Value:
    emit, (x, call, rows) = builder.emit, _rows(builder, call)
    ranges = emit(row_scales.byte_ranges(x, **rows))
    *shape, _ = tensor_type(ranges).shape
    halves = (emit(movement.slice_(ranges, axis=len(shape), start=n, size=1)) for n in range(2))
    step, zero = (emit(movement.reshape(half, shape=tuple(shape))) for half in halves)
    if window := call.attrs.get("window"):  # zeros are padded in first, so they get the zero point
        sides = {"before": (0, 0, *window.before), "after": (0, 0, *window.after)}
        x, none = emit(movement.pad(x, **sides)), (0,) * len(window.size)
        call = replace(
            call, attrs={**call.attrs, "window": replace(window, before=none, after=none)}
        )
    whole = emit(row_scales.in_steps(x, step, zero, dtype="uint8"))
    sums = emit(ew.cast(_product(builder, call, whole, weights, "int32"), dtype="float32"))
    centred = emit(quantized.rescale(totals, zero, sums))
    return emit(row_scales.in_floats(centred, steps, step))


def _rotated_int8(builder: BlockBuilder, call: Call, *constants: Value) -> Value:
    x = _floats(builder, call)
    blocks = builder.emit(linear.rotate_blocks(x, _HADAMARD))
    rotated = builder.emit(movement.reshape(blocks, shape=tensor_type(x).shape))
    return _int8(builder, replace(call, args=(rotated, *call.args[1:])), *constants)


def _int8_weights(builder: BlockBuilder, call: Call, weights: Value, steps: Value) -> Value:
    return builder.emit(ew.multiply(_half_weights(builder, call, weights), steps))


def _in_int4(layer: Layer) -> list[np.ndarray]:
    groups = layer.weights.T.reshape(layer.columns, -1, _GROUP)
    low, high = np.minimum(groups.min(-1), 0), np.maximum(groups.max(-1), 0)
    steps = np.maximum((high - low) / 15, np.finfo("float16").smallest_subnormal).astype("float16")
    zeros = np.rint(-low / steps).clip(0, 15)
    codes = np.rint(groups / steps[..., None] + zeros[..., None]).clip(0, 15)
    return [each.data for each in packed.pack(codes, steps, zeros.astype("uint8"), 4)]


def _int4(
    builder: BlockBuilder, call: Call, *constants: Value, rounds_input: bool = False
) -> Value:
    depth, columns = ix.concrete(tensor_type(call.args[1]).shape, {})
    form = packed.Format(4, depth, columns, rounds_input=rounds_input)
    rounding = row_scales.signed_byte_steps, row_scales.in_steps
    return multiply_packed(builder, _floats(builder, call), list(constants), form, *rounding)


def _fits_float16(layer: Layer) -> bool:
    limits = np.finfo("float16")
    return bool(limits.smallest_normal <= abs(layer.weights).max() < limits.max)


def _has_blocks(layer: Layer, size: int) -> bool:
    return not layer.window and layer.depth % size == 0


def _has_groups(layer: Layer) -> bool:
    return _has_blocks(layer, _GROUP) and _fits_float16(layer)


# They are in order of their usual error, the smallest first.
_VARIANTS = (
    Variant(
        "float16_weights", "float16", None, partial(_halves, dtype="float16"), _half_weights,
        _fits_float16,
    ),
    Variant("int16", "int16", "int16", _in_int16, _int16),
    Variant(
        "float16", "float16", "float16", partial(_halves, dtype="float16"), _float16,
        _fits_float16,
    ),
    Variant("bfloat16", "bfloat16", "bfloat16", partial(_halves, dtype="bfloat16"), _half_floats),
    Variant("int8_weights", "int8", None, lambda layer: _in_int8(layer)[:2], _int8_weights),
    Variant(
        "int8_rotated", "int8", "int8", _rotated_in_int8, _rotated_int8,
        partial(_has_blocks, size=_ROTATED),
    ),
    Variant("int8", "int8", "int8", _in_int8, _int8),
    Variant("int4_weights", "int4", None, _in_int4, _int4, _has_groups),
    Variant("int4", "int4", "codes", _in_int4, partial(_int4, rounds_input=True), _has_groups),
)  # fmt: skip
VARIANTS = {variant.name: variant for variant in _VARIANTS}
