"""This rule schedules matrix products and convolutions, with the maps that feed them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tilewright.ir import axes, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Load
from tilewright.ir.index import Axis
from tilewright.ir.lookups import repeatable
from tilewright.ir.matrix import INSTRUCTIONS, Instruction
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.sizes import FEW_ROWS, most_few_rows, sampled, typical
from tilewright.ir.structure import Contraction, contraction, has_window, is_constant, is_packed
from tilewright.ir.types import is_float
from tilewright.schedule.algorithms import strassen, winograd
from tilewright.schedule.algorithms.bilinear import is_real_product
from tilewright.schedule.builder import (
    ScheduleBuilder,
    inlined,
    innermost,
    still_read,
    sum_of_products,
)
from tilewright.schedule.cpu import channels_first, dots
from tilewright.schedule.cpu.bilinear import schedule_bilinear
from tilewright.schedule.cpu.channels_first import stores_across
from tilewright.schedule.cpu.instructions import (
    choose_algorithm,
    instruction_costs,
    plane_counts,
    usual_instruction,
)
from tilewright.schedule.cpu.operands import has_narrow_weights
from tilewright.schedule.cpu.prefetch import LEADS, USUAL_LEAD
from tilewright.schedule.cpu.product import (
    Product,
    block,
    choose_tile,
    keeps_narrow,
    shared_panel,
    shares_terms,
    streamed,
)
from tilewright.schedule.cpu.simple import loop_kind, map_nest, parallelize
from tilewright.schedule.cpu.stencil import schedule_stencil
from tilewright.schedule.cpu.transposes import reordered, staged
from tilewright.schedule.knobs import DIRECT, Space, part_counts, typical_points
from tilewright.schedule.layout import LINE
from tilewright.schedule.lowering.region import repetition
from tilewright.schedule.plan import Loop, Schedule, compute_at

# These bounds on the defaults were found by measurement.
_UNBLOCKED_ROWS = 8  # up to this many rows reuse a weight too little for blocking to help
_MANY_ROWS = 512  # with this many rows, weights may take the whole cache budget, not just half
_SHORT_ROW = 48  # image rows shorter than this are merged, so that fewer tiles are partial
_SMALLEST_ROW_BLOCK = 6  # no smaller block of rows is offered, since it would not fill a tile
_MOST_ROWS_CACHED = 128  # a block of the sum is sized to keep up to so many rows in the cache
_DEEP_SUM = 512  # a sum this long may be cut into blocks, so that its panels fit in the cache
_SMALLEST_DEPTH_BLOCK = 128  # no shorter block of a sum is offered, since each stores partial sums
_USUAL_DEPTH_BLOCK = 384  # the default aims at blocks of the sum that are no shorter than this
_OVERCOMMIT = 1.5  # rows and two panels together may take so many cache budgets
_STREAMED_BLOCKS = 4  # so many blocks of streamed rows fit in the cache budget
_STREAMED_TASKS = 8  # each thread gets at least so many blocks of streamed rows, for even loads
_DECODING_TASKS = 1  # the same number for narrow weights, which each block must decode
_SERIAL_COLUMNS, _PARALLEL_COLUMNS = 384, 192  # columns per block if the sum is in blocks too
_PREFETCH_DEPTH = 64  # a shorter sum ends before its prefetched outputs arrive
_WORTH_A_COPY = 0.8  # an algorithm may copy shared weights if its relative cost is at most this
_USUAL_LANES = 4, 8, 16
_MOST_RECOMPUTED = 2  # producers run inside each block if that at most doubles their work


def schedule_contraction(
    builder: ScheduleBuilder, stages: Sequence[Stage], space: Space
) -> Schedule:
    *producers, stage = stages
    form = _form_of(stage)
    if not builder.func.shares_layout and (offered := dots.offer(stage, form, space.float_lanes)):
        rivals = instruction_costs([stage], space, builder.func.exact).values()
        if space.flag("dots", dots.gains(offered, rivals)):
            return dots.schedule(builder, producers, stage, offered, space.within("dots"))
    if turned := channels_first.flipped(stage, form):
        has_instruction = instruction_costs([stage], space, builder.func.exact)
        if space.flag("flipped", channels_first.gains_by_flipping(*turned) and not has_instruction):
            return channels_first.schedule(builder, producers, *turned, space.within("flipped"))
    inlinable, across = repeatable(producers), channels_first.dimension_across(stage, form)
    if gains := channels_first.gains_by_reordering(stage, form):
        *producers, stage = _with_left_reordered(stages)
        inlinable, form = [], _form_of(stage)
    algorithms, sums, finish = {}, stage, list[Stage]()
    if is_real_product(stage, form) and not (space.settings.is_strict or builder.func.exact):
        if stores_across(stage, form) and space.flag("staged", True):
            sums, *finish = staged(stage, form.column)
        offers = (
            a for m in (winograd, strassen) for a in m.offers(sums, form, inlinable, space.target)
        )
        algorithms = {algorithm.name: algorithm for algorithm in offers}
    costs = {name: algorithm.cost for name, algorithm in algorithms.items()}
    if not (group := _narrow_group(stage, form, space)):
        costs |= instruction_costs([stage], space, builder.func.exact)
    usual = None
    if builder.func.shares_layout:  # only the usual algorithm can read the shared weights
        usual = usual_instruction(stage, space, builder.func.exact)
        shared = costs.get(usual.name, 1) if usual else 1
        most = 0 if _few_rows(builder.func, stage, form) > 1 else _WORTH_A_COPY
        costs = {name: c / shared for name, c in costs.items() if c / shared <= most}
    # Winograd and Strassen would store narrow weights as float32, so they are then no default.
    name = choose_algorithm(space, costs, [*algorithms] * has_narrow_weights(form, None))
    if name in algorithms:
        algorithm = algorithms[name].rewrite()
        return schedule_bilinear(builder, producers, algorithm, finish, space.within(name))
    if builder.func.shares_layout and name == DIRECT:
        panel = shared_panel(space, form.column.extent, usual)
        return _blocked(builder, producers, stage, form, usual, space.within(name), panel)
    if group and space.flag("across_groups", True):
        merged = axes.merge(stage, [group, form.column])[0]
        return schedule_stencil(builder, [*producers, merged], space.within("groups"))
    space = space.within(name)
    if across is not None and space.flag("reordered", gains) != gains:
        *producers, stage = stages if gains else _with_left_reordered(stages)
        form, space = _form_of(stage), space.within("in_place" if gains else "reordered")
    return _blocked(builder, producers, stage, form, INSTRUCTIONS.get(name), space)


def _with_left_reordered(stages: Sequence[Stage]) -> list[Stage]:
    """Make a contraction read a copy of its left operand, which lies along the sum."""
    *producers, stage = stages
    form = _form_of(stage)
    across = channels_first.dimension_across(stage, form)
    assert isinstance(form.left, Load) and across is not None
    return [*producers, *reordered(stage, form.left, across, producers)]


def _form_of(stage: Stage) -> Contraction:
    form = contraction(stage)
    assert form is not None
    return form


def _parts(func: PrimFunc) -> tuple[Stage, Contraction, list[Stage]]:
    *producers, stage = (stage for stage in func.stages if isinstance(stage, Stage))
    return stage, _form_of(stage), producers


def is_long_filter(func: PrimFunc) -> bool:
    """Return whether a contraction may take Winograd in phases or in a chain."""
    stage, form, producers = _parts(func)
    return is_real_product(stage, form) and winograd.has_phases_or_chains(stage, form, producers)


def has_costly_image(func: PrimFunc) -> bool:
    """Return whether a contraction stores its input before Winograd reads it."""
    stage, form, producers = _parts(func)
    return is_real_product(stage, form) and winograd.has_costly_image(stage, form, producers)


def is_channels_first(func: PrimFunc) -> bool:
    """Return whether a contraction is flipped, transposes either end, or has a single channel."""
    stage, form, _ = _parts(func)
    tests = stores_across, channels_first.flipped, channels_first.gains_by_reordering, shares_terms
    return any(test(stage, form) for test in tests)


def _is_plain(stage: Stage, form: Contraction) -> bool:
    return not is_float(form.right.dtype) or sum_of_products(stage) is not None


def has_other_terms(func: PrimFunc) -> bool:
    """Return whether a contraction's terms are floats but no products, as in a distance."""
    stage, form, _ = _parts(func)
    return not _is_plain(stage, form)


