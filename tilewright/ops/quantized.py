"""These operators convert between floats and codes, which stand for (code - zero) · scale."""

from collections.abc import Sequence

import numpy as np

from tilewright.ir import te
from tilewright.ir.expr import Expr, Op, apply, cast, select
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ir.types import itemsize
from tilewright.ops.elementwise import elementwise
from tilewright.ops.movement import padded
from tilewright.ops.shapes import operator, require


def _nearest(x: Expr) -> Expr:
    return Op("nearest", (x,), "int32")


def _clamp(x: Expr, zero: Expr) -> Expr:
    """Clamp `x` so that adding `zero` keeps it in the range of that type. NaN goes lowest."""
    require(itemsize(zero.dtype) <= 2, f"It quantises to {zero.dtype}. Use 8 or 16 bits.")
    limits, x = np.iinfo(zero.dtype), cast(x, "float32")
    low, high = (limit - cast(zero, "float32") for limit in (limits.min, limits.max))
    x = select(x > low, x, low)
    return select(x < high, x, high)


def saturated(x: Expr, zero: Expr) -> Expr:
    return cast(_nearest(_clamp(x, zero)), zero.dtype) + zero


def _centre(x: Expr, zero: Expr, dtype: str) -> Expr:
    wide = "int32" if dtype == "float32" else dtype
    return cast(cast(x, wide) - cast(zero, wide), dtype)


def _dynamic_scale(low: Expr, high: Expr) -> Expr:
    return select(high > low, (high - low) / 255, 1)


quantize = elementwise("quantize", lambda x, scale, zero: saturated(x / scale, zero))
dequantize = elementwise("dequantize", lambda x, scale, zero: _centre(x, zero, "float32") * scale)
dequantize_floats = elementwise(
    "dequantize", lambda x, scale, zero: (cast(x, "float32") - cast(zero, "float32")) * scale
)
# Passes split `quantize` and `dequantize` into these parts, and combine those anew.
centre = elementwise("centre", _centre)
rescale = elementwise(
    "rescale", lambda x, scale, bias: apply("fma", cast(x, "float32"), scale, bias)
)
scaled_sigmoid = elementwise("sigmoid", lambda x, scale: scale / (1 + apply("exp", -x)))
saturate = elementwise("saturate", saturated)
# This is `saturate` and then `centre`, without leaving float32.
centred_codes = elementwise("centred_codes", lambda x, zero: apply("round", _clamp(x, zero)))
# This converts floats that hold small whole numbers.
to_integers = elementwise("to_integers", _nearest)
dynamic_scale = elementwise("dynamic_scale", _dynamic_scale)


@operator
def pad_with(x: Tensor, zero: Tensor, *, before: Sequence[Dim], after: Sequence[Dim]) -> Tensor:
    return padded(x, before, after, zero[[0] * zero.rank])


@operator
def extremes(x: Tensor) -> Tensor:
    """Return the lowest and the highest of all the elements and zero, found row by row."""

    def peak(sign: int) -> Expr:
        along, down = [te.axis(n) for n in x.shape[-1:]], [te.axis(n) for n in x.shape[:-1]]

        def of_row(*row: Dim) -> Expr:
            value = x[(*row, *along)]
            return te.reduce("peak", along, value if sign > 0 else -value)

        rows = te.compute(x.shape[:-1], of_row, "extremes")
        total = te.compute((), lambda: te.reduce("peak", down, rows[down]), "extremes")
        return apply("max", total[()], 0) * sign

    return te.compute((2,), lambda i: select(te.index(i) > 0, peak(1), peak(-1)), "extremes")


# `scales_as_data` keeps the scales and zero points of these operators out of the kernels' text.
WITH_PARAMETERS = (
    quantize,
    dequantize,
    centre,
    rescale,
    saturate,
    centred_codes,
    pad_with,
    scaled_sigmoid,
)
