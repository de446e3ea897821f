"""This module expands float32 sin, cos, tan and pow for a GPU, which has no C library.

Each is within 1e-6 of the true value, relative, for any argument. Where float32 has too few bits,
the work is done in float64.
"""

import math
from collections.abc import Callable

from tilewright.codegen.vector_math import expand_math, polynomial
from tilewright.ir.expr import Expr, Op, apply, bitcast, cast, rewrite, select

# 1/π in pieces of 28 bits, so that a float32 times any of them is exact in float64.
_PIECES = 0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F
_INVERSE_PI = [piece * 2.0 ** (-28 * n) for n, piece in enumerate(_PIECES, 1)]
_SINE_SERIES = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(6)]
_BEYOND_FLOAT32 = 200.0  # as a power of 2


def _sine(x: Expr, phase: float = 0) -> Expr:
    """Return sin(x + phase π). Whole turns are dropped from each piece before they are added."""
    pieces = [cast(x, "float64") * piece for piece in _INVERSE_PI]
    first, *rest = (piece - 2 * apply("round", piece * 0.5) for piece in pieces)
    half_turns = sum(rest, first + phase if phase else first)
    whole = apply("round", half_turns)
    part = cast(half_turns - whole, "float32")
    size = part * polynomial(part * part, _SINE_SERIES)
    return select(_is_odd(whole), -size, size)


def _is_odd(x: Expr) -> Expr:
    return apply("eq", x - 2 * apply("floor", x * 0.5), 1)


def _log2(x: Expr) -> Expr:
    """Return log2 of a float64 that is positive, finite and normal."""
    root_half, one = 0x3FE6A09E667F3BCD, 1023 << 52
    moved = bitcast(x, "int64") + (one - root_half)
    m = bitcast((moved & (2**52 - 1)) + root_half, "float64")
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / k / math.log(2) for k in range(1, 15, 2)])
    return cast((moved >> 52) - 1023, "float64") + series


def _power(x: Expr, y: Expr) -> Expr:
    size = cast(abs(x), "float64")
    log = select(size > 0, select(size < math.inf, _log2(size), size), size - math.inf)
    exponent = select(apply("eq", log, 0), 0, cast(y, "float64") * log)
    exponent = apply("min", apply("max", exponent, -_BEYOND_FLOAT32), _BEYOND_FLOAT32)
    whole = apply("round", exponent)
    fraction = apply("exp", cast((exponent - whole) * math.log(2), "float32"))
    scale = bitcast((cast(whole, "int64") + 1023) * 2**52, "float64")
    magnitude = cast(cast(fraction, "float64") * scale, "float32")
    signed = select((bitcast(x, "int32") < 0) & _is_odd(y), -magnitude, magnitude)
    is_fraction = apply("xor", apply("eq", apply("floor", y), y), True)  # true for a NaN too
    has_no_root = (x < 0) & (x > -math.inf) & is_fraction
    is_one = apply("or", apply("eq", y, 0), apply("eq", x, 1))
    return select(is_one, 1, select(has_no_root, math.nan, signed))


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.5),
    "tan": lambda x: _sine(x) / _sine(x, 0.5),
    "pow": _power,
}


def expand_gpu_math(root: Expr) -> Expr:
    def expand(e: Expr) -> Expr:
        match e:
            case Op(name, args, "float32") if name in EXPANSIONS:
                return EXPANSIONS[name](*args)
        return e

    return expand_math(rewrite(root, None, expand), has_float16=True)
