"""This rule schedules stencils, which keep channels apart as depthwise and pooling layers do."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.base.dtypes import BYTES
from tilewright.ir import expr
from tilewright.ir import index as ix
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
from tilewright.schedule.cpu.product import block
from tilewright.schedule.cpu.simple import loop_kind, map_nest, parallelize, row_nest
from tilewright.schedule.knobs import Space, part_counts
from tilewright.schedule.layout import Layout
from tilewright.schedule.lowering.region import repetition
from tilewright.schedule.plan import Loop, Nest, Schedule, compute_at

# These bounds on the defaults were found by measurement.
_MOST_TAPS_UNROLLED = 16  # a larger window keeps its outer loops, which bounds the code's size
_ACCUMULATORS = 4  # so many independent sums hide the latency of a multiply-add
_STRIPS_IN_CACHE, _STRIPS_PER_THREAD = 4, 2  # a strip of input fills about a quarter of L2 at most
_MOST_RECOMPUTED = 3  # producers run inside each strip if that at most triples their work
_FEWEST_CHANNELS = 8  # so many fill enough of a vector to pay for the sum across its lanes


def schedule_stencil(builder: ScheduleBuilder, stages: Sequence[Stage], space: Space) -> Schedule:
    *producers, stage = stages
    kind = loop_kind(space, stage)
    along_depth = _is_single_filter(stage) and space.flag("along_depth", True)
    cheap = all(expr.is_movement(producer.value) for producer in producers)
    if producers and space.flag("inline", cheap):
        stage = replace(stage, value=inlined(stage.value, producers))
    if along_depth:
        nest = _depth_nest(stage, space.within("depth"), builder)
    else:
        nest = stencil_nest(stage, space, builder)
    before = [map_nest(s, space.fixed()) for s in still_read(producers, stage)]
    rows = [axis for axis in stage.axes if axis is not innermost(stage)][:-1]
    if before and rows:
        *images, row = rows
        size = typical(ix.product(before[-1].stage.writes[0].shape[1:])) * itemsize("float32")
        for_cache = size / space.target.l2_bytes * _STRIPS_IN_CACHE
        wanted = max(for_cache, _STRIPS_PER_THREAD * space.threads)
        # The knob counts strips of rows. Databases hold it by this name.
        parts = space.count("bands", part_counts(typical(row.extent)), wanted)
        outer = [*(Loop(a, 1, kind) for a in images), Loop(row, block(row.extent, parts, 1), kind)]
        if repetition(stage, outer, still_read(producers, stage)) <= _MOST_RECOMPUTED:
            return builder.finish(nest.inside(*compute_at(outer, *before)))
    return builder.finish(*(parallelize(each, kind) for each in (*before, nest)))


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


def stencil_nest(stage: Stage, space: Space, builder: ScheduleBuilder) -> Nest:
    """Return a nest with vectors along the channels, and a tile of pixels that share loads."""
    assert stage.reduction is not None
    vector = innermost(stage)
    if vector is None:
        return Nest(stage, tuple(map(Loop, stage.reduce_axes)))
    lanes = space.lanes(stage.reduction.dtype, vector.extent)
    stage = pack_weights(stage, vector, lanes, builder)
    rows = [axis for axis in stage.axes if axis is not vector]
    pixel = rows.pop() if rows else None

    width = 1
    if pixel is not None:
        extent, most = typical(pixel.extent), space.target.registers // 2
        widths = range(1, max(min(extent, most), 1) + 1)
        enough = _ACCUMULATORS
        even = max(widths, key=lambda n: (extent % n == 0 and n >= enough, n == enough, n))
        # With a stride, neighbours share few loads, and whole cache lines matter more.
        strides = (ix.linear(i)[0].get(pixel, 1) for load in stage.loads for i in load.indices)
        width = space.choose("width", widths, even if max(strides, default=1) == 1 else 1)
    # Two vectors are narrowed to bytes in as few instructions as one.
    fewest = 2 if stage.buffer.dtype in BYTES else 1
    vectors = space.choose("vectors", (1, 2, 4), max(_ACCUMULATORS // width, fewest))

    taps, unrolled = list[Loop](), 1
    for axis in reversed(stage.reduce_axes):
        unrolled *= axis.high + 1
        whole = isinstance(axis.extent, int) and unrolled <= _MOST_TAPS_UNROLLED
        taps.insert(0, Loop(axis, max(axis.high + 1, 1) if whole else 1))
    inner = [Loop(vector, lanes * vectors)]
    if pixel is not None:
        inner.insert(int(space.flag("channels_outside", False)), Loop(pixel, width))
    outer = [Loop(axis, partition=axis is rows[-1]) for axis in rows]
    return Nest(stage, (*outer, *inner, *taps), vector, lanes)


def pack_weights(stage: Stage, vector: ix.Axis, lanes: int, builder: ScheduleBuilder) -> Stage:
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
