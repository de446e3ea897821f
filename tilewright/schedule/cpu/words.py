"""These expressions put a product's operands into the 32-bit words that an instruction takes."""

import functools
import math
from collections.abc import Sequence

from tilewright.ir.expr import Expr, Op, apply, bitcast, cast, const, select
from tilewright.ir.matrix import WORD
from tilewright.ir.types import itemsize

_HIGH_HALF, _FINITE_HIGH_HALF = 0xFFFF0000, 0xBFFF0000  # the second clears a bit of the exponent
# A number is multiplied by one of these factors and then truncated to bfloat16. NEAREST adds half a
# unit in the last place on average, and BELOW leaves a low part that is never zero.
NEAREST, DOWN, BELOW = 1 + 2**-8.5, 1.0, 1 - 2**-12


def word_of(elements: Sequence[Expr]) -> Expr:
    """Return elements side by side in one unsigned integer, the first in the lowest bits."""
    bits = 8 * itemsize(elements[0].dtype)
    whole = f"uint{bits * len(elements)}"
    each = (cast(bitcast(e, f"uint{bits}"), whole) for e in elements)
    moved = (e * 2 ** (bits * n) if n else e for n, e in enumerate(each))
    return functools.reduce(functools.partial(apply, "or"), moved)


def in_planes(elements: Sequence[Expr], dtype: str, rounding: float) -> list[Expr]:
    """Convert elements to `dtype`, and return one word of them for each plane."""
    if dtype == "bfloat16" and elements[0].dtype in ("float16", "float32"):
        parts = zip(*(_split(cast(e, "float32"), rounding) for e in elements), strict=True)
        return [apply("or", apply("shr", first, 16), second) for first, second in parts]
    if itemsize(dtype) == 1 and elements[0].dtype != dtype:
        return [apply("xor", word_of(elements), 0x80808080)]  # moves each byte by 128
    return [word_of([cast(e, dtype) for e in elements])]


def decoded(stored: Expr, own: str, dtype: str, rounding: float) -> list[Expr]:
    """Return the planes of a weight's elements of type `own`, which `word_of` put side by side."""
    if (own, dtype) == ("int8", "int16"):
        return [Op("spread", (stored,), WORD)]
    bits = 8 * itemsize(own)
    each = (apply("shr", stored, at) for at in range(0, 8 * itemsize(stored.dtype), bits))
    return in_planes([bitcast(cast(e, f"uint{bits}"), own) for e in each], dtype, rounding)


def _split(x: Expr, rounding: float) -> tuple[Expr, Expr]:
    """Return the bits of a high and a low part of `x`, each a bfloat16 in the top of a word.

    An infinity or NaN goes into the low part, beside a high part of about ±1. Then it is multiplied
    only by parts that have the other operand's sign, and are zero only if that operand is.
    """
    near = x if rounding == DOWN else x * rounding
    mask = select(abs(near) < math.inf, const(_HIGH_HALF, WORD), _FINITE_HIGH_HALF)
    high = apply("and", bitcast(near, WORD), mask)
    low = (x - bitcast(high, "float32")) * NEAREST
    return high, apply("and", bitcast(low, WORD), _HIGH_HALF)
