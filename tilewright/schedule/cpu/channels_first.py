"""This module adapts contractions whose rows lie side by side, as a channels-first image's do.

Vectors usually run along the columns. If both the left operand and the result run along a row
instead, so can the vectors. If only one does, it is transposed on its way in or out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import axes
from tilewright.ir import index as ix
from tilewright.ir.expr import Load
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction, contraction, has_window, is_constant, stride_of
from tilewright.schedule.builder import ScheduleBuilder, innermost, moved, still_read
from tilewright.schedule.cpu.product import Product, block, choose_tile, streamed
from tilewright.schedule.cpu.simple import TASKS_PER_THREAD, loop_kind, map_nest, parallelize
from tilewright.schedule.knobs import Space, part_counts, typical_points
from tilewright.schedule.layout import LINE
from tilewright.schedule.lowering.region import fit_inside
from tilewright.schedule.lowering.transposition import FEWEST_TRANSPOSED
from tilewright.schedule.plan import Loop, Schedule, compute_at

# These bounds were found by measurement.
_FEWEST_ROWS = 16  # fewer rows do not pay for a transpose
_DEEPEST = 2048  # a longer sum takes so long that its results may be stored lane by lane
_FEWEST_CHANNELS = 16  # fewer are read where they lie, since the hardware follows so many streams
_MANY_COLUMNS = 190  # so many read the left operand often enough to pay for any transpose
_LONG_ROW = 48  # a row of so many pixels fills a tile of vectors
_WIDEST_STRIDE = 8  # pixels that are further apart cannot be packed by shuffles
_SHALLOW = 64  # a sum of up to so many terms takes less time than a transpose of its results
_PAGE, _MOST_COLLIDING = 1024, 48  # rows that are whole pages apart evict each other beyond so many
_LONGEST_RUN = 1024  # a block stores at most so many neighbours of each column
_MOST_RECOMPUTED = 2  # for each tap of a window, which the packing repeats anyway


def stores_across(stage: Stage, form: Contraction) -> bool:
    """Return whether a contraction would store its vectors lane by lane, at a cost that shows."""
    if (stored := innermost(stage)) not in form.rows or typical_points(form.rows) < _FEWEST_ROWS:
        return False
    assert stored is not None
    is_wide = min(typical(stored.extent), typical(form.column.extent)) >= FEWEST_TRANSPOSED
    return is_wide and typical_points(stage.reduce_axes) <= _DEEPEST


def dimension_across(stage: Stage, form: Contraction) -> int | None:
    """Return the left operand's dimension of the depth, if each term lies in another cache line."""
    left, depth = form.left, stage.reduce_axes[-1]
    if not isinstance(left, Load) or left.checked_values or left.buffer.constant:
        return None
    dims = [d for d, index in enumerate(left.indices) if depth in ix.leaves(index)]
    is_far = len(dims) == 1 and typical(stride_of(left, depth) or 0) >= LINE
    is_large = min(typical(depth.extent), typical(form.column.extent)) >= _FEWEST_CHANNELS
    runs_along_rows = any(axis in form.rows for axis in ix.leaves(left.indices[-1]))
    is_reused = typical_points(form.rows) >= _FEWEST_ROWS
    return dims[0] if is_far and is_large and runs_along_rows and is_reused else None


def gains_by_reordering(stage: Stage, form: Contraction) -> bool:
    """Return whether a left operand is so slow to read where it lies that a transpose pays."""
    if dimension_across(stage, form) is None:
        return False
    assert isinstance(form.left, Load)
    depth = stage.reduce_axes[-1]
    collides = typical(stride_of(form.left, depth) or 0) % _PAGE == 0
    is_reused = has_window(form.left, stage.reduce_axes) or form.column.high >= _MANY_COLUMNS
    return is_reused or (collides and depth.high >= _MOST_COLLIDING)


def gains_by_flipping(stage: Stage, form: Contraction) -> bool:
    """Return whether a flipped contraction packs its pixels faster than it would transpose them."""
    assert isinstance(form.right, Load)
    is_dense = stride_of(form.right, form.column) == 1
    return is_dense or typical_points(stage.reduce_axes) <= _SHALLOW


def flipped(stage: Stage, form: Contraction) -> tuple[Stage, Contraction] | None:
    """Return a contraction with its last row as the column, if its operand runs along that too."""
    is_narrow = typical(form.column.extent) < _FEWEST_CHANNELS  # so its vectors would be too
    is_stored_so = stores_across(stage, form) and form.rows[-1] is innermost(stage)
    if not (is_stored_so or (is_narrow and form.rows and is_constant(form.right))):
        return None
    if not (isinstance(form.left, Load) and isinstance(form.right, Load)):
        return None
    stride = stride_of(form.left, form.rows[-1])
    is_near = isinstance(stride, int) and 0 < stride <= _WIDEST_STRIDE
    # A window on many channels is better left to Winograd.
    is_deep = dimension_across(stage, form) is not None
    is_filter = is_deep and has_window(form.left, stage.reduce_axes)
    if not is_near or is_filter or form.left.checked_values or form.right.checked_values:
        return None
    *batch, pixel = form.rows
    while batch and axes.contiguous(stage, batch[-1], pixel):
        stage, pixel = axes.merge(stage, [batch.pop(), pixel])
    if not (merged := contraction(stage)) or merged.column is not form.column:
        return None
    turned = Contraction(merged.left, merged.right, (form.column,), pixel, (*form.batch, *batch))
    return (stage, turned) if typical(pixel.extent) >= _LONG_ROW else None


def schedule(
    builder: ScheduleBuilder,
    producers: Sequence[Stage],
    stage: Stage,
    form: Contraction,
    space: Space,
) -> Schedule:
    """Schedule a flipped contraction. Each block of pixels is packed once, for all the filters."""
    tile = choose_tile(space, form.right.dtype, form.rows[0].extent, form.column)
    pixels, depth = typical(form.column.extent), typical_points(stage.reduce_axes)
    run = min(space.cache_budget / 2 / max(depth, 1), _LONGEST_RUN)
    tasks = TASKS_PER_THREAD * (space.threads - 1) / max(typical_points(form.batch), 1)
    counts = part_counts(math.ceil(pixels / _LONG_ROW))
    parts = space.count("column_parts", counts, max(pixels / run, tasks))
    blocks = dict.fromkeys(form.batch, 1)
    blocks[form.column] = block(form.column.extent, parts, tile.columns)
    nest, copies = Product(stage, form, tile, blocks).nest(space, builder, panels_outside=False)
    if space.flag("warm", True):
        ahead = {form.column: form.column + tile.columns}
        nest = replace(nest, warm=tuple(moved(load, ahead) for load in streamed(stage)))
    assert isinstance(nest.stage, Stage)
    feeding = still_read([*producers, *copies], nest.stage)
    kind = loop_kind(space, stage)
    outer = [Loop(axis, step, kind) for axis, step in blocks.items()]
    early = [each for each in feeding if each not in copies]
    taps = typical_points(a for a in stage.reduce_axes if has_window(form.right, (a,)))
    if fit_inside(stage, outer, early, _MOST_RECOMPUTED * taps):
        early = []
    first = (parallelize(map_nest(each, space.fixed()), kind) for each in early)
    inside = (map_nest(each, space.fixed()) for each in feeding if each not in early)
    return builder.finish(*first, nest.inside(*compute_at(outer, *inside)))
