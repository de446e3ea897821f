"""These operators convert floats and quantised integers, which stand for (x - zero) · scale."""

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

SMALLEST_STEP = 1e-30  # of a row of zeros, so that its reciprocal is finite


def _nearest(x: Expr) -> Expr:
    return Op("nearest", (x,), "int32")


def _clamp(x: Expr, zero: Expr) -> Expr:
    """Return `x` within the steps that the type has on either side of `zero`. NaN is the lowest."""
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
# These are the parts of the first two, which passes move and combine.
centre = elementwise("centre", _centre)
rescale = elementwise(
    "rescale", lambda x, scale, bias: apply("fma", cast(x, "float32"), scale, bias)
)
saturate = elementwise("saturate", saturated)
# This is `saturate` and then `centre`, without leaving float32.
whole_steps = elementwise("whole_steps", lambda x, zero: apply("round", _clamp(x, zero)))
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


def _in_steps(x: Expr, step: Expr, zero: Expr, dtype: str) -> Expr:
    return saturated(apply("fma", x, 1 / step, zero), te.const(0, dtype))


# This rounds an operand whose steps are found at run time.
in_steps = elementwise("quantize", _in_steps)
WITH_PARAMETERS = (quantize, dequantize, centre, rescale, saturate, whole_steps, pad_with)
