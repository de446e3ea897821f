"""This module expands log and the functions that are made of it.

For m near 1, log(m) is 2 atanh(s), where s = (m - 1) / (m + 1).
"""

import math
from functools import partial

from tilewright.codegen.functions.exponentials import ln2_pieces
from tilewright.codegen.functions.fits import Curve, hypergeometric
from tilewright.codegen.functions.floats import (
    bias,
    exact_sum,
    flipped,
    fma,
    from_bits,
    places,
    series,
    sign_bit,
    to_bits,
)
from tilewright.ir.expr import Expr, Operand, apply, cast, const, select

ATANH = Curve(partial(hypergeometric, (0.5, 1), (1.5,)), 0, 0.0295)  # atanh(s) / s over s²


def split_normal(x: Expr) -> tuple[Expr, Expr]:
    """Return n and m - 1, where a positive normal x is m · 2^n, with m between √½ and √2."""
    unit = 2 ** places(x)
    root_half = (bias(x) - 1) * unit + round((math.sqrt(2) - 1) * unit)
    moved = to_bits(x) + (bias(x) * unit - root_half)
    # The exponent becomes the last digits of a large float, since AVX2 cannot convert an int64.
    n = from_bits((moved >> places(x)) + (bias(x) + places(x)) * unit) - float(unit + bias(x))
    return n, from_bits((moved & unit - 1) + root_half) - 1


def split(x: Expr) -> tuple[Expr, Expr]:
    """Return the same as `split_normal`, for a denormal too."""
    is_tiny = x < 2.0 ** (1 - bias(x))
    n, f = split_normal(select(is_tiny, x * 2.0 ** places(x), x))
    return select(is_tiny, n - places(x), n), f


def _joined(n: Expr, f: Expr, low: Expr | None = None) -> Expr:
    """Return n ln 2 + log(1 + f) + low. Since 2s = f - sf, the largest term is exact."""
    first, second = ln2_pieces(f)
    s = f / (2 + f)
    square = s * s
    small = n * second if low is None else fma(n, second, low)
    return fma(n, first, f + fma(s, fma(2 * square, series(ATANH, square), -f), small))


def _with_edges(x: Expr, value: Expr) -> Expr:
    """Return the value of a logarithm of `x`, unless `x` is not positive and finite."""
    edge = select(x >= 0, const(-math.inf, x.dtype), math.nan)
    return select(x > 0, select(x < math.inf, value, x), edge)


def log(x: Expr) -> Expr:
    return _with_edges(x, _joined(*split(x)))


def _log1p(x: Expr, low: Operand = -0.0, power: Operand = -0.0) -> Expr:
    """Return log((1 + x + low) · 2^power), with a correction for the rounding of 1 + x."""
    rounded = 1 + x
    n, f = split_normal(rounded)
    return _with_edges(rounded, _joined(n + power, f, (x - (rounded - 1) + low) / rounded))


def log1p(x: Expr) -> Expr:
    return select(abs(x) < 2.0 ** -(places(x) + 2), x, _log1p(x))


def _area(x: Expr, large: Expr, small: Expr) -> Expr:
    """Return log(1 + large + small), or log(2x) for an `x` so large that they are equal."""
    is_huge, (total, lost) = x > 2.0 ** (places(x) + 2), exact_sum(large, small)
    return _log1p(select(is_huge, x, total), select(is_huge, 0, lost), cast(is_huge, x.dtype))


def asinh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    return flipped(_area(size, size, square / (1 + apply("sqrt", 1 + square))), sign_bit(x))


def acosh(x: Expr) -> Expr:
    t = x - 1
    return select(x < 1, math.nan, _area(x, apply("sqrt", fma(t, t, 2 * t)), t))


def atanh(x: Expr) -> Expr:
    size = abs(x)
    value = 0.5 * _log1p(fma(2 * size, size / (1 - size), 2 * size))
    return select(size > 1, math.nan, flipped(value, sign_bit(x)))
