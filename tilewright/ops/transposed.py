"""These operators run a transposed convolution as one plain convolution per phase of its stride.

That multiplies no inserted zeros, and is scheduled as any convolution is. No filter is padded
either, since a zero tap would carry a NaN to pixels that its window does not cover.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, guard
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.movement import transposed
from tilewright.ops.shapes import operator


@dataclass(frozen=True)
class Phases:
    """Describes neighbouring phases along one axis that have equally many taps.

    Phase `r` has the taps `r`, `r + period` and so on, and gives the pixels `r * dilation`,
    `r * dilation + stride` and so on.
    """

    first: int
    count: int
    taps: Dim
    period: int


def phases(size: Dim, stride: int, dilation: int) -> list[Phases]:
    """Return the phases of a filter along one axis. A free size needs a period of 1."""
    period = stride // math.gcd(stride, dilation)
    taps, longer = size // period, ix.upper(size % period)
    both = Phases(0, longer, taps + 1, period), Phases(longer, period - longer, taps, period)
    return [each for each in both if each.count and each.taps != 0]


@operator
def phase_weights(w: Tensor, *, along: Sequence[Phases], groups: int) -> Tensor:
    """Rearrange weights of [channels, filters of a group, *taps] by group, phase and filter."""
    depth, filters = w.shape[0] // groups, w.shape[1]
    counts, taps = [each.count for each in along], [each.taps for each in along]

    def element(number: Dim, c: Dim, *at: Dim) -> Expr:
        group, *own, f = ix.unflatten(number, (groups, *counts, filters))
        each = zip(along, own, at, strict=True)
        source = (p.first + phase + p.period * (p.taps - 1 - t) for p, phase, t in each)
        return te.read(w, (group * depth + c, f, *source))

    return te.compute((groups * math.prod(counts) * filters, depth, *taps), element, "phases")


@operator
def interleave(
    *parts: Tensor,
    along: Sequence[Sequence[Phases]],
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    starts: Sequence[Dim],
    size: Sequence[Dim],
) -> Tensor:
    """Interleave the phases into one image, and crop it to `size` from `starts` on.

    `along` has the phases that each part holds. A pixel that is in no phase is zero.
    """
    filters = parts[0].shape[1] // (groups * math.prod(each.count for each in along[0]))

    def source(i: Dim, stride: int, dilation: int) -> tuple[Dim, Dim, Dim]:
        """Return a pixel's phase, its place in that phase, and a guard that it has a phase."""
        common = math.gcd(stride, dilation)
        period = stride // common
        phase = i // common * pow(dilation // common, -1, period) % period
        place = i // stride if dilation == 1 else (i - phase * dilation) // stride
        return phase, place, -(i % common)

    def element(n: Dim, *rest: Dim) -> Expr:
        *at, f = rest
        each = zip(at, starts, strides, dilations, strict=True)
        found, places, facts = zip(*(source(i + start, *by) for i, start, *by in each), strict=True)
        value: Expr = te.const(0, parts[0].dtype)
        for x, held in zip(parts, along, strict=True):
            own = [phase - p.first for phase, p in zip(found, held, strict=True)]
            counts = [p.count for p in held]
            within = [phase if count > 1 else 0 for phase, count in zip(own, counts, strict=True)]
            number = ix.flatten((f // filters, *within, f % filters), (groups, *counts, filters))
            value = te.select(te.inside(own, counts), te.read(x, (n, number, *places)), value)
        return te.select(guard(*facts), value, 0)

    result = te.compute((parts[0].shape[0], *size, groups * filters), element, "interleave")
    return transposed(result, (0, result.rank - 1, *range(1, result.rank - 1)))
