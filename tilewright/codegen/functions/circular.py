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

# The C library takes larger angles than these, with fused multiply-adds and without.
_FUSED_REACH, _REACH = 2.0**45, 2.0**23
_SHORT = 30  # a piece of π/2 of so many digits, times a number within `_REACH`, is exact

# All are over x², and those of the odd functions are of f(x) / x.
_SIN = Curve(lambda z: hypergeometric((), (1.5,), -z / 4), 0, 0.622)
_COS = Curve(lambda z: hypergeometric((), (0.5,), -z / 4), 0, 0.622, (1, -0.5))
_ASIN = Curve(partial(hypergeometric, (0.5, 0.5), (1.5,)), 0, 0.25)
_ATAN = Curve(lambda z: hypergeometric((1, 1), (1.5,), z / (1 + z)) / (1 + z), 0, 1)


def _reduced(x: Expr, has_fma: bool) -> tuple[Expr, Expr, Expr]:
    """Write |x| as n π/2 + r + low, working in float64. Return bits that end in n, r and low."""
    size = cast(abs(x), "float64")
    n, bits = nearest(size, 2 / math.pi)
    first, second, third, fourth = pieces(HALF_PI, *[places(size) + 1 if has_fma else _SHORT] * 3)
    exact = fma(n, -first, size)
    if x.dtype == "float32":
        wide = fma(n, -(third + fourth), fma(n, -second, exact))
        r = cast(wide, x.dtype)
        return cast(bits, "uint32"), r, cast(wide - cast(r, "float64"), x.dtype)
    product = n * -second
    r, lost = exact_sum(exact, product)
    if has_fma:
        return bits, r, fma(n, -third, lost + fma(n, -second, -product))
    r, lost = exact_sum(r, lost - n * third)
    return bits, r, lost - n * fourth


def _sine_terms(x: Expr, quarters: int, has_fma: bool) -> tuple[Expr, Expr, Expr]:
    """Return sin(|x| + quarters · π/2) as a sign bit, a large term and a small one."""
    bits, r, low = _reduced(x, has_fma)
    bits, square = bits + quarters, r * r
    half, top = 0.5 * square, np.finfo(x.dtype).bits - 1
    sine = fma(r * square, series(_SIN, square), fma(-half, low, low))
    rough = 1 - half
    cosine = fma(square * square, series(_COS, square), fma(-r, low, (1 - rough) - half))
    is_even = apply("eq", bits & 1, 0)
    return (bits >> 1) * 2**top, select(is_even, r, rough), select(is_even, sine, cosine)


def of_angle(name: str, x: Expr, has_fma: bool) -> Expr:
    """Return sin, cos or tan."""
    sign, large, small = _sine_terms(x, int(name == "cos"), has_fma)
    value, lost = exact_sum(large, small)
    if name == "tan":
        other_sign, *terms = _sine_terms(x, 1, has_fma)
        cosine, cosine_lost = exact_sum(*terms)
        ratio = value / cosine
        value, sign = ratio + fma(-ratio, cosine_lost, lost) / cosine, sign + other_sign
    value = flipped(value, sign if name == "cos" else sign + sign_bit(x))
    is_rare = abs(x) > (_FUSED_REACH if has_fma else _REACH)
    return Op("seldom", (is_rare, apply(name, x), value), x.dtype)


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
