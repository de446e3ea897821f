"""This module has the steps on the bits and digits of floats that the functions share."""

from collections.abc import Sequence

import numpy as np

from tilewright.codegen.functions.fits import Curve, fit
from tilewright.ir.expr import Expr, Operand, apply, bitcast, const

_GUARD_DIGITS = 3  # so that a polynomial is off by at most an eighth of the spacing above 1


def places(x: Expr) -> int:
    """Return the binary places that the type of `x` stores after the leading 1."""
    return int(np.finfo(x.dtype).nmant)


def bias(x: Expr) -> int:
    """Return the stored exponent of 1 in the type of `x`."""
    return int(np.finfo(x.dtype).maxexp) - 1


def to_bits(x: Expr) -> Expr:
    return bitcast(x, x.dtype.replace("float", "uint"))


def from_bits(bits: Expr) -> Expr:
    return bitcast(bits, bits.dtype.replace("uint", "float"))


def sign_bit(x: Expr) -> Expr:
    return to_bits(x) & 1 << np.finfo(x.dtype).bits - 1


def flipped(x: Expr, sign: Expr) -> Expr:
    """Return `x`, negated where a sign bit is set."""
    return from_bits(apply("xor", to_bits(x), sign))


def truncated(x: Expr, digits: int) -> Expr:
    """Return the leading binary digits of `x`. Products of such short numbers are exact."""
    return from_bits(to_bits(x) & -(1 << places(x) + 1 - digits))


def nearest(x: Expr, factor: float, offset: int = 0) -> tuple[Expr, Expr]:
    """Return the whole number n nearest to x · factor, and bits that end in n + offset."""
    rounder = 1.5 * 2 ** places(x) + offset  # next to it, there are only whole numbers
    shifted = fma(x, factor, rounder)
    return shifted - rounder, to_bits(shifted)


def power_of_two(bits: Expr) -> Expr:
    """Return the power of 2 whose stored exponent these bits end in."""
    return from_bits(bits * 2 ** places(from_bits(bits)))


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def exact_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """Return a rounded sum and what the rounding lost. `large` must be zero or the larger."""
    rounded = large + small
    return rounded, (large - rounded) + small


def clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def series(curve: Curve, z: Expr, digits: int | None = None) -> Expr:
    """Return P(z), where the curve is its k known terms plus z^k P(z)."""
    return polynomial(z, fit(curve, digits or places(z) + _GUARD_DIGITS))


def odd_series(curve: Curve, x: Expr) -> Expr:
    """Return f(x), given the curve of f(x) / x over x², which starts at 1."""
    square = x * x
    return fma(x * square, series(curve, square), x)
