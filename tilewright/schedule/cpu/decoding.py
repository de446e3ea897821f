"""This rule schedules the attention of a few queries to a long cache.

So few queries do not repay a packed copy. Keys and values are read once where they lie, in blocks
of one item's positions that the threads divide. That one pass serves every head and beam that
shares them, and skips what a mask hides from all of those.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.attention import Span, attention_of
from tilewright.ir.expr import Expr, Load, Op, Reduce
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Kind
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.sizes import typical
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import ScheduleBuilder, define, inlined, still_read, swapped
from tilewright.schedule.cpu.rows import serial_nests
from tilewright.schedule.cpu.simple import loop_kind, map_nest, parallelize
from tilewright.schedule.cpu.stencil import stencil_nest
from tilewright.schedule.knobs import Space, typical_points
from tilewright.schedule.layout import LINE_BYTES
from tilewright.schedule.plan import Limit, Loop, Nest, Schedule, Sweep

_FEW_QUERIES = 16  # the most queries for each head of the cache that this rule takes
_AHEAD = 2048  # keys are prefetched this many elements ahead of their use
_BLOCK = 8192  # by default, a block has about so many elements of one item
_MOST_SHARING = 8  # the most queries in one tile

Prefetch = tuple[expr.Buffer, Dim]


@dataclass(frozen=True)
class _Reader:
    """A reader sums `other * operand`, where `operand` is a function of one load from a cache."""

    stage: Stage
    other: Expr
    operand: Expr
    cache: Load
    position: Axis
    depth: Axis  # the axis along which the cache is contiguous

    @property
    def queries(self) -> list[Axis]:
        return [axis for axis in self.stage.axes if axis not in expr.symbols(self.cache)]

    @property
    def sharing(self) -> int:
        """Return how many queries a tile serves with each element that it loads."""
        return max(min(typical(self.queries[-1].extent), _MOST_SHARING), 1) if self.queries else 1

    @property
    def heads(self) -> list[Axis]:
        others = (*self.queries, self.position, self.depth)
        return [axis for axis in self.stage.axes if axis not in others]

    def stride(self, axis: Axis) -> int:
        return typical(ix.stride(self.cache.offset, axis) or 0)

    @property
    def outer(self) -> list[Axis]:
        """Return the axes along which the cache lies in separate runs of positions."""
        gathers = expr.symbols(*self.cache.checked_values)
        row = self.stride(self.position)
        return [axis for axis in self.heads if axis in gathers or self.stride(axis) > row]

    @property
    def items(self) -> list[Axis]:
        """Return the free axes within a row of the cache, whose items may differ in length."""
        return [a for a in self.heads if a not in self.outer and not isinstance(a.extent, int)]

    @property
    def inner(self) -> list[Axis]:
        """Return the heads that lie together in one item's part of a row, the outermost first."""
        own = (axis for axis in self.heads if axis not in (*self.outer, *self.items))
        return sorted(own, key=lambda axis: -self.stride(axis))

    @property
    def piece(self) -> int:
        """Return the elements of one item's part of a row."""
        return typical_points((*self.inner, self.depth))

    def fetch(self, at: Mapping[Axis, Dim], width: int, skip: Dim = 0) -> list[Prefetch]:
        """Return prefetches that cover `width` elements, from `skip` after some indices."""
        # A prefetch from a page that the cache has not reached yet would walk the page tables.
        at = {**at, self.position: ix.minimum(at[self.position], self.position.extent - 1)}
        line, start = LINE_BYTES // itemsize(self.cache.dtype), ix.substitute(self.cache.offset, at)
        return [(self.cache.buffer, start + skip + n) for n in range(0, width, line)]


def schedule_decoding(
    builder: ScheduleBuilder, stages: Sequence[Stage], space: Space
) -> Schedule | None:
    """Return the schedule, or None for a kernel of another kind."""
    readers = {s: reader for s in stages if (reader := _as_reader(s, stages, builder.func))}
    if not (builder.func.is_band and len(readers) == 2):
        return None
    values = next(reversed(readers.values()))
    size = space.count("positions", (8, 16, 32, 64, 128), _BLOCK / values.piece)
    kind = Kind.PARALLEL if space.threads > 1 and space.flag("split", True) else Kind.SERIAL
    *rest, last = (readers[stage].stage if stage in readers else stage for stage in stages)
    needed, nests = [*still_read(rest, last), last], list[Nest | Sweep]()
    parts = attention_of(stages, builder.func.outputs)
    span = parts.span if parts else None
    for number, (original, stage) in enumerate(zip(stages, (*rest, last), strict=True)):
        own, reader = space.within(f"stage{number}"), readers.get(original)
        if reader and reader.depth in stage.reduce_axes:
            nests.append(_scores(reader, size, kind, own, span))
        elif reader:
            nests += _mixing(reader, size, kind, own, builder, span)
        elif stage in needed:
            serial = serial_nests(builder, [stage], own.fixed(), None)
            nests += [parallelize(nest, loop_kind(own.fixed(), stage)) for nest in serial]
    return builder.finish(*nests)


