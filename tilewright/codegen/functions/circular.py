"""This module expands sin, cos and tan, and their inverses."""

import math
from functools import partial

import numpy as np

from tilewright.codegen.functions.fits import HALF_PI, Curve, hypergeometric, pieces
from tilewright.codegen.functions.floats import (
    exact_sum,
    flipped,
    fma,
    nearest,
    places,
    series,
    sign_bit,
)
from tilewright.ir.expr import Expr, Op, apply, cast, const, select

_REACH = 2.0**23  # the C library takes larger arguments
_PIECE_DIGITS = 30  # so that a piece of π/2 times a number within reach is exact

# All are over x², and those of the odd functions are of f(x) / x.
_SIN = Curve(lambda z: hypergeometric((), (1.5,), -z / 4), 0, 0.617)
_COS = Curve(lambda z: hypergeometric((), (0.5,), -z / 4), 0, 0.617, (1, -0.5))
_ASIN = Curve(partial(hypergeometric, (0.5, 0.5), (1.5,)), 0, 0.25)
_ATAN = Curve(lambda z: hypergeometric((1, 1), (1.5,), z / (1 + z)) / (1 + z), 0, 1)


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Write |x| as n π/2 + r + low, working in float64. Return bits that end in n, r and low."""
    size = cast(abs(x), "float64")
    n, bits = nearest(size, 2 / math.pi)
    if x.dtype == "float32":
        first, second = pieces(HALF_PI, _PIECE_DIGITS)
        exact = fma(n, -second, fma(n, -first, size))
        r = cast(exact, x.dtype)
        return cast(bits, "uint32"), r, cast(exact - cast(r, "float64"), x.dtype)
    first, second, third, fourth = pieces(HALF_PI, *[_PIECE_DIGITS] * 3)
    exact = fma(n, -first, size)
    rough = fma(n, -second, exact)
    rest = fma(n, -third, fma(n, -second, exact - rough))
    r, lost = exact_sum(rough, rest)
    return bits, r, fma(n, -fourth, lost)


def _sine_terms(x: Expr, quarters: int) -> tuple[Expr, Expr, Expr]:
    """Return sin(|x| + quarters · π/2) as a sign bit, a large term and a small one."""
    bits, r, low = _reduced(x)
    bits, square = bits + quarters, r * r
    half, top = 0.5 * square, np.finfo(x.dtype).bits - 1
    sine = fma(r * square, series(_SIN, square), fma(-half, low, low))
    rough = 1 - half
    cosine = fma(square * square, series(_COS, square), fma(-r, low, (1 - rough) - half))
    is_even = apply("eq", bits & 1, 0)
    return (bits >> 1) * 2**top, select(is_even, r, rough), select(is_even, sine, cosine)


def _within_reach(name: str, x: Expr, value: Expr) -> Expr:
    return Op("seldom", (abs(x) > _REACH, apply(name, x), value), x.dtype)


def sin(x: Expr) -> Expr:
    sign, large, small = _sine_terms(x, 0)
    return _within_reach("sin", x, flipped(large + small, sign + sign_bit(x)))


def cos(x: Expr) -> Expr:
    sign, large, small = _sine_terms(x, 1)
    return _within_reach("cos", x, flipped(large + small, sign))


def tan(x: Expr) -> Expr:
    (sign, a, b), (other_sign, c, d) = _sine_terms(x, 0), _sine_terms(x, 1)
    (above, above_lost), (below, below_lost) = exact_sum(a, b), exact_sum(c, d)
    ratio = above / below
    ratio += fma(-ratio, below_lost, above_lost) / below
    return _within_reach("tan", x, flipped(ratio, sign + other_sign + sign_bit(x)))


def _angle(quarters: Expr, large: Expr, small: Expr) -> Expr:
    """Return quarters · π/2 + large + small, for up to two quarters."""
    first, second = pieces(HALF_PI, places(large) + 1)
    rough, lost = exact_sum(quarters * first, large)
    return rough + (lost + fma(quarters, second, small))


def _arcsine_terms(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return whether |x| > 1/2, and two terms that add up to acos |x| if so, else to asin |x|."""
    size = abs(x)
    is_far = size > 0.5
    square = select(is_far, fma(size, -0.5, 0.5), x * x)
    large = select(is_far, 2 * apply("sqrt", square), size)
    return is_far, large, large * square * series(_ASIN, square)


def asin(x: Expr) -> Expr:
    is_far, large, small = _arcsine_terms(x)
    far = _angle(const(1, x.dtype), -large, -small)
    return flipped(select(is_far, far, large + small), sign_bit(x))


def acos(x: Expr) -> Expr:
    is_far, large, small = _arcsine_terms(x)
    quarters = select(is_far, select(x < 0, const(2, x.dtype), 0), 1)
    sign = sign_bit(select(is_far, x, -x))
    return _angle(quarters, flipped(large, sign), flipped(small, sign))


def _arctangent(quarters: Expr, slope: Expr) -> Expr:
    """Return quarters · π/2 + atan(slope), for a slope within ±1."""
    square = slope * slope
    return _angle(quarters, slope, slope * square * series(_ATAN, square))


def atan(x: Expr) -> Expr:
    size = abs(x)
    is_steep = size > 1
    slope = select(is_steep, -1 / size, size)
    return flipped(_arctangent(cast(is_steep, x.dtype), slope), sign_bit(x))


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = select(is_steep, -run, rise) / select(is_steep, rise, run)
    slope = select(apply("eq", rise, run), cast(rise > 0, x.dtype), ratio)  # 0/0 and ∞/∞
    quarters = select(is_steep, 1, select(sign_bit(x) > 0, const(2, x.dtype), 0))
    return flipped(_arctangent(quarters, flipped(slope, sign_bit(x))), sign_bit(y))
