"""A pointwise launch runs a map or a stencil with one thread for each element or vector.

Neighbouring threads store neighbouring elements, so their accesses coalesce.
"""

import math
from functools import partial

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Reduce
from tilewright.ir.index import Axis
from tilewright.ir.loops import Body, For, Kind, Scope, Store
from tilewright.ir.prim import Stage, reads
from tilewright.schedule.builder import (
    ScheduleBuilder,
    epilogue,
    innermost,
    reindexed,
)
from tilewright.schedule.cpu.simple import merge_contiguous
from tilewright.schedule.cpu.stencil import pack_weights
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.plan import VECTOR, WARP, Launch
from tilewright.schedule.knobs import Space, typical_points
from tilewright.schedule.lowering.storage import Storage, allocated
from tilewright.schedule.lowering.summation import PLAIN_CHUNK, initial_value, summed_in_chunks

_MOST_UNROLLED = 32  # a reduction of more terms keeps its outer loops, which bounds the code's size
_FILLS_GPU = 1 << 17  # so many elements fill a large GPU, even at four to a thread


def _loops(stage: Stage, threads: int, lanes: int, storage: Storage) -> For:
    last = innermost(stage)
    axes = sorted(stage.axes, key=lambda axis: axis is last)
    extents = [axis.extent // (lanes if axis is last else 1) for axis in axes]
    point, lane = Axis("point", ix.product(extents)), Axis("lane", lanes)
    at = dict(zip(axes, ix.unflatten(point, extents), strict=True))
    if last is not None:
        at[last] = at[last] * lanes + lane
    body = _element(reindexed(stage, (point, lane), at), lane, storage)
    block, thread = Axis("block", ix.ceil_div(point.extent, threads)), Axis("thread", threads)
    return plan.grid([block], thread, plan.at(point, block * threads + thread, body))


def _element(stage: Stage, lane: Axis, storage: Storage) -> Body:
    value = storage.lower(stage.value, {})
    reduction = next((e for e in expr.nodes(value) if isinstance(e, Reduce)), None)
    if reduction is None:
        return (plan.vectorized(lane, *storage.store(stage, value, {})),)
    acc = Buffer("acc", (lane.extent,), reduction.dtype)
    feed = plan.vectorized(lane, Store(acc[lane], reduction.body, reduction.combine))
    for n, axis in reversed(list(enumerate(reduction.axes))):
        inner = reduction.axes[n:]
        fixed = all(isinstance(each.extent, int) for each in inner)
        whole = fixed and math.prod(each.high + 1 for each in inner) <= _MOST_UNROLLED
        feed = For(axis, axis.extent, (feed,), Kind.UNROLLED if whole else Kind.SERIAL)
    clear = plan.vectorized(lane, Store(acc[lane], initial_value(reduction.combine, acc.dtype)))
    finish = storage.store(stage, epilogue(value, acc[lane]), {})
    summed = summed_in_chunks((feed,), acc, 1, PLAIN_CHUNK)
    return allocated([acc], Scope.REGISTER, (clear, *summed, plan.vectorized(lane, *finish)))


def pointwise(stage: Stage, space: Space, builder: ScheduleBuilder) -> Launch:
    if stage.reduction is None:
        stage = merge_contiguous(stage)
    elif channel := innermost(stage):
        stage = pack_weights(stage, channel, WARP * VECTOR, builder)
    last, size, lanes = innermost(stage), typical_points(stage.axes), 1
    if last is not None and last.extent % VECTOR == 0:
        lanes = space.choose("lanes", (1, VECTOR), VECTOR if size >= _FILLS_GPU else 1)
    counts = [n for n in (32, 64, 128, 256, 512) if n == WARP or n <= size]
    threads = space.count("threads", counts, 256 if size >= _FILLS_GPU else 128)
    loops = partial(_loops, stage, threads, lanes)
    return Launch("Pointwise", (threads, lanes), reads(stage), stage.writes, loops)
