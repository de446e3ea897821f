"""These operators scale each row of a product's input at run time, so that it fits a narrow type.

A row is held as codes, which are multiples of its scale. Scales are found without overflow or
underflow, so a row is as accurate at any magnitude, denormals included.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, bitcast, cast, select
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.elementwise import elementwise
from tilewright.ops.quantized import saturated
from tilewright.ops.reductions import reduced
from tilewright.ops.shapes import operator

_LEAST_NORMAL, _LEAST_DENORMAL = 2.0**-126, 2.0**-149
_BOOST = 2.0**24  # makes any denormal a normal number, whose reciprocal is finite
_LEAST_SCALE = 1e-30  # where a scale may not be denormal, even that of a row of zeros
_EXPONENT_BITS = 0x7F800000
_HALF_PEAK = 2.0**14  # a row's largest element becomes up to twice this, which float16 holds


def _largest(
    x: Tensor,
    axis: int,
    shared: Sequence[int],
    combine: str,
    term: Callable[[Expr], Expr],
    finish: Callable[[Expr], Expr] = lambda total: total,
) -> Tensor:
    """Reduce the terms of each row, and finish the largest result along the `shared` axes."""
    if not shared:
        return reduced("row_scales", x, [axis], combine, lambda at: term(x[at]), finish)
    rows = reduced("row_scales", x, [axis], combine, lambda at: term(x[at]))
    return reduced("row_scales", rows, shared, "max", rows.__getitem__, finish)


def _scale(extent: Expr, count: float) -> Expr:
    """Return the scale at which `count` codes cover an extent. A NaN is passed on.

    A denormal scale is coarse, so it is rounded up. Zeros get a scale of 1, as denormals are slow.
    """
    return select(apply("eq", extent, 0), 1, cast(extent / count + _LEAST_DENORMAL, "float32"))


@operator
def norm_scales(x: Tensor, *, axis: int, shared: Sequence[int], norm: float) -> Tensor:
    """Return the scale that gives each row along `axis` codes with the L2 norm `norm`.

    Rows that differ only along the `shared` axes get the largest of their scales.
    """

    def square(value: Expr) -> Expr:
        wide = cast(value, "float64")
        return wide * wide

    return _largest(x, axis, shared, "add", square, lambda s: _scale(apply("sqrt", s), norm))


@operator
def byte_ranges(x: Tensor, *, axis: int, shared: Sequence[int], top: int) -> Tensor:
    """Return a scale and a zero point, side by side, that fit each row along `axis` into 0..`top`.

    Rows that differ only along the `shared` axes get one range.
    """
    below = _largest(x, axis, shared, "peak", lambda value: -value)
    above = _largest(x, axis, shared, "max", lambda value: value)

    def element(*at: Dim) -> Expr:
        low, high = (apply("max", end[at[:-1]], 0) for end in (below, above))
        scale = _scale(cast(low, "float64") + cast(high, "float64"), top)
        return select(te.index(at[-1]) > 0, apply("round", low / scale), scale)

    return te.compute((*below.shape, 2), element, "row_scales")


@operator
def signed_byte_scales(x: Tensor, *, any_magnitude: bool) -> Tensor:
    """Return the scale that fits each row along the last axis into int8, with no zero point."""

    def scale(peak: Expr) -> Expr:
        return _scale(peak, 127) if any_magnitude else apply("max", peak / 127, _LEAST_SCALE)

    return _largest(x, -1, (), "max", abs, scale)


@operator
def half_scales(x: Tensor, *, axis: int, shared: Sequence[int]) -> Tensor:
    """Return the power of two that brings each row along `axis` to the top of float16's range.

    Only finite elements count, since float16 holds the others as they are.
    """

    def magnitude(value: Expr) -> Expr:
        return select(abs(value) < np.inf, abs(value), 0)

    def scale(peak: Expr) -> Expr:
        power = bitcast(apply("and", bitcast(peak, "uint32"), _EXPONENT_BITS), "float32")
        return apply("max", power * (1 / _HALF_PEAK), _LEAST_NORMAL)

    return _largest(x, axis, shared, "peak", magnitude, scale)


def _to_code(x: Expr, scale: Expr, zero: Expr, dtype: str, any_magnitude: bool = True) -> Expr:
    if any_magnitude:
        boost = select(scale < _LEAST_NORMAL, te.const(_BOOST, "float32"), 1)
        x, scale = x * boost, scale * boost
    return saturated(apply("fma", x, 1 / scale, zero), te.const(0, dtype))


def _to_code_up_to(x: Expr, scale: Expr, zero: Expr, top: int) -> Expr:
    code = _to_code(x, scale, zero, "uint8")
    return code if top == np.iinfo("uint8").max else apply("min", code, top)


to_codes = elementwise("quantize", _to_code)
to_bytes = elementwise("quantize", _to_code_up_to)
to_halves = elementwise("quantize", lambda x, scale: cast(x * (1 / scale), "float16"))
