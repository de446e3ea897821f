"""This module generates the loops of one nest, and of the nests that run inside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, IndexValue
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.loops import Alloc, Body, For, If, Kind, Let, Scope
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import sampled
from tilewright.ir.types import itemsize
from tilewright.schedule.lowering.fragments import FragmentTile
from tilewright.schedule.lowering.partition import partition
from tilewright.schedule.lowering.region import Range, Ranges, ranges_for, regions, whole_ranges
from tilewright.schedule.lowering.storage import Storage, Window
from tilewright.schedule.lowering.summation import total_type
from tilewright.schedule.lowering.tile import Carry, Tile
from tilewright.schedule.lowering.transposition import mapped
from tilewright.schedule.plan import Loop, Nest

_STACK_BYTES = 8192  # a larger buffer goes to the thread's scratch memory
_MOST_EXACT_ROWS = 4  # a form for each count of more rows would take too long to compile


def lower_nest(nest: Nest, storage: Storage, given: Ranges) -> Body:
    """Return the loops of a nest, over the `given` ranges of some axes and all of the rest."""
    stage = nest.stage
    assert isinstance(stage, Stage)
    if any(axis.extent == 0 for axis in stage.axes):
        return ()
    ranges = {axis: given.get(axis, whole) for axis, whole in whole_ranges(stage).items()}
    return _Cursor(nest, stage, nest.loops, ranges, storage).lower()


def in_parallel(counters: Sequence[tuple[Symbol, Dim]], body: Body) -> Body:
    """Return one parallel loop over all the values of several counters."""
    if not counters:
        return body
    counts = [count for _, count in counters]
    task = Axis("task", ix.product(counts))
    for (var, _), value in reversed(list(zip(counters, ix.unflatten(task, counts), strict=True))):
        body = (Let(var, value, body),)
    return (For(task, task.extent, body, Kind.PARALLEL),)


def counter(axis: Axis, most: int) -> Symbol:
    return Symbol(axis.name, 0, max(most - 1, 0))


def private(buffer: Buffer, body: Body) -> Body:
    """Allocate a buffer that only the running thread uses."""
    small = ix.upper(buffer.shape[0]) * itemsize(buffer.dtype) <= _STACK_BYTES
    return (Alloc(buffer, Scope.REGISTER if small else Scope.THREAD, body),)


@dataclass(frozen=True)
class _Cursor:
    """A cursor is a place inside a nest: the loops still to come, and the ranges left for them."""

    nest: Nest
    stage: Stage
    loops: tuple[Loop, ...]
    ranges: Ranges
    storage: Storage
    carry: Carry | None = None
    in_remainder: bool = False  # whether the cursor is inside the form for partial tiles

    def lower(self) -> Body:
        if all(loop.axis in self.stage.reduce_axes for loop in self.loops):
            parts = self.nest, self.stage, self.ranges, self.storage
            if self.stage.reduction is None:
                return mapped(Tile(*parts))
            kind = FragmentTile if self.nest.tensorized else Tile
            return kind(*parts).reduced(self._reduction, self.carry)
        loop = self.loops[0]
        if loop.kind is Kind.PARALLEL:
            return self._parallel()
        # A partial vector of a blocked buffer is stored whole, so it must start where a block does.
        is_blocked = loop.axis is self.nest.vector and self.storage.is_blocked(self.stage.buffer)
        if loop.partition and not is_blocked:
            return self._partitioned(loop)
        if loop.axis in self.stage.reduce_axes and self.ranges[loop.axis].cap > loop.step:
            return self._blocked(loop.axis)
        return self._serial(lambda inner: inner._iteration(loop))

    def _iteration(self, loop: Loop) -> Body:
        first = (s for nest in loop.companions for s in self._alongside(nest, [loop.axis]))
        usual = *first, *self._produce(loop.producers)
        if loop.fallback is None:
            return usual
        condition, nest = loop.fallback
        holds = self.storage.lower(condition, {loop.axis: self.ranges[loop.axis].start})
        return (If(holds, self._alongside(nest, self.stage.axes), usual),)

    def _alongside(self, nest: Nest, shared: Sequence[Axis]) -> Body:
        """Lower another nest over the cursor's ranges of the `shared` axes, and all of the rest."""
        return lower_nest(nest, self.storage, {axis: self.ranges[axis] for axis in shared})

    def _at(self, axis: Axis, r: Range) -> "_Cursor":
        return replace(self, ranges={**self.ranges, axis: r})

    def _reduction(self, turn: Callable[[Ranges], Body]) -> Body:
        """Return a tile's reduction loops, in several forms if its rows are counted at run time.

        A full tile has no test in its loops, and nor has a single row where that is likely. Other
        tiles share a form that is not unrolled, and in which each turn ends after the last row.
        That is slow if each turn also decodes weights, so a low tile then has a form per count.
        """
        cut = {a: self.ranges[a] for a in self.stage.axes if self._may_be_partial(a)}
        if self.in_remainder or not cut:
            return self._reduction_loops(turn)
        (first, r), *others = cut.items()
        if not others and r.cap <= _MOST_EXACT_ROWS and any(x.producers for x in self.loops):
            return self._form_for_each_count(first, turn)

        def form(rows: Callable[[Range], Range], cursor: _Cursor = self) -> Body:
            ranges = {**self.ranges, **{axis: rows(r) for axis, r in cut.items()}}
            return replace(cursor, ranges=ranges)._reduction_loops(turn)

        rolled = replace(self, loops=tuple(map(self._rolled, self.loops)), in_remainder=True)
        rest = form(lambda r: replace(r, cap=r.cap - (len(cut) == 1)), rolled)
        if (1,) * len(cut) in sampled(*(axis.extent for axis in cut)):
            is_single = expr.guard(
                *(edge for r in cut.values() for edge in (r.size - 1, 1 - r.size))
            )
            rest = (If(is_single, form(lambda r: Range.of(r.start, 1)), rest),)
        is_full = expr.guard(*(r.size - r.cap for r in cut.values()))
        return (If(is_full, form(lambda r: Range.of(r.start, r.cap)), rest),)

    def _form_for_each_count(self, axis: Axis, turn: Callable[[Ranges], Body]) -> Body:
        rows, body = self.ranges[axis], tuple[loops.Statement, ...]()
        for count in range(1, rows.cap + 1):
            exact = self._at(axis, Range.of(rows.start, count))._reduction_loops(turn)
            body = (If(expr.guard(rows.size - count), exact, body),) if body else exact
        return body

    def _may_be_partial(self, axis: Axis) -> bool:
        return axis is not self.nest.vector and self.ranges[axis].sizes is None

    def _rolled(self, loop: Loop) -> Loop:
        """Return a reduction loop without unrolling, unless its step covers the whole axis."""
        is_last = loop is [each for each in self.loops if each.axis is loop.axis][-1]
        unrolls = is_last and loop.axis is not self.nest.vector and loop.step <= loop.axis.high
        is_covered = self.nest.tensorized and loop.axis is self.stage.reduce_axes[-1]
        return replace(loop, step=1) if unrolls and not is_covered else loop

    def _reduction_loops(self, turn: Callable[[Ranges], Body]) -> Body:
        if not self.loops:
            return turn(self.ranges)
        producers = self.loops[0].producers
        return self._serial(
            lambda inner: inner._produce(producers, lambda: inner._reduction_loops(turn))
        )

    def _serial(self, inside: Callable[["_Cursor"], Body]) -> Body:
        """Lower the next loop. The last loop over an axis also takes what its step leaves over."""
        (loop, *rest), r = self.loops, self.ranges[self.loops[0].axis]
        axis, step, inner = loop.axis, loop.step, replace(self, loops=self.loops[1:])

        def in_pieces(r: Range, step: int) -> Body:
            var = counter(axis, -(-r.cap // step))
            piece = inside(inner._at(axis, r.piece(var, step)))
            return (For(var, ix.ceil_div(r.size, step), piece),)

        if r.cap == 0:
            return ()
        if any(later.axis is axis for later in rest):
            return inside(inner) if r.cap <= step else in_pieces(r, step)
        if self._may_be_partial(axis) and axis in self.stage.axes and step > 1:
            return in_pieces(r, step)

        full, body = r.size // step, list[loops.Statement]()
        if full == 1:
            body += inside(inner._at(axis, Range.of(r.start, step)))
        elif r.cap >= step:
            var = counter(axis, r.cap // step)
            piece = inside(inner._at(axis, Range.of(r.start + var * step, step)))
            body.append(For(var, full, piece))
        start, left = r.start + full * step, r.size % step
        if r.sizes is None and left != 0:  # the rest goes one masked vector, or one term, at a time
            unit = min(self.nest.lanes, step) if axis is self.nest.vector else 1
            return (*body, *in_pieces(Range.of(start, left, min(step - 1, r.cap)), unit))
        for size in sorted({n % step for n in r.sizes or ()} - {0}):
            piece = inside(inner._at(axis, Range.of(start, size)))
            is_size = expr.apply("eq", IndexValue(left), size)
            body += piece if isinstance(left, int) else [If(is_size, piece)]
        return tuple(body)

    def _parallel(self) -> Body:
        run = tuple(takewhile(lambda loop: loop.kind is Kind.PARALLEL, self.loops))
        cursor, counters = self, []
        for loop in run:
            r = cursor.ranges[loop.axis]
            if r.cap > loop.step or (r.sizes is None and loop.step == 1):
                var = counter(loop.axis, -(-r.cap // loop.step))
                counters.append((var, ix.ceil_div(r.size, loop.step)))
                cursor = cursor._at(loop.axis, r.piece(var, loop.step))
        producers = [producer for loop in run for producer in loop.producers]
        return in_parallel(
            counters, replace(cursor, loops=self.loops[len(run) :])._produce(producers)
        )

    def _produce(self, producers: Sequence[Nest], rest: Callable[[], Body] | None = None) -> Body:
        """Compute producers over the regions that the remaining loops read, and then `rest`."""
        rest = rest or self.lower
        if not producers:
            return rest()
        inner = [*producers, *(p for loop in self.loops for p in loop.producers)]
        stages = [n.stage for p in inner for n in p.walk() if isinstance(n.stage, Stage)]
        conditions = (loop.fallback.condition for loop in self.loops if loop.fallback)
        needed = regions([*self.stage.loads, *expr.loads(*conditions)], self.ranges, stages)
        buffers, body = [], list[loops.Statement]()
        for nest in producers:
            assert isinstance(nest.stage, Stage)
            region = needed[nest.stage.buffer]
            buffers.append(self.storage.place(nest.stage.buffer, region))
            ranges = ranges_for(nest.stage, region)
            parts = nest, nest.stage, nest.loops, ranges, self.storage
            body += _Cursor(*parts, in_remainder=self.in_remainder).lower()
        result = (*body, *rest())
        for buffer in buffers:
            result = private(buffer, result)
        return result

    def _blocked(self, axis: Axis) -> Body:
        """Lower a reduction in blocks, whose partial results are kept in memory between them."""
        assert self.carry is None and self.stage.reduction is not None
        axes = tuple(sorted(self.stage.axes, key=lambda a: a is self.nest.vector))
        region = tuple(self.ranges[a] for a in axes)
        reduction, blocks = self.stage.reduction, self.ranges[axis].cap // self.loops[0].step
        dtype = total_type(reduction.combine, reduction.dtype, blocks)
        partial = Window.over(Buffer("partial", tuple(a.extent for a in axes), dtype), region)

        def block(inner: _Cursor) -> Body:
            r = inner.ranges[axis]
            is_last = expr.guard(r.start + self.loops[0].step - axis.extent)
            carry = Carry(partial, axes, expr.guard(-r.start), is_last)
            return replace(inner, carry=carry)._produce(self.loops[0].producers)

        if ix.lower(axis.extent) > 0:
            return private(partial.flat, self._serial(block))
        # An empty sum takes one block too, which stores its results.
        whole, step = self.ranges[axis], self.loops[0].step
        number = counter(axis, -(-whole.cap // step))
        own = Range.of(number * step, ix.minimum(step, whole.size - number * step), step)
        body = block(replace(self, loops=self.loops[1:])._at(axis, own))
        count = ix.maximum(ix.ceil_div(whole.size, step), 1)
        return private(partial.flat, (For(number, count, body),))

    def _partitioned(self, loop: Loop) -> Body:
        axis, r, body = loop.axis, self.ranges[loop.axis], list[loops.Statement]()
        plain = (replace(loop, partition=False), *self.loops[1:])
        pieces = partition(self.stage, axis)
        for low, high, value in pieces:
            piece = replace(self, stage=replace(self.stage, value=value), loops=plain)
            body += piece._at(axis, r.clipped(low, high) if len(pieces) > 1 else r).lower()
        return tuple(body)
