"""This module expands exp and the functions that are made of it."""

import math
from decimal import Decimal

from tilewright.codegen.functions.fits import HALF_PI, LN2, Curve, hypergeometric, pieces
from tilewright.codegen.functions.floats import (
    bias,
    clamp,
    exact_sum,
    flipped,
    fma,
    nearest,
    odd_series,
    places,
    power_of_two,
    series,
    sign_bit,
)
from tilewright.ir.expr import Expr, apply, const, select

_ERF_ENDS, _TANH_ENDS = 6, 20  # from here on, they round to 1


def _sinh_ratio(square: Decimal) -> Decimal:
    return hypergeometric((), (1.5,), square / 4)


def _erf_ratio(square: Decimal) -> Decimal:
    return hypergeometric((0.5,), (1.5,), -square) * (2 / HALF_PI).sqrt()


_EXP = Curve(Decimal.exp, -0.347, 0.347, (1, 1))
# These three are of f(x) / x over x².
_SINH = Curve(_sinh_ratio, 0, 1)
_TANH = Curve(lambda z: _sinh_ratio(z) / hypergeometric((), (0.5,), z / 4), 0, 0.75**2)
_ERF = Curve(lambda z: _erf_ratio(z) - 1, 0, 1, (), lambda value: 1 / (1 + value))
# This is log(1 - erf(x)) over x - 1.
_LOG_ERFC = Curve(
    lambda z: (1 - (z + 1) * _erf_ratio((z + 1) ** 2)).ln(), 0, _ERF_ENDS - 1, (), Decimal.exp
)


def ln2_pieces(x: Expr) -> list[float]:
    """Return ln 2 as two floats. The first is so short that its product by an exponent is exact."""
    return pieces(LN2, places(x) - bias(x).bit_length() - 1)


def _reduced(x: Expr, offset: int, low: Expr | None = None) -> tuple[Expr, Expr, Expr]:
    """Write exp(x + low) as 2^n (1 + head + tail). Return bits that end in n + offset, and both."""
    n, bits = nearest(x, 1 / math.log(2), offset)
    first, second = ln2_pieces(x)
    head, rest = fma(n, -first, x), n * -second if low is None else fma(n, -second, low)
    r = head + rest
    return bits, head, fma(r * r, series(_EXP, r), rest)


def exp(x: Expr, low: Expr | None = None, power: int = 0) -> Expr:
    """Return exp(x + low) · 2^power, for a tiny `low`. With one, exact results come out exactly."""
    reach = (bias(x) + places(x) + 1) * math.log(2)
    bits, head, tail = _reduced(clamp(x, -reach, reach), 2 * bias(x) + power, low)
    if low is None:
        near_one = 1 + (head + tail)
    else:
        rough, lost = exact_sum(const(1, x.dtype), head)
        near_one = rough + (lost + tail)
    # Two factors reach the denormals and infinity, which one cannot. An underflow is slow.
    half = bits >> 1
    return near_one * power_of_two(half) * select(x < -reach, 0, power_of_two(bits - half))


def expm1(x: Expr) -> Expr:
    low, high = -(places(x) + 4) * math.log(2), (bias(x) + 1.25) * math.log(2)
    bits, head, tail = _reduced(clamp(x, low, high), bias(x) - 1)
    half = power_of_two(bits)  # 2^n itself could overflow
    value = 2 * fma(half, tail, fma(half, head, half - 0.5))
    return select(abs(x) < 2.0 ** -(places(x) + 2), x, value)


def sinh(x: Expr) -> Expr:
    size = abs(x)
    half = exp(size, power=-1)
    return flipped(select(size < 1, odd_series(_SINH, size), half - 0.25 / half), sign_bit(x))


def cosh(x: Expr) -> Expr:
    half = exp(abs(x), power=-1)
    return half + 0.25 / half


def _moderate_exp(x: Expr) -> Expr:
    """Return exp(x), for a result that is known to be normal."""
    bits, head, tail = _reduced(x, bias(x))
    scale = power_of_two(bits)
    return fma(head + tail, scale, scale)


def tanh(x: Expr) -> Expr:
    size = apply("min", abs(x), _TANH_ENDS)
    far = 1 - 2 / (_moderate_exp(2 * size) + 1)
    return flipped(select(size < math.sqrt(_TANH.high), odd_series(_TANH, size), far), sign_bit(x))


def erf(x: Expr) -> Expr:
    size = apply("min", abs(x), _ERF_ENDS)
    near = fma(size, series(_ERF, size * size), size)
    far = 1 - _moderate_exp(series(_LOG_ERFC, size - 1))
    return flipped(select(size < 1, near, far), sign_bit(x))
