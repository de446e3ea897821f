"""This module finds the tiles in which a bilinear algorithm would mix values of unlike size.

A magnitude is the bit pattern of a float32's absolute value, as an int32. Magnitudes order as their
floats do, with NaN above infinity, and a ratio of floats is about a difference of magnitudes.
"""

import math
from collections.abc import Sequence

from tilewright.ir import expr, te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.index import Axis
from tilewright.ir.prim import Stage
from tilewright.schedule.builder import define

_OCTAVE, _BIAS = 1 << 23, 127  # what doubling adds to a magnitude, and the exponent's bias
INFINITE = 255 * _OCTAVE


def magnitude(x: Expr) -> Expr:
    return apply("and", expr.bitcast(x, "int32"), 0x7FFF_FFFF)


def magnitude_of(number: float) -> int:
    """Return about the magnitude of a positive number, and exactly that of a power of two."""
    return round((math.log2(number) + _BIAS) * _OCTAVE)


def largest(axes: Sequence[Axis], x: Expr) -> Expr:
    """Return the largest magnitude of a value over some axes."""
    return te.reduce("max", axes, magnitude(x))


def scale(size: Expr) -> Expr:
    """Return a power of two near a magnitude, with a normal inverse. 0, infinity and NaN stay."""
    power = apply(
        "min", apply("max", apply("and", size, INFINITE), _OCTAVE), INFINITE - 2 * _OCTAVE
    )
    is_ordinary = apply("and", size > 0, size < INFINITE)
    return expr.bitcast(select(is_ordinary, power, size), "float32")


def inverse(scale: Expr) -> Expr:
    """Return the factor that undoes a scale. A scale of 0 gives 0, so that zeros stay zeros."""
    return select(apply("eq", scale, 0), 0, 1 / scale)


def hazards(own: Stage, limit: int, ratio: float | None = None) -> list[Stage]:
    """Return stages whose last says, for each tile, whether mixing could spoil one of its outputs.

    `own` has the largest input of each output of each tile. An output is at risk if its tile's
    largest input reaches the magnitude `limit`, or is over `ratio` times the output's own. An
    output with a NaN input is never at risk. The caller must zero any whose inputs are all zero.
    """
    tile, *outputs = own.axes
    size = magnitude(own.buffer[own.axes])
    top = define("top", [tile], te.reduce("max", outputs, size))
    is_at_risk = top.buffer[tile] >= limit
    if ratio is not None:
        is_dwarfed = top.buffer[tile] - size > magnitude_of(ratio) - magnitude_of(1)
        is_at_risk = apply("or", is_at_risk, apply("and", size > 0, is_dwarfed))
    risk = expr.cast(apply("and", size <= INFINITE, is_at_risk), "int32")
    return [top, define("hazard", [tile], te.reduce("max", outputs, risk))]
