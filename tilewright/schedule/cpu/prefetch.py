"""This module places the prefetches of a product's weights, which lie in panels.

Each tile of rows makes one pass over the same panels. Offsets are given in the product's axes, and
are those of one turn of the innermost loop.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir import index as ix
from tilewright.ir.expr import Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.sizes import typical
from tilewright.ir.types import itemsize
from tilewright.schedule.knobs import Space
from tilewright.schedule.layout import LINE, LINE_BYTES, Layout

LEADS = 0, 2048, 4096, 8192, 16384  # how many bytes early a stream is fetched
USUAL_LEAD = 8192


def prefetch_level(space: Space) -> int:
    """Choose the cache that a stream of weights is fetched into. AMD's cores do best with L1."""
    return space.choose("level", (1, 2), 1 if space.target.cpu.startswith("znver") else 2)


def stream_count(space: Space) -> int:
    """Choose how many streams fetch the weights. One gives Zen 3 too little bandwidth."""
    return space.choose("streams", (1, 4), 4 if space.target.cpu == "znver3" else 1)


@dataclass(frozen=True)
class Passes:
    """The passes of a product's tiles over their panels."""

    load: Load
    layout: Layout
    width: int  # the elements of one panel for each point of `depths`
    panels: int  # that a tile reads side by side
    depths: Sequence[Axis]
    rows: Sequence[Axis]
    height: int  # of a tile, along the last of `rows`
    blocks: Mapping[Axis, int]

    def next_panels(self, unrolled: int) -> list[Dim]:
        """Return offsets that cover the next panels evenly, given the usual count of rows."""
        units = [self.height if axis is self.rows[-1] else 1 for axis in self.rows]
        counts = [-(-self._span(a) // unit) for a, unit in zip(self.rows, units, strict=True)]
        numbers = [self._within(a) // unit for a, unit in zip(self.rows, units, strict=True)]
        visits, visit = math.prod(counts), ix.flatten(numbers, counts)
        slowdown = 1 << (visits.bit_length() - 1)  # a power of two, so dividing is a shift
        done = visit * -(-self._terms * self.width // visits) + self._term * self.width // slowdown
        line = max(LINE_BYTES // itemsize(self.load.dtype), LINE)
        lines = range(0, max(unrolled * self.width // slowdown, 1), line)
        starts = (self._start + (self.panels + n) * self._panel for n in range(self.panels))
        return [start + done + at for start in starts for at in lines]

    def paced(self, unrolled: int, lead: int, streams: int = 1) -> list[Dim]:
        """Return offsets that keep weights arriving evenly, at least `lead` bytes early.

        Each pass fetches a share in proportion to its rows, however many rows a run has. Several
        streams each fetch one part of the next panels, and so need no lead.
        """
        rows: Sequence[Dim] = self.rows or [0]
        extents, whole = [axis.extent for axis in self.rows] or [1], self.width * self.panels
        part = -(-whole // streams)

        def share(count: Dim) -> Dim:
            """Return the elements of a stream that so many rows fetch for each term of the sum."""
            return (count * part - 1) // ix.product(extents) + 1

        before = share(ix.flatten(rows, extents))
        own = share(ix.minimum(self.height, extents[-1] - rows[-1])) * self._term
        if streams > 1:
            starts = ((whole + n * part + before) * self._terms + own for n in range(streams))
            lines = range(0, unrolled * part, LINE_BYTES // itemsize(self.load.dtype))
            return [self._start + start + at for start in starts for at in lines]
        # The first pass reads a single panel in order, and so can use what it fetches itself.
        late = share(ix.minimum(self.height, extents[-1])) if self.panels == 1 else 0
        return self._lines((whole - late + before) * self._terms + own, unrolled, lead)

    def in_last_pass(self, unrolled: int, is_decoded: bool) -> list[Dim]:
        """Return offsets by which the last pass fetches everything, as suits a run of few rows."""
        whole = self.width * self.panels
        is_read = 1 if is_decoded or self.panels > 1 else ix.minimum(self._within(self.rows[-1]), 1)
        ahead = is_read * self._panel * self.panels + self._term * whole
        return self._lines(ahead, unrolled, USUAL_LEAD)

    def _lines(self, first: Dim, unrolled: int, lead: int) -> list[Dim]:
        size = itemsize(self.load.dtype)
        ahead = range(lead, lead + unrolled * self.width * self.panels * size, LINE_BYTES)
        return [self._start + first + distance // size for distance in ahead]

    @property
    def _panel(self) -> int:
        return math.prod(axis.high + 1 for axis in self.depths) * self.width

    @property
    def _start(self) -> Dim:
        """The offset at which the pass began."""
        begun = {axis: axis - self._within(axis) for axis in self.depths}
        indices = [ix.substitute(index, begun) for index in self.load.indices]
        return self.layout.offset(indices, self.load.buffer.shape)

    @property
    def _terms(self) -> int:
        return math.prod(map(self._span, self.depths))

    @property
    def _term(self) -> Dim:
        """The number of the present term among those of the pass."""
        return ix.flatten([*map(self._within, self.depths)], [*map(self._span, self.depths)])

    def _span(self, axis: Axis) -> int:
        return min(self.blocks.get(axis, axis.high + 1), max(typical(axis.extent), 1))

    def _within(self, axis: Axis) -> Dim:
        return axis % self.blocks[axis] if axis in self.blocks else axis
