"""This rule schedules a product by packed weights whose groups are summed in integers.

For each group, a register tile of exact sums is scaled and added to a tile of floats. With few
rows, each word is unpacked as it is read. Many rows share a panel that is unpacked once.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import axes, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Op, Reduce, unwidened
from tilewright.ir.index import Axis
from tilewright.ir.matrix import INSTRUCTIONS
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction, contraction, sums_groups
from tilewright.schedule.builder import ScheduleBuilder, define, swapped
from tilewright.schedule.cpu.instructions import choose_algorithm
from tilewright.schedule.cpu.prefetch import prefetch_level
from tilewright.schedule.cpu.product import block
from tilewright.schedule.cpu.simple import loop_kind, map_nest, parallelize
from tilewright.schedule.knobs import Space, part_counts, typical_points
from tilewright.schedule.layout import LINE, Layout
from tilewright.schedule.plan import Loop, Nest, Schedule, Tensorized

_FEW_ROWS = 4  # up to so many rows form one tile, which reads each word once
_AHEAD = 1024  # weights are prefetched this many words ahead of their use


def schedule_groups(builder: ScheduleBuilder, stages: Sequence[Stage], space: Space) -> Schedule:
    *producers, total = stages
    original = next(stage for stage in producers if sums_groups(stage, total))
    total = _with_merged_rows(total, original)
    (load,) = (e for e in total.loads if e.buffer is original.buffer)
    column = next(axis for axis in total.axes if ix.stride(load.offset, axis) == 1)
    grid = [*(axis for axis in total.axes if axis is not column), *total.reduce_axes, column]
    sums = define("sums", grid, original.at(load.indices), at_run_time=True)
    total, form = swapped(total, load, sums.buffer[grid]), contraction(sums)
    assert form is not None
    rows, kind = typical_points(form.rows), loop_kind(space, sums)

    usable = (i for i in INSTRUCTIONS.values() if i.takes_codes and i.feature_of(space.target))
    name = choose_algorithm(space, {i.name: 1 / i.rate for i in usable})
    instruction, space = INSTRUCTIONS.get(name), space.within(name)
    lanes = instruction.columns if instruction else space.float_lanes
    height, width = _tile(space, rows, typical(column.extent) // lanes)
    row = form.rows[-1] if form.rows else None
    inner = [Loop(axis, axis.high + 1) for axis in sums.reduce_axes]
    if rows > height:  # LLVM would regroup a whole block's sums, and then spill them
        inner[0] = Loop(inner[0].axis)
    summing, unpacking = [Nest(sums, tuple(inner), column, lanes)], list[Nest]()
    if instruction:
        codes, sums = _on_words(sums, form)
        builder.layouts[codes.buffer] = Layout.dense(len(codes.axes))
        once = (Loop(axis) for axis in codes.axes if axis in form.batch)
        unpacking = [Nest(codes, tuple(once), column, lanes)]
        tensorized = Tensorized(instruction, row)
        summing = [Nest(sums, tuple(inner[:-1]), column, lanes, tensorized=tensorized)]
    if rows <= height:
        summing, unpacking = unpacking + summing, []

    # A block of rows, as bytes with their scales, stays in the cache while all panels pass by.
    depth = typical_points((*total.reduce_axes, *sums.reduce_axes))
    wanted = rows * depth / 3 / space.cache_budget
    parts = space.count("row_parts", part_counts(-(-rows // _FEW_ROWS)), wanted)
    blocks = [Loop(a, block(a.extent, parts, height) if a is row else 1, kind) for a in form.rows]
    panels = [Loop(axis, 1, kind) for axis in form.batch if axis in total.axes]
    *groups, last = total.reduce_axes
    loops = (
        *blocks,
        *panels,
        Loop(column, width * lanes, producers=tuple(unpacking)),
        *(Loop(axis, height) for axis in form.rows[-1:]),
        *map(Loop, groups),
        Loop(last, producers=tuple(summing)),
    )
    nest = Nest(total, loops, column, lanes)
    if rows <= height and space.flag("prefetch", True):
        ahead = _stream(total, form, original.reduce_axes)
        nest = replace(nest, prefetch=ahead, prefetch_level=prefetch_level(space))
    maps = (map_nest(stage, space.fixed()) for stage in producers if stage is not original)
    return builder.finish(*(parallelize(each, kind) for each in maps), nest)


def _with_merged_rows(total: Stage, sums: Stage) -> Stage:
    """Merge the axes of the rows, so that a tile can span the items of a batch."""
    form, (load,) = contraction(sums), (e for e in total.loads if e.buffer is sums.buffer)
    assert form is not None
    used = ix.leaves(
        *(i for i, own in zip(load.indices, sums.store, strict=True) if own in form.rows)
    )
    rows = [axis for axis in total.axes if axis in used]
    return axes.merge(total, rows)[0] if rows else total


def _tile(space: Space, rows: int, vectors: int) -> tuple[int, int]:
    """Choose a tile's rows and vectors. Its float totals may spill, being used once in a group."""
    most = space.target.registers // 2
    widths = [n for n in (4, 2, 1) if n <= max(vectors, 1)]
    if rows <= _FEW_ROWS:
        tiles = [(max(rows, 1), n) for n in widths if n * rows <= most]
    else:
        tiles = [(most * eighths // 8, min(2, widths[0])) for eighths in (4, 3, 5)]
    return space.pick("tile", {f"{height}x{width}": (height, width) for height, width in tiles})


def _on_words(sums: Stage, form: Contraction) -> tuple[Stage, Stage]:
    """Return a stage that unpacks four codes to a word, and the sums as `dot` terms of words."""
    assert sums.reduction is not None
    byte = unwidened(form.right)
    assert isinstance(byte, Op) and isinstance(byte.args[0], Op)
    grid = [*form.batch, *sums.reduce_axes[:-1], form.column]
    codes = define("codes", grid, byte.args[0].args[0], at_run_time=True)
    term = Op("dot", (unwidened(form.left), codes.buffer[grid]), sums.reduction.dtype)
    return codes, replace(sums, value=Reduce("add", sums.reduce_axes, term))


def _stream(
    total: Stage, form: Contraction, within: Sequence[Axis]
) -> tuple[tuple[expr.Buffer, ix.Dim], ...]:
    """Return prefetches for the words and the parameters of a later group."""
    assert total.reduction is not None
    (words,) = expr.loads(form.right)
    weights = [words, *(e for e in expr.loads(total.reduction) if e.buffer.constant)]
    group = ix.upper(ix.stride(words.offset, total.reduce_axes[-1]) or 0)
    ahead = []
    for load in weights:
        stride = ix.upper(ix.stride(load.offset, total.reduce_axes[-1]) or 0)
        start = ix.substitute(load.offset, dict.fromkeys(within, 0)) + _AHEAD // group * stride
        ahead += [(load.buffer, start + at) for at in range(0, stride, LINE)]
    return tuple(ahead)
