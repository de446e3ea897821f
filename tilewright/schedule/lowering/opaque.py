"""This module generates the loops of an opaque stage, whose points may run in lockstep.

for column:                          for block:
    total = 0                            total[:] = 0
    for row:                 ->          for row:
        total += x[row, column]              total[:] += x[row, block, :]
"""

from dataclasses import dataclass, replace
from itertools import groupby

from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.lockstep import Lockstep
from tilewright.ir.loops import Alloc, Body, For, If, Kind, Prefetch, Statement
from tilewright.ir.prim import Opaque
from tilewright.schedule.lowering.nests import counter, in_parallel, private
from tilewright.schedule.lowering.region import Range
from tilewright.schedule.lowering.storage import Storage, when
from tilewright.schedule.plan import Nest

_MOST_UNROLLED = 8  # vectors; a block of no more keeps its variables in registers


def lower_opaque(nest: Nest, stage: Opaque, storage: Storage) -> Body:
    """Return the loops of a nest. Only the loop over its vector axis may have a step above 1."""
    body = loops.map_expressions(stage.body, lambda e: storage.lower(e, {}), storage.flat)
    counters: list[tuple[Symbol, Dim]] = []
    for loop in nest.loops:
        if loop.axis is not nest.vector:
            counters.append((loop.axis, loop.axis.extent))
            continue
        whole, lockstep = Range.of(0, loop.axis.extent), Lockstep.of(body, loop.axis)
        assert lockstep is not None
        number = counter(loop.axis, -(-whole.cap // loop.step))
        counters.append((number, ix.ceil_div(whole.size, loop.step)))
        points = whole.piece(number if whole.cap > loop.step else 0, loop.step)
        body = _for_each_size(body, lockstep, points, nest.lanes, storage)
    if any(loop.kind is Kind.PARALLEL for loop in nest.loops):
        return in_parallel(counters, body)
    for var, count in reversed(counters):
        body = (For(var, count, body),)
    return body


def _for_each_size(
    body: Body, lockstep: Lockstep, points: Range, lanes: int, storage: Storage
) -> Body:
    """Return a body for a block of points, in a form of its own for each size that is known."""

    def form(points: Range) -> Body:
        room = points.cap + -points.cap % lanes
        wide = {b: replace(b, shape=(b.shape[0] * room,)) for b in lockstep.varying}
        storage.padded.update(dict.fromkeys(wide.values(), lanes))
        return _Block(lockstep, points, lanes, room, wide).lower(body)

    is_small = points.cap <= _MOST_UNROLLED * lanes
    *known, last = [Range.of(points.start, n) for n in sorted(points.sizes or ())] or [points]
    if points.sizes is None and is_small:
        known = [Range.of(points.start, points.cap)]
    result = form(last)
    for each in known:
        is_size = expr.guard(points.size - each.size, each.size - points.size)
        result = (If(is_size, form(each), result),)
    return result


@dataclass(frozen=True)
class _Block:
    """A block is a range of points that run in lockstep. Its `wide` variables have `room` each."""

    lockstep: Lockstep
    points: Range
    lanes: int
    room: int
    wide: dict[Buffer, Buffer]

    def lower(self, body: Body) -> Body:
        result: list[Statement] = []
        for differs, run in groupby(body, self.lockstep.differs):
            if differs:
                result += self._for_each_point(tuple(run))
            else:
                result += (each for statement in run for each in self._shared(statement))
        return tuple(result)

    def _shared(self, s: Statement) -> Body:
        """Return a statement that the block runs once."""
        if isinstance(s, Alloc) and s.buffer in self.wide:
            return private(self.wide[s.buffer], self.lower(s.body))
        if isinstance(s, If):
            return (If(s.condition, self.lower(s.body), self.lower(s.otherwise)),)
        return (replace(s, body=self.lower(s.body)) if isinstance(s, loops.Compound) else s,)

    def _for_each_point(self, run: Body) -> Body:
        """Return some statements over the block's whole vectors, and then over a partial one."""
        full, left = self.points.size // self.lanes, self.points.size % self.lanes
        body: Body = ()
        if most := self.points.cap // self.lanes:
            number = counter(self.lockstep.axis, most)
            kind = Kind.UNROLLED if full == most <= _MOST_UNROLLED else Kind.SERIAL
            body = (For(number, full, self._vector(run, number * self.lanes, self.lanes), kind),)
        if left != 0:
            body += when(expr.guard(left - 1), *self._vector(run, full * self.lanes, left))
        return body

    def _vector(self, run: Body, first: Dim, count: Dim) -> Body:
        lane = counter(self.lockstep.axis, self.lanes)
        slot = first + lane if self.lanes > 1 else first

        def own(load: Load) -> Load:
            if load.buffer not in self.wide:
                return load
            return self.wide[load.buffer][load.indices[0] * self.room + slot]

        at = {self.lockstep.axis: self.points.start + slot}
        body = loops.map_expressions(run, lambda e: expr.rewrite_loads(e, own, at))
        if self.lanes == 1:
            return body
        hints: Body = tuple(
            s for s in body if isinstance(s, Prefetch)
        )  # one serves the whole vector
        rest = tuple(s for s in body if not isinstance(s, Prefetch))
        hints = loops.map_expressions(hints, lambda e: expr.rewrite(e, {lane: 0}))
        return (*hints, For(lane, count, rest, Kind.VECTOR, self.lanes))