def is_narrow_or_unbounded(func: PrimFunc) -> bool:
    """Return whether a contraction is in dot products, or packs a deep or free activation."""
    stage, form, _ = _parts(func)
    if not form.has_weights:
        is_deep = math.prod(axis.high + 1 for axis in stage.reduce_axes) >= _DEEP_SUM
        if is_deep or _is_free_activation(form, form.column):
            return True
    offers = (dots.offer(stage, form, lanes) for lanes in _USUAL_LANES)
    return not func.shares_layout and any(map(dots.gains, offers))


def _few_rows(func: PrimFunc, stage: Stage, form: Contraction) -> int:
    """Return the most rows of a band's product by weights if they are few, and else 0."""
    (most,) = max(sampled(ix.product(axis.extent for axis in form.rows)))
    return most if func.is_band and is_constant(form.right) and most <= most_few_rows(stage) else 0


def _is_free_activation(form: Contraction, axis: Axis) -> bool:
    """Return whether a product of two activations has a free size along an axis."""
    return not form.has_weights and not isinstance(axis.extent, int)


def _may_be_deep(stage: Stage, form: Contraction) -> bool:
    """Return whether a sum over a free size, as of a Gram matrix, may outgrow the cache."""
    depth, *inner = stage.reduce_axes
    is_reused = typical_points(form.rows) > _UNBLOCKED_ROWS
    return _is_free_activation(form, depth) and depth.high > _DEEP_SUM and is_reused and not inner


