"""This rule schedules the attention of a few queries to a long cache.

So few queries do not repay a packed copy. Keys and values are read once where they lie, in blocks
of positions that the threads divide. That one pass serves every head that shares them, and skips
the blocks that a mask hides from all queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.attention import Span, attention_of
from tilewright.ir.expr import Expr, Load, Op, Reduce
from tilewright.ir.index import Axis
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
_AHEAD = 1024  # keys are prefetched this many elements ahead of their use
_SUMS = 4  # independent sums that a tile of scores aims at, to hide the latency of a multiply-add
_MOST_SHARING = 8  # the most queries in one tile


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

    def fetch(self, offset: ix.Dim, width: int) -> tuple[tuple[expr.Buffer, ix.Dim], ...]:
        """Return prefetches that cover `width` elements of keys or values, from `offset` on."""
        line = LINE_BYTES // itemsize(self.cache.dtype)
        return tuple((self.cache.buffer, offset + at) for at in range(0, width, line))


def schedule_decoding(
    builder: ScheduleBuilder, stages: Sequence[Stage], space: Space
) -> Schedule | None:
    """Return the schedule, or None for a kernel of another kind."""
    readers = {s: reader for s in stages if (reader := _as_reader(s, stages, builder.func))}
    if not (builder.func.is_band and len(readers) == 2):
        return None
    size = space.choose("positions", (16, 32, 64, 128), 64)
    kind = Kind.PARALLEL if space.threads > 1 and space.flag("split", True) else Kind.SERIAL
    *rest, last = (readers[stage].stage if stage in readers else stage for stage in stages)
    needed, nests = [*still_read(rest, last), last], list[Nest | Sweep]()
    parts = attention_of(stages, builder.func.outputs)
    span = parts.span if parts else None
    for number, (original, stage) in enumerate(zip(stages, (*rest, last), strict=True)):
        own, reader = space.within(f"stage{number}"), readers.get(original)
        if reader and reader.depth in stage.reduce_axes:
            nests.append(_within(span, _scores(reader, size, kind, own), 1))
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
        if len(loads) != 1 or (cache := loads[0]).buffer not in func.inputs:
            continue
        if expr.children(cache):  # no prefetch can follow a gather
            continue
        own = [a for a in stage.axes if a in expr.symbols(cache) and a not in expr.symbols(other)]
        depth = next((a for a in grid if ix.stride(cache.offset, a) == 1), None)
        ends = {*own, *total.axes}
        if len(own) == 1 and depth in ends and isinstance(depth.extent, int):
            (position,) = ends - {depth}
            reader = _Reader(swapped(stage, given, operand), other, operand, cache, position, depth)
            if typical_points(reader.queries) <= _FEW_QUERIES:
                return reader
    return None


def _scores(reader: _Reader, size: int, kind: Kind, space: Space) -> Nest:
    """Return a nest that takes each score as a sum along the vectors of one key."""
    position, depth, query = reader.position, reader.depth, next(reversed(reader.queries), None)
    sharing, lanes = reader.sharing, space.fixed().lanes("float32", depth.extent)
    keys = space.count("keys", (1, 2, 4), _SUMS / sharing)
    steps = {position: keys} | dict.fromkeys(reader.heads, 1)
    in_memory = sorted(steps, key=lambda a: -typical(ix.stride(reader.cache.offset, a) or 0))
    loops = (
        Loop(position, size, kind),
        *(Loop(axis, steps[axis]) for axis in in_memory),
        *(Loop(axis, sharing if axis is query else 1) for axis in reader.queries),
        Loop(depth, lanes),
    )
    row = ix.stride(reader.cache.offset, position) or 0
    ahead = reader.cache.offset + row * -(-_AHEAD // max(typical(row), 1))
    fetches = (each for key in range(keys) for each in reader.fetch(ahead + key * row, lanes))
    return Nest(reader.stage, loops, depth, lanes, tuple(fetches))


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
    at = block * size + inner
    # Past the end, the last value is read again, with no weight.
    weight = expr.select(
        expr.guard(length - 1 - at), expr.rewrite(reader.other, {reader.position: at}), 0
    )
    value = expr.rewrite(reader.operand, {reader.position: ix.minimum(at, length - 1)})
    grid = [block, *reader.heads, *reader.queries, depth]
    parts = define("parts", grid, Reduce("add", (inner,), weight * value), at_run_time=True)
    query = reader.queries[-1] if reader.queries else None
    lanes, sharing = space.fixed().lanes("float32", depth.extent), reader.sharing
    room = space.target.registers * 3 // 4 // sharing
    widths = [n for n in (8, 4, 2, 1) if n <= room and (n == 1 or n * lanes <= depth.high + 1)]
    width = lanes * space.choose("vectors", widths, widths[0])
    rows = (Loop(axis, sharing if axis is query else 1) for axis in grid[1:-1])
    loops = Loop(block, 1, kind), *rows, Loop(depth, width), Loop(inner)
    # A block takes several passes, which together prefetch all of the next block, in order.
    row = ix.stride(reader.cache.offset, reader.position) or 0
    start = ix.substitute(reader.cache.offset, {reader.position: 0})
    within = sum(a * k for a, k in ix.linear(start)[0].items() if k < typical(row))
    ahead = start + (block + 1) * size * row + within * (size - 1) + inner * width
    nest = Nest(parts, loops, depth, lanes, reader.fetch(ahead, width))
    whole = swapped(stage, stage.reduction, Reduce("add", (block,), parts.buffer[grid]))
    cleared = (
        [map_nest(replace(parts, value=expr.const(0, "float32")), space.fixed())] if span else []
    )
    return [*cleared, _within(span, nest, size), stencil_nest(whole, space.fixed(), builder)]


def _within(span: Span | None, nest: Nest, keys: int) -> Nest | Sweep:
    """Make a nest's first loop, whose axis counts runs of `keys`, skip what no span holds."""
    if span is None:
        return nest
    outer, *inner = nest.loops
    limit = Limit(outer.axis, 1, span.first / keys, (span.end + (keys - 1)) / keys)
    return Sweep((replace(nest, loops=tuple(inner)),), (outer,), limit=limit)
