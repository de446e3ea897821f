"""This rule schedules kernels that sample a tensor at places from data, as resizing and warping do.

Places and weights are computed once for all the channels that share them. Either a vector holds
channels, and each tap is a plain load, or it holds pixels, and a tile of channels gathers by it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from tilewright.ir import axes
from tilewright.ir import index as ix
from tilewright.ir.index import Axis
from tilewright.ir.lookups import Lookup, lookup, stored_axes, with_source_transposed
from tilewright.ir.prim import Stage, reads
from tilewright.ir.sizes import typical
from tilewright.schedule.builder import ScheduleBuilder, define, epilogue
from tilewright.schedule.cpu.simple import loop_kind, map_nest, merge_contiguous, parallelize
from tilewright.schedule.knobs import Space, typical_points
from tilewright.schedule.layout import Layout
from tilewright.schedule.plan import Loop, Nest, Schedule, compute_at

# These bounds on the defaults were found by measurement.
_MOST_TAPS_UNROLLED = 16  # more taps keep their outer loops, which bounds the code's size
_MOST_CHANNELS = 256  # in a block that is transposed, so that it stays in the cache
_LARGEST_PLANE = 1 << 24  # each thread reserves a plane, at the most that free sizes allow
_TILES = 1, 2, 4, 8


def schedule_sampling(builder: ScheduleBuilder, stages: Sequence[Stage], space: Space) -> Schedule:
    *producers, stage = stages
    found = lookup(stage)
    assert found is not None
    if (channel := _channel_axis(found, space)) is None:
        inner, outer = _plane_by_plane(producers, found, space)
        producers = [producer for producer in producers if producer not in inner]
        nest = _nest(stage if inner else merge_contiguous(stage), space)
        if inner:
            nests = (_nest(each, space.within(f"pass{n}")) for n, each in enumerate(inner))
            nest = nest.inside(*compute_at(outer, *nests))
        else:
            nest = parallelize(nest, loop_kind(space, stage))
    else:
        if not found.runs_along(channel):
            copy, stage = with_source_transposed(stage, found.loads[0], channel)
            producers.append(copy)
        nest = _transposing_nest(builder, stage, channel, space.within("channels"))
    fixed = space.fixed()
    before = (
        parallelize(_nest(merge_contiguous(s), fixed), loop_kind(fixed, s)) for s in producers
    )
    return builder.finish(*before, nest)


def _nest(stage: Stage, space: Space) -> Nest:
    """Return a nest with vectors along the stores, and a tile whose points share their places."""
    found, order = lookup(stage), stored_axes(stage)
    if found is None or not order:
        nest = map_nest(stage, space)
        return replace(nest, loops=(*nest.loops, *map(Loop, stage.reduce_axes)))
    vector, shared = order[-1], found.shared
    if stage.reduction is None and (vector in shared or not shared):
        return map_nest(stage, space, space.choose("vectors", (1, 2, 4), 4 if shared else 1))
    steps = {vector: (lanes := space.lanes(stage.value.dtype, vector.extent))}
    if vector in shared:
        steps[vector] *= space.choose("vectors", (1, 2, 4, 8), 4)
    elif shared:
        # A map that shrinks its source waits for memory, which is fastest in few streams.
        shrinks = stage.reduction is None and 2 * found.points < found.source_size
        steps[shared[-1]] = space.choose("tile", _TILES, 1 if shrinks else 4)
    taps, unrolled = list[Loop](), 1
    for axis in reversed(stage.reduce_axes):
        unrolled *= axis.high + 1
        whole = isinstance(axis.extent, int) and unrolled <= _MOST_TAPS_UNROLLED
        taps.insert(0, Loop(axis, max(axis.high + 1, 1) if whole else 1))
    return Nest(stage, (*(Loop(a, steps.get(a, 1)) for a in order), *taps), vector, lanes)


def _plane_by_plane(
    producers: Sequence[Stage], found: Lookup, space: Space
) -> tuple[list[Stage], list[Loop]]:
    """Return the earlier passes that run for one plane at a time, and the loops over the planes."""
    planes = list(takewhile(found.shared.__contains__, stored_axes(found.stage)[:-1]))
    passes, source = list[Stage](), found.source
    for producer in reversed(producers):
        readers = sum(producer.buffer in reads(stage) for stage in (*producers, found.stage))
        if producer.buffer is source and readers == 1 and (earlier := lookup(producer)):
            passes.insert(0, producer)
            source = earlier.source
    if not (planes and passes):
        return [], []
    kind = loop_kind(space, found.stage)
    loops = [Loop(axis, 1, kind) for axis in planes]
    if planes[-1] is found.shared[-1]:  # a tile's rows are then made just before they are read
        loops[-1] = Loop(planes[-1], space.choose("tile", _TILES, 1), kind)
    count = ix.upper(ix.product(axis.extent for axis in planes))
    fits = all(ix.upper(ix.product(s.buffer.shape)) <= count * _LARGEST_PLANE for s in passes)
    by_plane = fits and space.flag("by_plane", typical_points(planes) >= space.threads)
    return (passes, loops) if by_plane else ([], [])


def _channel_axis(found: Lookup, space: Space) -> Axis | None:
    """Return the shared axis to compute along, if the results are better transposed afterwards."""
    if not found.wide or found.shares_innermost:
        return None
    channel = max(reversed(found.wide), key=found.runs_along)
    pays = found.runs_along(channel) or typical(found.gain_by_transposing) >= 0
    return channel if space.flag("along_channels", pays) else None


def _transposing_nest(builder: ScheduleBuilder, stage: Stage, channel: Axis, space: Space) -> Nest:
    """Return a nest that samples a block of pixels channels-last, and stores it transposed."""
    order = stored_axes(stage)
    outer = order[: order.index(channel)]
    stage, pixel = axes.merge(stage, order[len(outer) + 1 :])
    value = stage.value if stage.reduction is None else stage.reduction
    sampled = define("sampled", [*outer, pixel, channel], value, at_run_time=True)
    builder.layouts[sampled.buffer] = Layout.dense(len(sampled.axes))
    rest = sampled.read if stage.reduction is None else epilogue(stage.value, sampled.read)
    kind, pixels = loop_kind(space, stage), space.choose("pixels", (16, 32, 64, 128, 256), 64)
    blocks = *(Loop(axis, 1, kind) for axis in outer), Loop(channel, _MOST_CHANNELS, kind)
    loops = compute_at([*blocks, Loop(pixel, pixels, kind)], _nest(sampled, space))
    return map_nest(replace(stage, value=rest), space.fixed()).inside(*loops)
