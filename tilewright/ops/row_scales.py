"""These operators scale each row of a product's input at run time, so that it fits a narrow type.

A row is held as multiples of its step. Steps are found without overflow or underflow, so a row is
as accurate at any magnitude, denormals included.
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
        return reduced("steps", x, [axis], combine, lambda at: term(x[at]), finish)
    rows = reduced("steps", x, [axis], combine, lambda at: term(x[at]))
    return reduced("steps", rows, shared, "max", rows.__getitem__, finish)


def _step(extent: Expr, count: float) -> Expr:
    """Return the step of which so many cover an extent. A NaN is passed on.

    A denormal step is coarse, so it is rounded up. Zeros get a step of 1, as denormals are slow.
    """
    return select(apply("eq", extent, 0), 1, cast(extent / count + _LEAST_DENORMAL, "float32"))


@operator
def norm_steps(x: Tensor, *, axis: int, shared: Sequence[int], norm: float) -> Tensor:
    """Return the step that gives each row along `axis` an L2 norm of so many steps.

    Rows that differ only along the `shared` axes get the largest of their steps.
    """

    def square(value: Expr) -> Expr:
        wide = cast(value, "float64")
        return wide * wide

    return _largest(x, axis, shared, "add", square, lambda s: _step(apply("sqrt", s), norm))


@operator
def byte_ranges(x: Tensor, *, axis: int, shared: Sequence[int]) -> Tensor:
    """Return a step and a zero point, side by side, that fit each row along `axis` into uint8.

    Rows that differ only along the `shared` axes get one range.
    """
    below = _largest(x, axis, shared, "peak", lambda value: -value)
    above = _largest(x, axis, shared, "max", lambda value: value)

    def element(*at: Dim) -> Expr:
        low, high = (apply("max", end[at[:-1]], 0) for end in (below, above))
        step = _step(cast(low, "float64") + cast(high, "float64"), 255)
        return select(te.index(at[-1]) > 0, apply("round", low / step), step)

    return te.compute((*below.shape, 2), element, "steps")


@operator
def signed_byte_steps(x: Tensor) -> Tensor:
    """Return the step that fits each row along the last axis into int8, with no zero point."""
    return _largest(x, -1, (), "max", abs, lambda peak: _step(peak, 127))


@operator
def half_steps(x: Tensor, *, axis: int, shared: Sequence[int]) -> Tensor:
    """Return the power of two that brings each row along `axis` to the top of float16's range.

    Only finite elements count, since float16 holds the others as they are.
    """

    def magnitude(value: Expr) -> Expr:
        return select(abs(value) < np.inf, abs(value), 0)

    def step(peak: Expr) -> Expr:
        power = bitcast(apply("and", bitcast(peak, "uint32"), _EXPONENT_BITS), "float32")
        return apply("max", power * (1 / _HALF_PEAK), _LEAST_NORMAL)

    return _largest(x, axis, shared, "peak", magnitude, step)


def _in_steps(x: Expr, step: Expr, zero: Expr, dtype: str) -> Expr:
    boost = select(step < _LEAST_NORMAL, te.const(_BOOST, "float32"), 1)
    return saturated(apply("fma", x * boost, 1 / (step * boost), zero), te.const(0, dtype))


in_steps = elementwise("quantize", _in_steps)
in_halves = elementwise("quantize", lambda x, step: cast(x * (1 / step), "float16"))
in_floats = elementwise("dequantize", lambda sums, a, b: cast(sums, "float32") * a * b)
