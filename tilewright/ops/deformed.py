"""This operator samples a deformable convolution's taps into columns, for a plain product."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.linear import Window
from tilewright.ops.shapes import operator


@operator
def deformed_columns(
    x: Tensor, offsets: Tensor, mask: Tensor | None = None, *, window: Window, groups: int
) -> Tensor:
    """Interpolate `x` linearly at each tap, moved by its offset. Outside the image it is zero.

    `offsets` is [batch, *positions, offset groups, taps, axes], and `mask` is the same without
    `axes`. The result is [batch, *positions, groups, taps, channels of a group].
    """
    rank, depth = x.rank - 2, x.shape[1] // groups
    *outer, offset_groups, taps, _ = offsets.shape

    def neighbours(d: int, place: Dim, offset: Expr) -> list[tuple[Dim, Expr, Expr]]:
        """Return the two pixels around a place, each with its weight and whether it exists."""
        size, moved = x.shape[2 + d], te.index(place, x.dtype) + offset
        low, last = apply("floor", moved), te.index(size - 1, x.dtype)

        def pixel(at: Expr, weight: Expr, is_inside: Expr) -> tuple[Dim, Expr, Expr]:
            exists = is_inside & (at <= last)
            return te.clamped(at, size), select(exists, weight, 0), exists

        return [pixel(low, 1 - (part := moved - low), low >= 0), pixel(low + 1, part, moved > -1)]

    def term(n: Dim, channel: Dim, corner: Sequence[tuple[Dim, Expr, Expr]]) -> Expr:
        pixels, weights, conditions = zip(*corner, strict=True)
        value = select(reduce(Expr.__and__, conditions), x[(n, channel, *pixels)], 0)
        weight: Expr = math.prod(weights[1:], start=weights[0])
        return weight * value

    def element(n: Dim, *rest: Dim) -> Expr:
        *at, group, tap, c = rest
        channel = group * depth + c
        row = (n, *at, channel // (x.shape[1] // offset_groups), tap)
        places = window.source(at, ix.unflatten(tap, window.size))
        sides = (
            neighbours(d, places[d] - window.before[d], offsets[(*row, d)]) for d in range(rank)
        )
        first, *others = (term(n, channel, corner) for corner in itertools.product(*sides))
        value = sum(others, first)
        return value if mask is None else value * mask[row]

    return te.compute((*outer, groups, taps, depth), element, "deformed_columns")
