"""These operators round to the types that no kernel stores, such as int4 and float8.

Each result is given in a wider type, which holds it exactly.
"""

import math

from tilewright.base.dtypes import NARROW, limits_of
from tilewright.ir.expr import Expr, apply, bitcast, cast, select
from tilewright.ops.elementwise import elementwise
from tilewright.ops.sampling import clamp

_EXPONENT, _MANTISSA = 0x7F800000, 0x007FFFFF  # the bits of a float32
# What is added to a float's bits before its mantissa is dropped.
_ROUNDINGS = {"down": 0, "nearest": (_MANTISSA + 1) // 2, "up": _MANTISSA}
ROUND_MODES = tuple(_ROUNDINGS)


def _power_of_two(x: Expr, mode: str) -> Expr:
    return bitcast(apply("and", bitcast(x, "int32") + _ROUNDINGS[mode], _EXPONENT), "float32")


def _to_integer(x: Expr, dtype: str) -> Expr:
    """Return the lowest bits of the nearest integer. Ties go away from 0, as in ONNX Runtime."""
    if "float" in x.dtype:
        x = x if x.dtype == "float64" else cast(x, "float32")
        below = apply("floor", abs(x))
        size = select(abs(x) - below < 0.5, below, below + 1)
        x = select(x < 0, -size, size)
    limits = limits_of(dtype)
    low, count = int(limits.min), 2**limits.bits
    return cast(apply("and", cast(x, "int64") - low, count - 1) + low, NARROW[dtype])


def _to_float(x: Expr, dtype: str, saturate: bool) -> Expr:
    """Return the nearest value, or the even one of two."""
    limits = limits_of(dtype)
    largest = float(limits.max)
    x = clamp(cast(x, "float32"), -2 * largest, 2 * largest)
    binade = apply("max", _power_of_two(x, "down"), float(limits.smallest_normal))
    spacing = binade * float(limits.eps)
    near = apply("round", x / spacing) * spacing
    if dtype.endswith("uz"):  # it has no negative zero
        near = select(apply("eq", near, 0), 0, near)
    if saturate or limits.bits < 8:  # the smallest types have neither infinity nor NaN
        return cast(clamp(near, -largest, largest), NARROW[dtype])
    overflow = near * (math.nan if "fn" in dtype else math.inf)
    return cast(select(abs(near) > largest, overflow, near), NARROW[dtype])


def _to_exponent(x: Expr, saturate: bool, mode: str) -> Expr:
    """Return a power of two, as float8_e8m0fnu holds them."""
    x, least, most = cast(x, "float32"), 2.0**-127, 2.0**127
    near = select(x <= least, least, apply("max", _power_of_two(x, mode), least))
    near = select(x < most, near, apply("min", x, most))
    return near if saturate else select(apply("or", x < least, x > most), math.nan, near)


def _in_range(x: Expr, dtype: str) -> Expr:
    limits = limits_of(dtype)
    return clamp(x, int(limits.min), int(limits.max))


to_integer = elementwise("narrow", _to_integer)
to_float = elementwise("narrow", _to_float)
to_exponent = elementwise("narrow", _to_exponent)
in_range = elementwise("narrow", _in_range)
