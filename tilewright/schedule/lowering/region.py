"""Bounds inference finds the range that a loop covers, and the region of a producer it reads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Load
from tilewright.ir.index import Apply, Axis, Dim, Index
from tilewright.ir.prim import Stage
from tilewright.schedule.plan import Loop

_LARGEST_REGIONS = 1 << 24  # elements; each thread reserves them, at the most that free sizes allow


@dataclass(frozen=True)
class Range:
    """A range has `size` elements from `start`. `size` is at most `cap`, and among any `sizes`."""

    start: Dim
    size: Dim
    cap: int
    sizes: frozenset[int] | None

    @staticmethod
    def of(start: Dim, size: Dim, cap: int | None = None, sizes: Iterable[int] = ()) -> Range:
        known = frozenset([size] if isinstance(size, int) else sizes)
        if len(known) == 1:
            return Range(start, max(known), max(known), known)
        most = ix.upper(size) if cap is None else min(cap, ix.upper(size))
        return Range(start, size, max(known, default=most), known or None)

    def piece(self, number: Dim, step: int) -> Range:
        """Return one of the pieces of `step` elements. The last may be shorter."""
        size = ix.minimum(step, self.size - number * step) if step > 1 else 1
        sizes = {n for size in self.sizes or () for n in (min(size, step), size % step) if n}
        return Range.of(self.start + number * step, size, min(step, self.cap), sizes)

    def clipped(self, low: Dim, high: Dim) -> Range:
        """Return the part from `low` up to, but not including, `high`."""
        start = ix.maximum(self.start, low)
        size = ix.maximum(ix.minimum(self.start + self.size, high) - start, 0)
        return Range.of(start, size, min(self.cap, ix.upper(high - low)))


Ranges = Mapping[Axis, Range]
Region = tuple[Range, ...]


def whole_ranges(stage: Stage) -> dict[Axis, Range]:
    return {axis: Range.of(0, axis.extent) for axis in (*stage.axes, *stage.reduce_axes)}


def ranges_for(stage: Stage, region: Region) -> dict[Axis, Range]:
    """Return the ranges over which a stage fills a region of its buffer."""
    stored = zip(stage.store, region, strict=True)
    return whole_ranges(stage) | {axis: r for axis, r in stored if isinstance(axis, Axis)}


def regions(reads: list[Load], ranges: Ranges, producers: Sequence[Stage]) -> dict[Buffer, Region]:
    """Return the region of each producer that `reads` need, directly or through later producers."""
    readers = [(reads, ranges)]
    found: dict[Buffer, Region] = {}
    for stage in reversed(producers):
        accesses = [(e, r) for loads, r in readers for e in loads if e.buffer is stage.buffer]
        found[stage.buffer] = tuple(
            _hull([_reach(load.indices[d], r, extent) for load, r in accesses], extent)
            if isinstance(stage.store[d], Axis)
            else Range.of(0, extent)
            for d, extent in enumerate(stage.buffer.shape)
        )
        readers.append((stage.loads, ranges_for(stage, found[stage.buffer])))
    return found


def repetition(consumer: Stage, outer: Sequence[Loop], producers: Sequence[Stage]) -> float:
    """Return the factor by which the producers' work grows if they run inside these loops."""
    return _cost_inside(consumer, outer, producers)[0]


def fit_inside(
    consumer: Stage, outer: Sequence[Loop], producers: Sequence[Stage], most: float
) -> bool:
    """Return whether producers may run inside some loops, and repeat their work `most` times."""
    factor, elements = _cost_inside(consumer, outer, producers)
    return elements <= _LARGEST_REGIONS and factor <= most


def _cost_inside(
    consumer: Stage, outer: Sequence[Loop], producers: Sequence[Stage]
) -> tuple[float, int]:
    """Return the producers' repetition inside some loops, and the most elements of one block."""
    ranges, blocks = whole_ranges(consumer), 1
    for loop in outer:
        count = -(-ranges[loop.axis].cap // loop.step)
        ranges[loop.axis] = ranges[loop.axis].piece(Axis("block", count), loop.step)
        blocks *= count
    needed = regions(consumer.loads, ranges, producers)
    each = sum(math.prod(r.cap for r in region) for region in needed.values())
    whole = sum(ix.upper(ix.product(s.buffer.shape)) for s in producers)
    return blocks * each / max(whole, 1), each


def _reach(index: Dim, ranges: Ranges, extent: Dim) -> Range:
    span = span_of(index, ranges)
    if span is None or span.cap >= ix.upper(extent):
        return Range.of(0, extent)
    guarded = not (ix.non_negative(index) and ix.non_negative(extent - 1 - index))
    return span.clipped(0, extent) if guarded else span


def _hull(spans: Sequence[Range], extent: Dim) -> Range:
    if len(set(spans)) == 1:
        return spans[0]
    starts = [span.start - spans[0].start for span in spans]
    ends = [start + span.size for start, span in zip(starts, spans, strict=True)]
    if spans and all(isinstance(n, int) for n in starts + ends):
        first = min(map(ix.lower, starts))
        return Range.of(spans[0].start + first, max(map(ix.upper, ends)) - first)
    return Range.of(0, extent)


def span_of(index: Dim, ranges: Ranges) -> Range | None:
    """Return the range of values that an index takes, or None if that is unknown."""
    terms, constant = ix.linear(index)
    span = Range.of(constant, 1)
    for atom, k in terms.items():
        part = _atom_span(atom, ranges)
        if part is None:
            return None
        span = Range.of(
            span.start + (part.start if k > 0 else part.start + part.size - 1) * k,
            span.size + (part.size - 1) * abs(k),
            span.cap + (part.cap - 1) * abs(k),
            (a + (b - 1) * abs(k) for a in span.sizes or () for b in part.sizes or ()),
        )
    return span


def _atom_span(atom: Index, ranges: Ranges) -> Range | None:
    if isinstance(atom, Axis):
        return ranges[atom]
    if not any(isinstance(leaf, Axis | Checked) for leaf in atom.leaves):
        return Range.of(atom, 1)
    if not (isinstance(atom, Apply) and atom.op == "//" and isinstance(atom.right, int)):
        return None
    if (inner := span_of(atom.left, ranges)) is None:
        return None
    first, last = inner.start // atom.right, (inner.start + inner.size - 1) // atom.right
    return Range.of(first, last - first + 1, (inner.cap - 2) // atom.right + 2)
