"""A tile is the innermost part of a nest: accumulators, their reduction loops and the epilogue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Load, Reduce
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.loops import Alloc, Body, For, If, Kind, Prefetch, Scope, Store
from tilewright.ir.prim import Stage
from tilewright.ir.structure import contraction
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import epilogue
from tilewright.schedule.layout import LINE
from tilewright.schedule.lowering.region import Range, Ranges
from tilewright.schedule.lowering.storage import Storage, Window
from tilewright.schedule.lowering.summation import (
    PLAIN_CHUNK,
    TILE_CHUNK,
    initial_value,
    summed_in_chunks,
)
from tilewright.schedule.plan import Nest

Point = dict[Axis, Dim]
# A reducer wraps the reduction loops around a body, which it asks for with one turn's ranges.
Reducer = Callable[[Callable[[Ranges], Body]], Body]

# An epilogue that costs more than this would spill registers, so it loops over a copy of the tile.
_LONG_EPILOGUE = 8
# A long expression may take so many vectors at once. LLVM would turn three into scalars in a loop.
_INTERLEAVED = 1, 2, 4


@dataclass(frozen=True)
class Carry:
    """A carry holds the partial results of a blocked reduction, and says which block is running."""

    partial: Window
    axes: tuple[Axis, ...]
    is_first: Expr
    is_last: Expr


class Tile:
    def __init__(self, nest: Nest, stage: Stage, ranges: Ranges, storage: Storage) -> None:
        self.nest, self.stage, self.ranges, self.storage = nest, stage, ranges, storage
        self.axes = sorted(stage.axes, key=lambda axis: axis is nest.vector)
        # A partial tile has accumulators for all rows, so clearing or copying them needs no test.
        rows = (axis for axis in stage.axes if axis is not nest.vector)
        self._all_rows = {**ranges, **{a: Range.of(ranges[a].start, ranges[a].cap) for a in rows}}
        self._has_long_epilogue = expr.cost(stage.value) > _LONG_EPILOGUE

    def mapped(self) -> Body:
        """Return the tile of a stage that has no reduction."""
        is_row = all(self.ranges[axis].cap == 1 for axis in self.axes[:-1])
        in_bytes = is_row and itemsize(self.stage.buffer.dtype) == 1  # four vectors fill only one
        return (*self._prefetch(), *self._stores(None, self._has_long_epilogue or in_bytes))

    def reduced(self, reducer: Reducer, carry: Carry | None) -> Body:
        reduction = self.stage.reduction
        assert reduction is not None
        acc = self._accumulators(reduction)
        if self.nest.vector in reduction.axes:
            return self._reduced_across_lanes(reduction, reducer, acc)
        feed, finish = self._accumulate(reduction, reducer, acc), self._finish(acc)
        if carry:
            finish = self._carried(carry, reduction.combine, acc, finish)
        self.storage.padded[acc] = ix.upper(acc.shape[0])
        return (Alloc(acc, Scope.REGISTER, (*self._prefetch(), *feed, *finish)),)

    def _carried(self, carry: Carry, combine: str, acc: Buffer, finish: Body) -> Body:
        """Add one block's results to the partial ones, and run `finish` after the last block."""

        def each(make: Callable[[Load, Load], Store]) -> Body:
            def pair(at: Point, slot: Dim) -> Body:
                return (make(acc[slot], carry.partial[[at[axis] for axis in carry.axes]]),)

            return self._each(self.axes, self.ranges, pair)

        # Each block sums from zero, since a sum loses accuracy as it grows.
        first = each(lambda own, kept: Store(kept, expr.cast(own, kept.dtype)))
        later = each(lambda own, kept: Store(kept, expr.cast(own, kept.dtype), combine))
        whole = each(lambda own, kept: Store(own, expr.cast(kept, own.dtype)))
        return If(carry.is_first, first, later), If(carry.is_last, (*whole, *finish))

    def _accumulate(self, reduction: Reduce, reducer: Reducer, acc: Buffer) -> Body:
        start = initial_value(reduction.combine, reduction.dtype)
        clear = self._each(self.axes, self._all_rows, lambda _, slot: (Store(acc[slot], start),))
        return (*clear, *self._reduction(reduction, reducer, acc))

    def _accumulators(self, reduction: Reduce) -> Buffer:
        size = ix.product(self._padded_size(self.ranges[axis], axis) for axis in self.axes)
        return Buffer("acc", (size * self._spread(reduction),), reduction.dtype)

    def _spread(self, reduction: Reduce) -> int:
        """Return the accumulators per output, which are several if the reduction is vectorised."""
        axis = self.nest.vector
        if axis is None or axis not in reduction.axes:
            return 1
        steps = (loop.step for loop in self.nest.loops if loop.axis is axis)
        return self._padded_size(Range.of(0, min(self.ranges[axis].cap, *steps)), axis)

    def _reduced_across_lanes(self, reduction: Reduce, reducer: Reducer, acc: Buffer) -> Body:
        start = initial_value(reduction.combine, reduction.dtype)
        axis, lanes, spread = self.nest.vector, self.nest.lanes, self._spread(reduction)
        assert axis is not None
        total = Buffer("total", (1,), acc.dtype)

        def over(size: Dim, make: Callable[[Dim], Store]) -> Body:
            return self._each([axis], {axis: Range.of(0, size)}, lambda _, slot: (make(slot),))

        def finish(at: Point, slot: Dim) -> Body:
            own, combine = slot * spread, reduction.combine
            rest = own + lanes
            return (
                *over(
                    spread - lanes, lambda i: Store(acc[own + i % lanes], acc[rest + i], combine)
                ),
                Store(total[0], start),
                *over(lanes, lambda i: Store(total[0], acc[own + i], combine)),
                *self._store(at, total[0]),
            )

        body = (
            *over(acc.shape[0], lambda slot: Store(acc[slot], start)),
            *self._reduction(reduction, reducer, acc),
            *self._each(self.axes, self.ranges, finish),
        )
        return (Alloc(acc, Scope.REGISTER, (Alloc(total, Scope.REGISTER, body),)),)

    def _reduction(self, reduction: Reduce, reducer: Reducer, acc: Buffer) -> Body:
        """Return the reduction loops. Each point of the axes `kept` has an accumulator."""
        kept = [*self.axes, *(axis for axis in reduction.axes if axis is self.nest.vector)]
        spread, terms = self._spread(reduction), [a for a in reduction.axes if a not in kept]

        def update(at: Point, slot: Dim) -> Body:
            return (Store(acc[slot], self.storage.lower(reduction.body, at), reduction.combine),)

        def turn(ranges: Ranges) -> Body:
            updates = self._each(kept, ranges, update, terms, vector_room=spread * (spread > 1))
            return (*self._fetch_ahead(ranges), *updates)

        chunk = TILE_CHUNK if contraction(self.stage) else PLAIN_CHUNK
        # The totals stay in memory, so that they take no registers from the loop.
        return summed_in_chunks(reducer(turn), acc, self.nest.lanes, chunk, Scope.THREAD)

    def _fetch_ahead(self, ranges: Ranges) -> Body:
        starts = {axis: r.start for axis, r in ranges.items()}

        def place(buffer: Buffer, offset: Dim) -> Load:
            lowered = self.storage.lower(expr.IndexValue(offset), starts)  # it may read a table
            return self.storage.flat(buffer)[expr.indices_of(lowered)]

        rows = (axis for axis in self.axes if axis is not self.nest.vector)
        is_partial = any(ranges[axis].sizes is None for axis in rows)
        chosen = (is_partial and self.nest.partial_prefetch) or self.nest.prefetch
        return tuple(Prefetch(place(*each), self.nest.prefetch_level) for each in chosen)

    def _prefetch(self) -> Body:
        """Return prefetches of the nest's `warm` accesses, for each cache line of the tile."""
        vector, warm = self.nest.vector, self.nest.warm
        if vector is None or not warm:
            return ()
        columns = self.ranges[vector]

        def row(at: Point, _: Dim) -> Body:
            points = (at | {vector: columns.start + n} for n in range(0, columns.cap, LINE))
            return tuple(Prefetch(self.storage.address(e, p)) for p in points for e in warm)

        return self._each(self.axes[:-1], self.ranges, row)

    def _finish(self, acc: Buffer) -> Body:
        """Return the epilogue of the whole tile."""
        if not self._has_long_epilogue:
            return self._stores(acc, wide=False)
        copy = replace(acc, name="tile")
        self.storage.padded[copy] = ix.upper(copy.shape[0])
        spill = self._each(self.axes, self._all_rows, lambda _, n: (Store(copy[n], acc[n]),))
        return (Alloc(copy, Scope.REGISTER, (*spill, *self._stores(copy, wide=True))),)

    def _stores(self, sums: Buffer | None, wide: bool) -> Body:
        """Return loops that store each point of the tile, given the results of any reduction."""

        def store(at: Point, slot: Dim) -> Body:
            return self._store(at, None if sums is None else sums[slot])

        return self._each(self.axes, self.ranges, store, wide=wide)

    def _store(self, at: Point, reduced: Load | None) -> Body:
        """Return the epilogue at one point, with `reduced` in the place of the reduction."""
        value = self.storage.lower(self.stage.value, at)
        value = value if reduced is None else epilogue(value, reduced)
        return self.storage.store(self.stage, value, at)

    def _padded_size(self, r: Range, axis: Axis) -> int:
        return r.cap + -r.cap % self.nest.lanes if axis is self.nest.vector else r.cap

    def _each(
        self,
        axes: Sequence[Axis],
        ranges: Ranges,
        make: Callable[[Point, Dim], Body],
        terms: Sequence[Axis] = (),
        wide: bool = False,
        vector_room: int = 0,
    ) -> Body:
        """Return unrolled and vector loops over `axes`. `make` gets the point and its flat slot.

        The loops over `terms` stand outside the others, and do not count in the slot.
        `wide` suits long expressions: rows are not unrolled, and the vectors of a row are taken as
        one, so that their instructions interleave and hide each other's latency. `vector_room`, if
        given, is the number of slots that the vector axis spans.
        """
        loops: list[tuple[Symbol, Dim, Kind]] = []

        def counter(axis: Axis, extent: Dim, cap: int, kind: Kind) -> Dim:
            if cap == 1 and extent == 1 and kind is not Kind.VECTOR:
                return 0
            loops.append((Symbol(axis.name, 0, max(cap - 1, 0)), extent, kind))
            return loops[-1][0]

        at: Point = {}
        slot: Dim = 0
        lanes = self.nest.lanes
        for axis in (*terms, *axes):
            r = ranges[axis]
            if axis is self.nest.vector:
                room = self._padded_size(r, axis)
                if wide and room:
                    lanes *= max(n for n in _INTERLEAVED if room // lanes % n == 0)
                offset = counter(axis, room // lanes, room // lanes, Kind.UNROLLED) * lanes
                offset += counter(axis, ix.minimum(lanes, r.size - offset), lanes, Kind.VECTOR)
                room = vector_room or room
            else:
                offset = counter(axis, r.size, r.cap, Kind.SERIAL if wide else Kind.UNROLLED)
                room = self.ranges[axis].cap
            at[axis], slot = r.start + offset, 0 if axis in terms else slot * room + offset
        # A loop that may end early goes outermost, so that each of its tests is made once.
        loops.sort(key=lambda loop: loop[2] is not Kind.UNROLLED or isinstance(loop[1], int))
        body = make(at, slot)
        for var, extent, kind in reversed(loops):
            body = (For(var, extent, body, kind, lanes if kind is Kind.VECTOR else 1),)
        return body
