"""This module expands pow and the remainder of floats. A result that a float can hold is exact."""

import math
from functools import reduce
from operator import mul

from tilewright.codegen.functions.exponentials import exp, ln2_pieces
from tilewright.codegen.functions.fits import LN2, Curve
from tilewright.codegen.functions.floats import (
    bias,
    clamp,
    flipped,
    fma,
    nearest,
    power_of_two,
    series,
    sign_bit,
    truncated,
)
from tilewright.codegen.functions.logarithms import ATANH, split, split_normal
from tilewright.ir.expr import Const, Expr, Op, apply, cast, const, select

_EXP2 = Curve(lambda z: (z * LN2).exp(), -0.5, 0.5)
_ATANH_FROM_FIFTH = ATANH._replace(function=lambda z: 3 * ATANH.function(z), known=(3, 1))
_HALF = 26  # the product of two float64 of so many digits is exact
# These powers take at most two roundings. Others are multiplied out only in a wider type.
_SHORT_POWERS = (-1, -0.5, 0.5, 1, 1.5, 2, 3)
_LONGEST_PRODUCT = 64


def power(x: Expr, y: Expr) -> Expr:
    if (k := _literal(y)) is not None:
        if k in _SHORT_POWERS:
            return _multiplied_out(x, k, x.dtype)
        if x.dtype == "float32" and 0 < abs(k) <= _LONGEST_PRODUCT and 2 * k % 1 == 0:
            return _multiplied_out(x, k, "float64")
    size = abs(x)
    usual = (_float32_power if x.dtype == "float32" else _float64_power)(size, y)
    extreme = select(apply("xor", size > 1, y > 0), 0, const(math.inf, x.dtype))
    is_extreme = apply("or", apply("eq", size, 0), apply("eq", size, math.inf))
    magnitude = select(is_extreme, extreme, usual)
    is_odd = apply("eq", y - 2 * apply("floor", y * 0.5), 1) & (abs(y) >= 1)
    signed = flipped(magnitude, select(is_odd, sign_bit(x), 0))
    has_no_root = (x < 0) & (x > -math.inf) & (apply("floor", y) < y)
    is_nan = apply("or", has_no_root, apply("or", apply("isnan", x), apply("isnan", y)))
    is_one = apply("or", apply("eq", y, 0), apply("eq", x, 1))
    return select(is_one, 1, select(is_nan, math.nan, signed))


def _literal(y: Expr) -> float | None:
    match y:
        case Const(number) | Op("cast", (Const(number),)):
            return const(number, y.dtype).value
    return None


def _multiplied_out(x: Expr, k: float, dtype: str) -> Expr:
    """Return x^k, for a multiple k of 1/2, from a square root and squares of a given type."""
    whole, factors = int(abs(k)), list[Expr]()
    if k % 1:  # the roots of -0 and -∞ count as those of 0 and ∞
        x = select(apply("eq", x, -math.inf), math.inf, x + 0)
        factors.append(cast(apply("sqrt", x), dtype))
    square = cast(x, dtype)
    for bit in range(whole.bit_length()):
        factors += [square] * (whole >> bit & 1)
        square *= square
    product = reduce(mul, factors)
    return cast(product if k > 0 else 1 / product, x.dtype)


def _float32_power(size: Expr, y: Expr) -> Expr:
    """Return 2^(y log2 size), by short polynomials in float64."""
    n, f = split_normal(cast(size, "float64"))
    s = f / (2 + f)
    square = s * s
    log2 = fma(fma(s * square, series(ATANH, square, 34), s), 2 / math.log(2), n)
    exponent = clamp(cast(clamp(y, -1e30, 1e30), "float64") * log2, -200, 200)
    whole, bits = nearest(exponent, 1, bias(exponent))
    r = exponent - whole
    return cast(fma(r, series(_EXP2, r, 28), 1) * power_of_two(bits), "float32")


def _float64_power(size: Expr, y: Expr) -> Expr:
    head, tail = _half_log(size)
    twice = 2 * clamp(y, -1e30, 1e30)
    short = truncated(twice, _HALF)
    low = fma(twice - short, head, twice * tail)
    return exp(short * head, clamp(low, -0.001, 0.001))  # it is larger only far out of range


def _half_log(x: Expr) -> tuple[Expr, Expr]:
    """Return log(x) / 2 to 64 digits, as a short float64 and the rest.

    It is n ln(2) / 2 + s + s³/3 + ..., whose first three terms each have a short and exact part.
    """
    n, f = split(x)
    inverse = 1 / (2 + f)
    s_head, f_head = truncated(f * inverse, 17), truncated(f, _HALF)
    s_tail = fma(-s_head, f - f_head, fma(-s_head, f_head, f - 2 * s_head)) * inverse
    s, head_square = s_head + s_tail, s_head * s_head
    square, cube = s * s, head_square * s_head
    third = truncated(cube * (1 / 3), _HALF)
    cube_rest = fma(s_tail, fma(s, s + s_head, head_square), fma(third, -3, cube))
    higher = fma(square * square * s, series(_ATANH_FROM_FIFTH, square, 66), cube_rest)
    first, second = ln2_pieces(x)
    whole, small = n * (first / 2), fma(higher, 1 / 3, fma(n, second / 2, s_tail))
    head = truncated(whole + s_head + third + small, _HALF)
    return head, (whole - head) + s_head + third + small


def remainder(x: Expr, y: Expr, has_fma: bool) -> Expr:
    """Return C's fmod, which the C library itself computes where the quotient is too long."""
    a, b = cast(abs(x), "float64"), cast(abs(y), "float64")
    quotient = apply("floor", a / b)  # the division may round up to the next whole number
    if has_fma:
        rest, reach = fma(-quotient, b, a), 2.0**52
    else:
        short = truncated(b, _HALF)
        rest, reach = (a - quotient * short) - quotient * (b - short), 2.0**_HALF
    value = flipped(cast(select(rest < 0, rest + b, rest), x.dtype), sign_bit(x))
    is_rare = apply("or", quotient >= reach, apply("eq", b, math.inf))
    return Op("seldom", (is_rare, apply("rem", x, y), value), x.dtype)