def _narrow_group(stage: Stage, form: Contraction, space: Space) -> Axis | None:
    """Return the axis of a convolution's groups, if they are too narrow to fill a vector."""
    narrow = 2 * typical(form.column.extent) <= space.float_lanes
    group = next((a for a in form.batch if ix.stride(stage.offset, a) == form.column.extent), None)
    return group if narrow and form.has_weights else None


def _blocked(
    builder: ScheduleBuilder,
    producers: list[Stage],
    stage: Stage,
    form: Contraction,
    instruction: Instruction | None,
    space: Space,
    panel: int | None = None,
) -> Schedule:
    size = {axis: max(typical(axis.extent), 1) for axis in (*stage.axes, *stage.reduce_axes)}
    rows, columns = math.prod(size[axis] for axis in form.rows), size[form.column]
    depth = math.prod(size[axis] for axis in stage.reduce_axes)
    window = depth // size[stage.reduce_axes[-1]] if has_window(form.left, stage.reduce_axes) else 1
    budget, kind = space.cache_budget, loop_kind(space, stage)
    if instruction:
        budget = budget * instruction.per_word // plane_counts(form, instruction)[0]

    longest = size[form.rows[-1]] if form.rows else 1
    stage, form, within = _merge_rows(stage, form, bool(producers), builder.func.is_band, space)
    finish: list[Stage] = []
    if stores_across(stage, form) and space.flag("staged", True):
        stage, *finish = staged(stage, form.column)
    tile_rows = form.rows[-1].extent if form.rows else 1
    few = _few_rows(builder.func, stage, form)
    if is_few := few > 1:  # plan for a usual batch, since with fewer rows any tile waits for memory
        most = min(ix.upper(tile_rows), FEW_ROWS)
        tile_rows = ix.minimum(ix.maximum(tile_rows, _UNBLOCKED_ROWS), most)
    dtype = form.right.dtype
    is_plain = _is_plain(stage, form)
    tile = choose_tile(within, dtype, tile_rows, form.column, instruction, panel, is_plain)

    # Small weights stay in the cache while rows stream past. Else a block of rows stays, and
    # panels of weights stream past it.
    resident = budget if rows >= _MANY_ROWS else budget // 2
    streams = depth * columns > resident or rows <= longest <= _UNBLOCKED_ROWS or is_few
    # Coefficients, as of a Fourier transform, are few, and all their rows should share each panel.
    streams |= all(
        isinstance(e.buffer, expr.Table) for e in expr.loads(inlined(form.left, producers))
    )
    # A free operand that is packed in each run may be of any size, and streaming costs little.
    may_be_wide = _is_free_activation(form, form.column) and depth * form.column.high > resident
    streams |= may_be_wide or _may_be_deep(stage, form)
    panels_outside = space.flag("panels_outside", streams)
    is_decoded = keeps_narrow(space, form, instruction, panel)
    blocks: dict[Axis, int] = dict.fromkeys(form.batch, 1)
    depth_parts = 1
    if depth >= _DEEP_SUM and rows > _UNBLOCKED_ROWS:
        # The rows share the cache with the panel in use and the one being fetched.
        kept = min(rows, _MOST_ROWS_CACHED) / window
        footprint = max(kept, (kept + 2 * tile.columns) / _OVERCOMMIT) * depth
        wanted = min(footprint / budget, depth / _USUAL_DEPTH_BLOCK)
        deepest, *inner = stage.reduce_axes
        counts = part_counts(depth // _SMALLEST_DEPTH_BLOCK)
        even = [n for n in counts if not inner or size[deepest] % n == 0]
        depth_parts = space.count("depth_parts", even, 1 if is_few else wanted)
        if depth_parts > 1:
            blocks[deepest] = block(deepest.extent, depth_parts, 1 if inner else LINE)
    elif _may_be_deep(stage, form) and space.flag("depth_blocks", True):
        blocks[stage.reduce_axes[0]] = _USUAL_DEPTH_BLOCK
    if panels_outside:
        wanted = rows * depth / window / depth_parts / budget
    else:
        for_cache = rows * max(depth / window, columns * len(finish)) / budget * _STREAMED_BLOCKS
        # Each block decodes all the weights again.
        tasks = _DECODING_TASKS if is_decoded else _STREAMED_TASKS
        wanted = max(for_cache, tasks * space.threads)
    row_parts = space.count("row_parts", part_counts(max(rows // _SMALLEST_ROW_BLOCK, 1)), wanted)
    blocks |= _row_blocks(form.rows, row_parts, tile.rows)
    if not panels_outside:
        wanted = 1
    elif stage.reduce_axes[0] in blocks:
        width = _SERIAL_COLUMNS if space.threads == 1 else _PARALLEL_COLUMNS
        wanted = max(columns / width, space.threads)
    else:
        wanted = columns
    column_parts = space.count("column_parts", part_counts(-(-columns // LINE)), wanted)
    blocks[form.column] = block(form.column.extent, column_parts, max(panel or 0, tile.columns))

    lead = 0
    if few and panels_outside and not is_packed(form.right):
        # The hardware's own prefetching keeps up with one row, unless the weights need decoding.
        lead = space.choose("lead", LEADS, USUAL_LEAD if is_few or is_decoded else 0)
    product = Product(stage, form, tile, blocks, instruction, panel, lead)
    nest, copies = product.nest(space, builder, producers, panels_outside)
    if not finish and space.flag("warm", rows * columns > budget and depth >= _PREFETCH_DEPTH):
        nest = replace(nest, warm=tuple(streamed(stage)))
    assert isinstance(nest.stage, Stage)
    order = [*form.batch, *form.rows, form.column]
    if row_parts > 1 and column_parts > 1 and space.flag("columns_first", False):
        order = [*form.batch, form.column, *form.rows]
    outer = [Loop(axis, blocks[axis], kind) for axis in order]
    feeding = still_read(producers + copies, nest.stage, *finish)
    before = [map_nest(producer, space.fixed()) for producer in feeding]
    cheap = bool(before) and repetition(nest.stage, outer, feeding) <= _MOST_RECOMPUTED
    cheap |= may_be_wide and not producers and row_parts == 1  # each block has many rows
    per_block = bool(before) and space.flag("copy_per_block", cheap)
    is_cut = stage.reduce_axes[0] in blocks and not (instruction or producers or form.has_weights)
    if per_block and is_cut and space.flag("copy_per_depth", True):
        at = len(form.batch) + 1  # the loops up to that over blocks of the sum
        loops = compute_at(nest.loops[:at], *before) + nest.loops[at:]
        nest, before = replace(nest, loops=loops), []
    *inside, root = nest, *(map_nest(each, space.fixed()) for each in finish)
    if per_block:
        return builder.finish(root.inside(*compute_at(outer, *before, *inside)))
    if lead:  # so few rows are usually converted sooner than another thread can join in
        kind = loop_kind(space.fixed(), *feeding)
    first = (parallelize(each, kind) for each in before)
    return builder.finish(*first, root.inside(*compute_at(outer, *inside)))


def _merge_rows(
    stage: Stage, form: Contraction, has_producers: bool, is_band: bool, space: Space
) -> tuple[Stage, Contraction, Space]:
    """Merge the row axes so that a tile can span image rows. Long image rows stay apart.

    A band's rows may be many items of one token each, whatever its likely sizes are.
    """
    if len(form.rows) < 2:
        return stage, form, space
    dense = not has_producers and all(axes.contiguous(stage, *pair) for pair in pairwise(form.rows))
    is_short = is_band or typical(form.rows[-1].extent) < _SHORT_ROW
    if not dense and not space.flag("merge_rows", is_short):
        return stage, form, space.within("unmerged")
    order, apart = list(form.rows), _images_apart(stage, form)
    if is_band:  # in the left operand's order, so that its rows are evenly spaced in the tile
        offset = ix.total(load.offset for load in expr.loads(form.left))
        order.sort(key=lambda axis: -ix.upper(ix.stride(offset, axis) or 0))
    merged, row = axes.merge(stage, [axis for axis in order if axis not in apart])
    again = contraction(merged)
    if again is None or again.column is not form.column:
        return stage, form, space.within("unmerged")
    return merged, replace(again, rows=(*apart, row)), space


def _images_apart(stage: Stage, form: Contraction) -> tuple[Axis, ...]:
    """Return the outer rows of a channels-first result. Merging them prevents its transpose."""
    if not stores_across(stage, form) or form.rows[-1] is not innermost(stage):
        return ()
    *outer, pixels = form.rows
    size = pixels.extent
    while outer and ix.stride(stage.offset, outer[-1]) == size:
        size *= outer.pop().extent
    return tuple(outer) if typical(size) >= _SHORT_ROW else ()


def _row_blocks(rows: Sequence[Axis], parts: int, tile_rows: int) -> dict[Axis, int]:
    """Return the block size of each row axis that gives about so many parts, outer axes first."""
    blocks = {}
    for axis in rows:
        extent = max(typical(axis.extent), 1)
        blocks[axis] = block(axis.extent, min(parts, extent), tile_rows if axis is rows[-1] else 1)
        parts = ix.upper(ix.ceil_div(parts, extent))
    return blocks