def _as_reader(stage: Stage, stages: Sequence[Stage], func: PrimFunc) -> _Reader | None:
    total = stage.reduction
    if total is None or (total.combine, total.dtype, len(total.axes)) != ("add", "float32", 1):
        return None
    if not (isinstance(total.body, Op) and total.body.name == "mul"):
        return None
    grid = *stage.axes, *total.axes
    for other, given in (total.body.args, total.body.args[::-1]):
        loads = expr.loads(operand := inlined(given, stages))
        loads = [e for e in loads if not any(e in expr.loads(*x.checked_values) for x in loads)]
        if len(loads) != 1 or (cache := loads[0]).buffer not in func.inputs:
            continue
        own = [a for a in stage.axes if a in expr.symbols(cache) and a not in expr.symbols(other)]
        depth = next((a for a in grid if ix.stride(cache.offset, a) == 1), None)
        ends = {*own, *total.axes}
        if len(own) == 1 and depth in ends and isinstance(depth.extent, int):
            (position,) = ends - {depth}
            if not ends.isdisjoint(expr.symbols(*cache.checked_values)):
                continue  # no prefetch can follow such a gather
            reader = _Reader(swapped(stage, given, operand), other, operand, cache, position, depth)
            if typical_points(reader.queries) <= _FEW_QUERIES:
                return reader
    return None


def _scores(reader: _Reader, size: int, kind: Kind, space: Space, span: Span | None) -> Sweep:
    """Return a sweep that takes each score as a sum along the vectors of one key."""
    position, depth, query = reader.position, reader.depth, next(reversed(reader.queries), None)
    sharing, lanes = reader.sharing, space.fixed().lanes("float32", depth.extent)
    keys = space.choose("keys", (1, 2, 4), 1)
    along = (position, *reader.inner)[-1]  # neighbouring keys lie along this
    loops = (
        *(Loop(axis, keys if axis is along else 1) for axis in (position, *reader.inner)),
        *(Loop(axis, sharing if axis is query else 1) for axis in reader.queries),
        Loop(depth, lanes),
    )
    at = {position: position - (-_AHEAD // reader.piece)}
    fetches = (x for n in range(keys) for x in reader.fetch(at, lanes, n * reader.stride(along)))
    nest = Nest(reader.stage, loops, depth, lanes, tuple(fetches))
    limit = span and Limit(position, 1, *span)
    return Sweep((nest,), _tasks(reader, Loop(position, size, kind)), limit=limit)


def _tasks(reader: _Reader, blocks: Loop) -> tuple[Loop, ...]:
    outer, items = ([Loop(a, 1, blocks.kind) for a in x] for x in (reader.outer, reader.items))
    return *outer, blocks, *items


def _mixing(
    reader: _Reader,
    size: int,
    kind: Kind,
    space: Space,
    builder: ScheduleBuilder,
    span: Span | None,
) -> list[Nest | Sweep]:
    """Return the nests that sum the values within each block of positions, and then the blocks."""
    stage, length, depth = reader.stage, reader.position.extent, reader.depth
    assert stage.reduction is not None
    block, inner = Axis("block", ix.ceil_div(length, size)), Axis("position", size)
    term = expr.rewrite(reader.other * reader.operand, {reader.position: block * size + inner})
    grid = [*reader.outer, block, *reader.items, *reader.inner, *reader.queries, depth]
    parts = define("parts", grid, Reduce("add", (inner,), term), at_run_time=True)
    query = reader.queries[-1] if reader.queries else None
    lanes, sharing = space.fixed().lanes("float32", depth.extent), reader.sharing
    room = space.target.registers * 3 // 4 // sharing
    widths = [n for n in (8, 4, 2, 1) if n <= room and (n == 1 or n * lanes <= depth.high + 1)]
    width = lanes * space.choose("vectors", widths, widths[0])
    rows = (Loop(a, sharing if a is query else 1) for a in (*reader.inner, *reader.queries))
    loops = *rows, Loop(depth, width), Loop(inner)
    # A block takes several passes, which together prefetch all of the next block, in order.
    within = ix.flatten((*reader.inner, depth), [a.extent for a in (*reader.inner, depth)])
    done = within * size + inner * width
    at: dict[Axis, Dim] = dict.fromkeys((*reader.inner, depth), 0)
    at |= {reader.position: (block + 1) * size + done // reader.piece}
    nest = Nest(parts, loops, depth, lanes, tuple(reader.fetch(at, width, done % reader.piece)))
    first, end = span or (expr.const(0, "int32"), te.index(length, "int32"))
    start = te.index(block * size, "int32")
    limit = Limit(inner, 1, first - start, end - start)
    sweep = Sweep((nest,), _tasks(reader, Loop(block, 1, kind)), limit=limit)
    whole = swapped(stage, stage.reduction, Reduce("add", (block,), parts.buffer[grid]))
    cleared = [replace(parts, value=expr.const(0, "float32"))] if span else []
    first_nests = (map_nest(each, space.fixed()) for each in cleared)
    return [*first_nests, sweep, stencil_nest(whole, space.fixed(), builder)]
