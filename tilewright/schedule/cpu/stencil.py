"""This rule schedules stencils, which keep channels apart as depthwise and pooling layers do."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.base.dtypes import BYTES
from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.index import Axis
from tilewright.ir.loops import Kind
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.sizes import typical
from tilewright.ir.structure import is_constant
from tilewright.ir.types import itemsize
from tilewright.schedule.builder import (
    ScheduleBuilder,
    define,
    inlined,
    innermost,
    still_read,
    swapped,
)
from tilewright.schedule.cpu import windows
from tilewright.schedule.cpu.product import block
from tilewright.schedule.cpu.simple import loop_kind, map_nest, parallelize, row_nest
from tilewright.schedule.cpu.transposes import staged
from tilewright.schedule.knobs import Space, part_counts, typical_points
from tilewright.schedule.layout import Layout
from tilewright.schedule.lowering.region import fit_inside
from tilewright.schedule.plan import Loop, Nest, Schedule, compute_at

# These bounds on the defaults were found by measurement.
_MOST_TAPS_UNROLLED = 16  # a larger window keeps its outer loops, which bounds the code's size
_MOST_TAPS_TESTED = 49  # a larger window reads a padded copy, and so tests no tap
# So many independent sums hide the latency of a multiply-add, if neighbouring tiles overlap. Those
# of a large window do not, and need twice as many.
_ACCUMULATORS, _SMALL_WINDOW, _FEW_TAPS = 4, 25, 9
_STRIPS_IN_CACHE, _STRIPS_PER_THREAD = 4, 2  # a strip of input fills about a quarter of L2 at most
_SMALLEST_STRIP = 256  # results; no smaller strip is offered
_MOST_RECOMPUTED = 3  # producers run inside each strip if that at most triples their work
_FEWEST_CHANNELS = 8  # so many fill enough of a vector to pay for the sum across its lanes
_SLOWEST_AXIS = 2  # the search gets the axes that are within this ratio of the best for vectors
_SHORTEST_RUN = 4  # a strip keeps so many vectors of the axis that memory runs along
_LONG_COLUMN = 64  # a sum of so many rows reads whole rows, which the hardware prefetches
_SHARED_HALO = 6  # a window that spans so many more rows is worth a tile down the rows
_WIDEST_LANES = 16


def schedule_stencil(builder: ScheduleBuilder, stages: Sequence[Stage], space: Space) -> Schedule:
    *producers, stage = stages
    kind, order = loop_kind(space, stage), windows.source_order(stage)
    if _is_single_filter(stage) and space.flag("along_depth", True):
        stage = _with_inlined(stage, producers, space, True)
        nests = [_depth_nest(stage, space.within("depth"), builder)]
    elif (vector := _choose_vector(stage, space)) is None:
        nests = [stencil_nest(_with_inlined(stage, producers, space, True), space, builder)]
    else:
        nests = _nests_along(vector, stage, producers, space, builder)
    *earlier, root = nests
    own = [nest.stage for nest in nests if isinstance(nest.stage, Stage)]
    maps = still_read(producers, *own)
    before, feeding = [*(map_nest(s, space.fixed()) for s in maps), *earlier], maps + own[:-1]
    if before and order:
        outer = _strips(stage, order, feeding, nests, space, kind)
        if outer and fit_inside(own[-1], outer, feeding, _MOST_RECOMPUTED):
            return builder.finish(root.inside(*compute_at(outer, *before)))
    return builder.finish(*(parallelize(each, kind) for each in (*before, root)))


def _choose_vector(stage: Stage, space: Space) -> Axis | None:
    costs = windows.vector_costs(stage, space.float_lanes)
    ranked = sorted(costs, key=costs.__getitem__)
    good = [axis for axis in ranked if costs[axis] <= _SLOWEST_AXIS * costs[ranked[0]]]
    if len(good) > 1:
        return space.pick("vector", {f"axis{stage.axes.index(a)}": a for a in good})
    return next(iter(good), None)


def _nests_along(
    vector: Axis, stage: Stage, producers: Sequence[Stage], space: Space, builder: ScheduleBuilder
) -> list[Nest]:
    """Return the nests that reorder the inputs, take the window, and put the results in order."""
    is_staged = vector is not innermost(stage)
    space = space.within(f"axis{stage.axes.index(vector)}") if is_staged else space
    *copies, stage = windows.with_reordered_inputs(stage, producers, vector, space.float_lanes)
    gains = windows.is_separable(stage) and windows.gains_by_separation(stage, vector)
    separates = windows.is_separable(stage) and space.flag("separate", gains)
    stage, *finish = staged(stage, vector) if is_staged else [stage]
    passes = windows.separated(stage) if separates else [stage]
    steps = [step for each in passes for step in windows.in_two_steps(each)]
    first, *later = steps if len(steps) > len(passes) and space.flag("runs", True) else passes
    is_small = typical_points(first.reduce_axes) <= _MOST_TAPS_TESTED
    is_cheap = is_small and not windows.taps_along(first, innermost(first) or vector)
    *passes, stage = _with_inlined(first, still_read(producers, first), space, is_cheap), *later
    return [
        *(map_nest(copy, space.fixed()) for copy in copies),
        *(stencil_nest(each, space.fixed(), builder) for each in passes),
        stencil_nest(stage, space, builder, is_cached=bool(copies)),
        *(map_nest(copy, space.fixed()) for copy in finish),
    ]


def _with_inlined(stage: Stage, producers: Sequence[Stage], space: Space, usually: bool) -> Stage:
    """Choose whether each tap computes its own input. By default, only plain padding is inlined."""
    cheap = all(expr.is_movement(s.value) and len(s.loads) <= 1 for s in producers)
    if producers and space.flag("inline", cheap and usually):
        return replace(stage, value=inlined(stage.value, producers))
    return stage


def _strips(
    stage: Stage,
    order: Sequence[Axis],
    producers: Sequence[Stage],
    nests: Sequence[Nest],
    space: Space,
    kind: Kind,
) -> list[Loop]:
    """Return loops over pieces of a stencil whose producers stay in the cache.

    Axes are cut in the input's order. Those before the window's, as a batch is, are cut finely.
    """
    vectors = {axis for nest in nests for axis in (nest.vector, nest.transposed)}
    windowed = [bool(windows.taps_along(stage, axis)) for axis in order]
    has_large_halo = len(nests) > 1 or typical_points(stage.reduce_axes) > _SMALL_WINDOW
    whole = windowed.index(True) if any(windowed) else 0

    def unit(axis: Axis) -> int:
        return space.float_lanes if axis in vectors else 1

    def least(axis: Axis) -> int:
        is_fastest = axis in (order[-1], innermost(stage))
        halos = 2 * windows.halo(stage, axis) * has_large_halo
        return max(unit(axis) * _SHORTEST_RUN**is_fastest, halos + -halos % unit(axis))

    def most_parts(axis: Axis) -> int:
        return max(typical(axis.extent) // least(axis), 1)

    loops = [Loop(axis, least(axis), kind) for axis in order[:whole]]
    size = sum(typical_points(s.axes) * itemsize(s.buffer.dtype) for s in producers)
    wanted = max(
        size / space.target.l2_bytes * _STRIPS_IN_CACHE, _STRIPS_PER_THREAD * space.threads
    )
    wanted /= math.prod(map(most_parts, order[:whole]))
    # The knob counts strips. Databases hold it by this name.
    left = space.count("bands", part_counts(typical_points(order) // _SMALLEST_STRIP), wanted)
    for axis in order[whole:]:
        parts = min(left, most_parts(axis))
        left = round(left / parts)
        if parts > 1 or not isinstance(axis.extent, int) or not loops:
            loops.append(Loop(axis, block(axis.extent, parts, unit(axis)), kind))
    return loops


def is_unusual(func: PrimFunc) -> bool:
    """Return whether a stencil is other than a small window or a short sum, channels-last."""
    stage = func.stages[-1]
    assert isinstance(stage, Stage)
    costs, vector = windows.vector_costs(stage, _WIDEST_LANES), innermost(stage)
    if vector is None or _is_single_filter(stage):
        return False
    is_windowed = any(windows.taps_along(stage, axis) for axis in stage.axes)
    most = _SMALL_WINDOW if is_windowed else _LONG_COLUMN - 1
    return (
        min(costs, key=costs.__getitem__) is not vector
        or len(windows.with_reordered_inputs(stage, [], vector, _WIDEST_LANES)) > 1
        or bool(windows.taps_along(stage, vector))
        or (windows.is_separable(stage) and windows.gains_by_separation(stage, vector))
        or len(windows.in_two_steps(stage)) > 1
        or _column_axis(stage, vector) is not None
        or typical_points(stage.reduce_axes) > most
    )


def has_single_filter(func: PrimFunc) -> bool:
    """Return whether a kernel ends with a convolution of many channels into one."""
    return isinstance(last := func.stages[-1], Stage) and _is_single_filter(last)


def _is_single_filter(stage: Stage) -> bool:
    """Return whether all pixels share one filter, which is summed along their stored channels."""
    pixel, depth = innermost(stage), stage.reduce_axes[-1]
    assert stage.reduction is not None
    loads = expr.loads(stage.reduction.body)
    weights, images = ([e for e in loads if is_constant(e) == kind] for kind in (True, False))
    if not (pixel and weights and images) or set(stage.axes) & set(expr.symbols(*weights)):
        return False
    strides = [(ix.stride(e.offset, depth), ix.stride(e.offset, pixel) or 0) for e in images]
    is_deep = ix.lower(depth.extent) >= _FEWEST_CHANNELS
    return is_deep and all(inner == 1 and ix.lower(outer) > depth.high for inner, outer in strides)


def _depth_nest(stage: Stage, space: Space, builder: ScheduleBuilder) -> Nest:
    """Return a nest with vectors along the summed channels, where pixels would need gathers."""
    nest = row_nest(stage, space, space.choose("accumulators", (1, 2, 4), 2))
    return replace(nest, stage=pack_weights(stage, stage.reduce_axes[-1], nest.lanes, builder))


def _column_axis(stage: Stage, vector: Axis) -> Axis | None:
    """Return an outer axis with a long window, if the two inner axes have no loads to share."""
    rows = [axis for axis in stage.axes if axis is not vector]
    if any(windows.taps_along(stage, axis) for axis in (*rows[-1:], vector)):
        return None
    return next((a for a in reversed(rows) if windows.halo(stage, a) >= _SHARED_HALO), None)


def stencil_nest(
    stage: Stage, space: Space, builder: ScheduleBuilder, is_cached: bool = False
) -> Nest:
    """Return a nest with vectors along the channels, and a tile of pixels that share loads.

    `is_cached` says that the input is a copy of a few channels, which was made just before.
    """
    assert stage.reduction is not None
    vector = innermost(stage)
    if vector is None:
        return Nest(stage, tuple(map(Loop, stage.reduce_axes)))
    lanes = space.lanes(stage.reduction.dtype, vector.extent)
    stage = pack_weights(stage, vector, lanes, builder)
    rows = [axis for axis in stage.axes if axis is not vector]
    pixel = _column_axis(stage, vector) or next(reversed(rows), None)
    later = rows[rows.index(pixel) + 1 :] if pixel else []
    rows = rows[: -len(later) - 1]

    sliding = windows.taps_along(stage, pixel) if pixel else []
    is_shifted = bool(windows.taps_along(stage, vector))
    terms = typical_points(stage.reduce_axes)
    is_long = terms >= _LONG_COLUMN and not (sliding or is_shifted)
    is_large = terms > _SMALL_WINDOW if sliding else is_long or is_shifted
    enough = _ACCUMULATORS * (1 + is_large)

    width = 1
    if pixel is not None:
        extent, most = typical(pixel.extent), space.target.registers // 2
        widths = range(1, max(min(extent, most), 1) + 1)
        even = max(widths, key=lambda n: (extent % n == 0 and n >= enough, n == enough, n))
        # With a stride, neighbours share few loads, and whole cache lines matter more.
        strides = (ix.linear(i)[0].get(pixel, 1) for load in stage.loads for i in load.indices)
        shares = max(strides, default=1) == 1 and (sliding or not (is_shifted or is_long))
        width = space.choose("width", widths, even if shares or is_cached else 1)
    # Two vectors are narrowed to bytes in as few instructions as one.
    fewest = 2 if stage.buffer.dtype in BYTES else 1
    # What a free row leaves over goes in masked vectors, and a few taps have no latency to hide.
    if is_shifted and terms <= _FEW_TAPS and not isinstance(vector.extent, int):
        enough = 1
    vectors = space.count("vectors", (1, 2, 4, 8), max(enough // width, fewest))

    # The taps along the tile's pixels are unrolled first, since those share their loads.
    taps, unrolled = list[Loop](), 1
    order = sorted(stage.reduce_axes, key=lambda axis: is_shifted and axis in sliding)
    for axis in reversed(order):
        unrolled *= axis.high + 1
        step = 1
        if isinstance(axis.extent, int) and unrolled <= _MOST_TAPS_UNROLLED:
            step = max(axis.extent, 1)
        elif isinstance(axis.extent, int) and axis in sliding and not taps:
            step = block(axis.extent, -(-axis.extent // _MOST_TAPS_UNROLLED), 1)
        taps.insert(0, Loop(axis, step))
    guards = (e.index for e in expr.nodes(stage.value) if isinstance(e, expr.Guard))
    inner = [Loop(vector, lanes * vectors, partition=vector in ix.leaves(*guards))]
    if pixel is not None:
        place = int(space.flag("channels_outside", False))
        inner[place:place] = Loop(pixel, width), *map(Loop, later)
    outer = [Loop(axis, partition=axis is rows[-1]) for axis in rows]
    return Nest(stage, (*outer, *inner, *taps), vector, lanes)


def pack_weights(stage: Stage, vector: Axis, lanes: int, builder: ScheduleBuilder) -> Stage:
    """Lay each weight out so that the taps of one vector of channels are neighbours."""
    assert stage.reduction is not None
    for load in expr.loads(stage.reduction.body):
        used = expr.symbols(load)
        others = [a for a in (*stage.axes, *stage.reduce_axes) if a in used and a is not vector]
        size = math.prod(axis.high + 1 for axis in (*others, vector))
        exact = size <= ix.upper(ix.product(load.buffer.shape))
        unguarded = expr.inside(load.indices, load.buffer.shape) is expr.TRUE
        if is_constant(load) and vector in used and exact and unguarded:
            copy, last = define("packed", [*others, vector], load), len(others)
            builder.pack(copy, Layout(((last, lanes), *((d, 1) for d in range(last)), (last, 1))))
            stage = swapped(stage, load, copy.read)
    return stage
