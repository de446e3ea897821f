"""This module converts float16 and bfloat16 in integer arithmetic.

LLVM's own conversions call helper functions that are missing from the process on most CPUs.
"""

from collections.abc import Callable

from tilewright.ir.expr import Expr, apply, bitcast, cast, const, select

_INFINITY = 0x7F800000


def _wide_bits(half: Expr) -> Expr:
    return cast(bitcast(half, "uint16"), "uint32")


def _from_float16(half: Expr) -> Expr:
    bits = _wide_bits(half)
    size = bits & 0x7FFF
    subnormal = bitcast(cast(cast(size, "int32"), "float32") * 2.0**-24, "uint32")
    rebias = select(size >= 0x7C00, const(255 - 31, "uint32"), 127 - 15) * 2**23
    unsigned = select(size < 0x400, subnormal, size * 2**13 + rebias)
    return bitcast(unsigned + (bits & 0x8000) * 2**16, "float32")


def _rounded(bits: Expr, places: int) -> Expr:
    """Drop the lowest bits, rounding to the nearest, and to even at a tie."""
    below_half = (1 << (places - 1)) - 1
    return (bits + below_half + ((bits >> places) & 1)) >> places


def _to_float16(x: Expr) -> Expr:
    bits = bitcast(x, "uint32")
    size = bits & 0x7FFFFFFF
    # Next to 0.5, float32 is spaced as float16's subnormals are, so the addition rounds.
    subnormal = bitcast(abs(x) + 0.5, "uint32") - 0x3F000000
    normal = apply("min", _rounded(size - (127 - 15) * 2**23, 13), 0x7C00)
    unsigned = select(size < 0x38800000, subnormal, select(size > _INFINITY, 0x7E00, normal))
    return bitcast(cast(unsigned + ((bits >> 16) & 0x8000), "uint16"), "float16")


def _to_bfloat16(x: Expr) -> Expr:
    bits = select(apply("isnan", x), 0x7FC0, _rounded(bitcast(x, "uint32"), 16))
    return bitcast(cast(bits, "uint16"), "bfloat16")


CONVERSIONS: dict[tuple[str, str], Callable[[Expr], Expr]] = {
    ("float16", "float32"): _from_float16,
    ("float32", "float16"): _to_float16,
    ("bfloat16", "float32"): lambda half: bitcast(_wide_bits(half) * 2**16, "float32"),
    ("float32", "bfloat16"): _to_bfloat16,
}
