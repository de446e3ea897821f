"""This module expands the elementary functions, which the C library would compute lane by lane.

Most come from `functions/`. The float32 exp, log, erf, tanh, sin and cos that networks are full of
have shorter forms here, whose coefficients are minimax fits. Each of those is within 1e-6 of the
true value, relative, and passes NaN on. exp flushes results below 1.7e-38 to zero, which keeps
denormals, and their cost, out of softmax.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.codegen.functions import circular, exponentials, logarithms, powers
from tilewright.codegen.functions.floats import clamp, fma, polynomial
from tilewright.codegen.halves import CONVERSIONS
from tilewright.ir.expr import Expr, Op, apply, bitcast, cast, const, rewrite, select

_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_VANISHES, _EXP_OVERFLOWS = -87.4, 89.0  # beyond these, exp is 0 and infinity
_ROUNDER = 1.5 * 2**23  # next to it, float32 holds only whole numbers
_EXP_SERIES = (1, 0.999999707, 0.499991483, 0.166676376, 0.0418980991, 0.00829028369)
_PI_PARTS = 3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15  # each a float32
# From x³ on. It overshoots a little at π/2, so that the clamp gives exactly 1 there.
_SINE_SERIES = (-0.166666575, 0.00833301087, -0.00019805404, 2.5985e-06)
_SINE_REACH = 2.0**20  # three parts of π are too few for larger arguments


def _exp(x: Expr) -> Expr:
    """Return exp(x) as 2^n * e^r, for x = n ln 2 + r."""
    x = clamp(x, _EXP_VANISHES, _EXP_OVERFLOWS)
    n, half_power = _nearest_power(x)
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return polynomial(r, [2 * c for c in _EXP_SERIES]) * half_power


def _decay(x: Expr) -> Expr:
    """Return exp(x) for x <= 0, without the care that only large and tiny results need."""
    x = apply("max", x, _EXP_VANISHES)
    n, half_power = _nearest_power(x)
    return polynomial(fma(n, -math.log(2), x), [2 * c for c in _EXP_SERIES]) * half_power


def _nearest_power(x: Expr) -> tuple[Expr, Expr]:
    """Return n nearest to x / ln 2, and 2^(n-1), which is 0 at the lowest x and never infinite."""
    rounder = _ROUNDER + 126  # adding it leaves the biased exponent in the low bits
    shifted = fma(x, 1 / math.log(2), rounder)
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
    finite = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, series))
    return select(x > 0, select(x < math.inf, finite, x), select(x >= 0, -math.inf, math.nan))


def _odd_sigmoid(x: Expr, reach: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """Evaluate a rational function that overshoots a little at ±reach, and clamp it to ±1."""
    x = clamp(x, -reach, reach)
    square = x * x
    return clamp(x * polynomial(square, above) / polynomial(square, below), -1, 1)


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
        shifted = fma(size, 1 / math.pi, 0.5) + _ROUNDER
        n = (shifted - _ROUNDER) - 0.5
    else:
        shifted = fma(size, 1 / math.pi, _ROUNDER)
        n = shifted - _ROUNDER
    r = size
    for part in _PI_PARTS:
        r = fma(n, -part, r)
    square = r * r
    value = clamp(fma(r * square, polynomial(square, _SINE_SERIES), r), -1, 1)
    sign = bitcast(shifted, "uint32") * 2**31
    if not is_cosine:
        sign = apply("xor", sign, bitcast(x, "uint32") & 2**31)
    near = bitcast(apply("xor", bitcast(value, "uint32"), sign), "float32")
    return Op("seldom", (size > _SINE_REACH, apply(name, x), near), "float32")


_SHORT_FORMS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "decay": _decay,
    "log": _log,
    "erf": _erf,
    "tanh": _tanh,
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "decay": exponentials.exp,
    "pow": powers.power,
    **{
        name: getattr(module, name)
        for module, names in (
            (exponentials, "exp expm1 sinh cosh tanh erf"),
            (logarithms, "log log1p asinh acosh atanh"),
            (circular, "asin acos atan atan2"),
        )
        for name in names.split()
    },
}


def expand_math(root: Expr, has_float16: bool = False, has_fma: bool = False) -> Expr:
    """Expand the elementary functions, and the conversions that have no instruction."""

    def expand(e: Expr) -> Expr:
        match e:
            case Op("cast", (x,), dtype) if has_float16 and "float16" in (x.dtype, dtype):
                return e
            case Op("cast", (x,), dtype) if (x.dtype, dtype) in CONVERSIONS:
                return CONVERSIONS[x.dtype, dtype](x)
            case Op("nearest", (x,)):
                rounder = const(_ROUNDER, "float32")
                return bitcast(x + rounder, "int32") - bitcast(rounder, "int32")
            case Op(name, (x,), "float32") if name in _SHORT_FORMS:
                return _SHORT_FORMS[name](x)
            case Op("sin" | "cos" as name, (x,), "float32") if has_fma:
                return _sine(name, x)
            case Op("sin" | "cos" | "tan" as name, (x,)):
                return circular.of_angle(name, x, has_fma)
            case Op("rem", (x, y), "float32" | "float64"):
                return powers.remainder(x, y, has_fma)
            case Op(name, args) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*args)
        return e

    return rewrite(root, None, expand)
