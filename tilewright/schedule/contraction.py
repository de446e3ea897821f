"""The rule for contractions: matrix products and convolutions, with the maps that feed them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import axes
from tilewright.ir import index as ix
from tilewright.ir.index import Axis
from tilewright.ir.loops import Kind
from tilewright.ir.prim import Stage
from tilewright.ir.structure import Contraction, contraction, has_window
from tilewright.schedule import strassen, winograd
from tilewright.schedule.bilinear import schedule_bilinear
from tilewright.schedule.draft import Draft, still_read
from tilewright.schedule.knobs import ALGORITHM, DIRECT, Space, ladder, typical
from tilewright.schedule.plan import Loop, Schedule, computing
from tilewright.schedule.product import Product, block, choose_tile, streamed
from tilewright.schedule.region import repetition
from tilewright.schedule.simple import map_nest, sharing, spread
from tilewright.schedule.stencil import schedule_stencil


def schedule_contraction(draft: Draft, stages: Sequence[Stage], space: Space) -> Schedule:
    *producers, stage = stages
    form = contraction(stage)
    assert form is not None
    algorithms = {}
    if not (space.settings.strict or draft.func.exact):
        algorithms = {
            a.name: a
            for family in (winograd, strassen)
            for a in family.offers(stage, form, space.target)
        }
    costs = {DIRECT: 1.0} | {name: algorithm.cost for name, algorithm in algorithms.items()}
    cheapest = min(costs, key=costs.__getitem__)
    if (name := space.choose(ALGORITHM, list(costs), cheapest)) != DIRECT:
        rewritten = algorithms[name].rewrite(producers)
        schedule = schedule_bilinear(draft, producers, rewritten, space.within(name))
    elif merged := _across_groups(stage, form, space):
        schedule = schedule_stencil(draft, [*producers, merged], space.within("groups"))
    else:
        schedule = _direct(draft, producers, stage, form, space.within(DIRECT))
    return replace(schedule, delay=costs[name] / costs[cheapest] if costs[cheapest] else 1)


def _across_groups(stage: Stage, form: Contraction, space: Space) -> Stage | None:
    """Groups too narrow to fill a vector share one, and each lane picks its own group's input."""
    narrow = 2 * typical(form.column.extent) <= space.target.vector_bytes // 4
    group = next((a for a in form.batch if ix.stride(stage.offset, a) == form.column.extent), None)
    if narrow and group and form.has_weights and space.flag("across_groups", True):
        return axes.merge(stage, [group, form.column])[0]
    return None


def _direct(
    draft: Draft, producers: list[Stage], stage: Stage, form: Contraction, space: Space
) -> Schedule:
    size = {axis: typical(axis.extent) for axis in (*stage.axes, *stage.reduce_axes)}
    rows, columns = math.prod(size[axis] for axis in form.rows), size[form.column]
    depth = math.prod(size[axis] for axis in stage.reduce_axes)
    window = depth // size[stage.reduce_axes[-1]] if has_window(form.left, stage.reduce_axes) else 1
    room = space.target.l2_bytes // 8  # half the cache, in elements
    kind = sharing(space, stage)

    longest = size[form.rows[-1]] if form.rows else 1
    stage, form, within = _merge_rows(stage, form, bool(producers), space)
    tile_rows = form.rows[-1].extent if form.rows else 1
    tile = choose_tile(within, form.right.dtype, tile_rows, form.column)

    # Small weights stay in the cache while rows stream past. Else a block of rows stays, and
    # panels of weights stream past it.
    streams = depth * columns > (room if rows >= 512 else room // 2) or rows <= longest <= 8
    panels_outside = space.flag("panels_outside", streams)
    blocks: dict[Axis, int] = dict.fromkeys(form.batch, 1)
    depth_parts = 1
    if depth >= 512 and rows > 8:
        # The rows share the cache with the panel in use and the one being fetched.
        kept = min(rows, 128) / window
        wanted = min(max(kept, (kept + 2 * tile.columns) / 1.5) * depth / room, depth / 384)
        deepest, *inner = stage.reduce_axes
        even = [n for n in ladder(depth // 128) if not inner or size[deepest] % n == 0]
        depth_parts = space.count("depth_parts", even, wanted)
        if depth_parts > 1:
            blocks[deepest] = block(deepest.extent, depth_parts, 1 if inner else 16)
    if panels_outside:
        wanted = rows * depth / window / depth_parts / room
    else:
        wanted = max(rows * depth / window / room * 4, 8 * space.threads)
    row_parts = space.count("row_parts", ladder(max(rows // 6, 1)), wanted)
    blocks |= _row_blocks(form.rows, row_parts, tile.rows)
    if not panels_outside:
        wanted = 1
    elif depth_parts > 1:
        wanted = max(columns / 384, 1) if space.threads == 1 else max(columns / 192, space.threads)
    else:
        wanted = columns
    column_parts = space.count("column_parts", ladder(-(-columns // 16)), wanted)
    blocks[form.column] = block(form.column.extent, column_parts, tile.columns)

    nest, copies = Product(stage, form, tile, blocks).nest(space, draft, producers, panels_outside)
    if space.flag("warm", rows * columns > room and depth >= 64):
        nest = replace(nest, warm=tuple(streamed(stage)))
    assert isinstance(nest.stage, Stage)
    order = [*form.batch, *form.rows, form.column]
    if row_parts > 1 and column_parts > 1 and space.flag("columns_first", False):
        order = [*form.batch, form.column, *form.rows]
    outer = [Loop(axis, blocks[axis], kind) for axis in order]
    feeding = still_read(producers + copies, nest.stage)
    before = [map_nest(producer, space.fixed()) for producer in feeding]
    if before and space.flag("copy_per_block", repetition(nest.stage, outer, feeding) <= 2):
        return draft.finish(nest.inside(*computing(outer, *before)))
    shared = (spread(n, kind if n.loops else Kind.SERIAL) for n in before)
    return draft.finish(*shared, nest.inside(*outer))


def _merge_rows(
    stage: Stage, form: Contraction, has_producers: bool, space: Space
) -> tuple[Stage, Contraction, Space]:
    """Let a tile run on from one row of an image into the next, unless rows are long anyway."""
    if len(form.rows) < 2:
        return stage, form, space
    dense = not has_producers and all(
        axes.contiguous(stage, *pair) for pair in zip(form.rows, form.rows[1:], strict=False)
    )
    if not dense and not space.flag("merge_rows", typical(form.rows[-1].extent) < 48):
        return stage, form, space.within("unmerged")
    merged, row = axes.merge(stage, form.rows)
    again = contraction(merged)
    if again is None or again.column is not form.column:
        return stage, form, space.within("unmerged")
    return merged, replace(again, rows=(row,)), space


def _row_blocks(rows: Sequence[Axis], parts: int, tile_rows: int) -> dict[Axis, int]:
    """Cut the rows into about so many parts, outer axes first."""
    blocks = {}
    for axis in rows:
        extent = max(typical(axis.extent), 1)
        blocks[axis] = block(axis.extent, min(parts, extent), tile_rows if axis is rows[-1] else 1)
        parts = ix.upper(ix.ceil_div(parts, extent))
    return blocks
