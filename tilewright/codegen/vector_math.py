"""This module expands float32 exp, log, erf, tanh, sin and cos, which libm computes lane by lane.

Each is within 1e-6 of the true value, relative, and passes NaN on. exp flushes results below
1.7e-38 to zero, which keeps denormals, and their cost, out of softmax. The coefficients are
minimax fits.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.codegen.halves import CONVERSIONS
from tilewright.ir.expr import Expr, Op, Operand, apply, bitcast, cast, const, rewrite, select

_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_VANISHES, _EXP_OVERFLOWS = -87.4, 89.0  # beyond these, exp is 0 and infinity
_ROUNDER = 1.5 * 2**23  # next to it, float32 holds only whole numbers
_EXP_SERIES = (1, 0.999999707, 0.499991483, 0.166676376, 0.0418980991, 0.00829028369)
_PI_PARTS = 3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15  # each a float32
# From x³ on. It overshoots a little at π/2, so that the clamp gives exactly 1 there.
_SINE_SERIES = (-0.166666575, 0.00833301087, -0.00019805404, 2.5985e-06)
_SINE_REACH = 2.0**20  # three parts of π are too few for larger arguments


def _fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(result, x, coefficient)
    return result


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def _exp(x: Expr) -> Expr:
    """Return exp(x) as 2^n * e^r, for x = n ln 2 + r."""
    x = _clamp(x, _EXP_VANISHES, _EXP_OVERFLOWS)
    n, half_power = _nearest_power(x)
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    return polynomial(r, [2 * c for c in _EXP_SERIES]) * half_power


def _decay(x: Expr) -> Expr:
    """Return exp(x) for x <= 0, without the care that only large and tiny results need."""
    x = apply("max", x, _EXP_VANISHES)
    n, half_power = _nearest_power(x)
    return polynomial(_fma(n, -math.log(2), x), [2 * c for c in _EXP_SERIES]) * half_power


def _nearest_power(x: Expr) -> tuple[Expr, Expr]:
    """Return n nearest to x / ln 2, and 2^(n-1), which is 0 at the lowest x and never infinite."""
    rounder = _ROUNDER + 126  # adding it leaves the biased exponent in the low bits
    shifted = _fma(x, 1 / math.log(2), rounder)
    return shifted - rounder, bitcast(bitcast(shifted, "uint32") * 2**23, "float32")


def _log(x: Expr) -> Expr:
    """Return log(x) as n ln 2 + 2 atanh((m - 1) / (m + 1)), for x = m * 2^n with m near 1."""
    tiny = x < 2.0**-126
    root_half, one = 0x3F3504F3, 0x3F800000
    moved = bitcast(select(tiny, x * 2.0**24, x), "uint32") + (one - root_half)
    m = bitcast((moved & (2**23 - 1)) + root_half, "float32")
    n = cast(cast(moved / 2**23, "int32"), "float32") - select(tiny, 127 + 24, 127)
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
    finite = _fma(n, _LN2_HIGH, _fma(n, _LN2_LOW, series))
    return select(x > 0, select(x < math.inf, finite, x), select(x >= 0, -math.inf, math.nan))


def _odd_sigmoid(x: Expr, reach: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """Evaluate a rational function that overshoots a little at ±reach, and clamp it to ±1."""
    x = _clamp(x, -reach, reach)
    square = x * x
    return _clamp(x * polynomial(square, above) / polynomial(square, below), -1, 1)


def _erf(x: Expr) -> Expr:
    above = (1.12837915, 0.187480102, 0.052449586, 0.00366091041, 0.00028638697, 2.12752479e-06)
    below = (1.0, 0.499482806, 0.112978825, 0.0147604932, 0.00114400787, 3.89593815e-05)
    return _odd_sigmoid(x, 3.85, above, below)


def _tanh(x: Expr) -> Expr:
    above = (0.99999999, 0.134280224, 0.00355189072, 2.15634289e-05, 1.47575004e-08)
    below = (1.0, 0.467613469, 0.0260898475, 0.000337877899, 8.33178391e-07)
    return _odd_sigmoid(x, 8.5, above, below)


def _sine(name: str, x: Expr) -> Expr:
    """Return sin or cos as ±sin(r), for |x| = n π + r. The reduction needs a fused multiply-add."""
    size, is_cosine = abs(x), name == "cos"
    # The lowest bit of `shifted` says whether the sign changes.
    if is_cosine:
        shifted = _fma(size, 1 / math.pi, 0.5) + _ROUNDER
        n = (shifted - _ROUNDER) - 0.5
    else:
        shifted = _fma(size, 1 / math.pi, _ROUNDER)
        n = shifted - _ROUNDER
    r = size
    for part in _PI_PARTS:
        r = _fma(n, -part, r)
    square = r * r
    value = _clamp(_fma(r * square, polynomial(square, _SINE_SERIES), r), -1, 1)
    sign = bitcast(shifted, "uint32") * 2**31
    if not is_cosine:
        sign = apply("xor", sign, bitcast(x, "uint32") & 2**31)
    near = bitcast(apply("xor", bitcast(value, "uint32"), sign), "float32")
    return Op("seldom", (size > _SINE_REACH, apply(name, x), near), "float32")


_EXPANSIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "decay": _decay,
    "log": _log,
    "erf": _erf,
    "tanh": _tanh,
}


def expand_math(root: Expr, has_float16: bool = False, has_fma: bool = False) -> Expr:
    """Expand the functions above, and the conversions that the target has no instruction for."""

    def expand(e: Expr) -> Expr:
        match e:
            case Op("cast", (x,), dtype) if has_float16 and "float16" in (x.dtype, dtype):
                return e
            case Op("cast", (x,), dtype) if (x.dtype, dtype) in CONVERSIONS:
                return CONVERSIONS[x.dtype, dtype](x)
            case Op("nearest", (x,)):
                rounder = const(_ROUNDER, "float32")
                return bitcast(x + rounder, "int32") - bitcast(rounder, "int32")
            case Op(name, (x,), "float32") if name in _EXPANSIONS:
                return _EXPANSIONS[name](x)
            case Op("sin" | "cos" as name, (x,), "float32") if has_fma:
                return _sine(name, x)
        return e

    return rewrite(root, None, expand)
