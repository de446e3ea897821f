"""This module expands float32 sin, cos and tan for a GPU, which has no C library.

Each is within 1e-6 of the true value, relative, for any argument. Where float32 has too few bits,
the work is done in float64.
"""

import math
from collections.abc import Callable

from tilewright.codegen.functions.floats import polynomial
from tilewright.codegen.vector_math import expand_math
from tilewright.ir.expr import Expr, Op, apply, cast, rewrite, select

# 1/π in pieces of 28 bits, so that a float32 times any of them is exact in float64.
_PIECES = 0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F
_INVERSE_PI = [piece * 2.0 ** (-28 * n) for n, piece in enumerate(_PIECES, 1)]
_SINE_SERIES = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(6)]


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


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.5),
    "tan": lambda x: _sine(x) / _sine(x, 0.5),
}


def expand_gpu_math(root: Expr) -> Expr:
    def expand(e: Expr) -> Expr:
        match e:
            case Op(name, args, "float32") if name in EXPANSIONS:
                return EXPANSIONS[name](*args)
        return e

    return expand_math(rewrite(root, None, expand), has_float16=True)
