"""A pointwise launch runs a map or a stencil with one thread for each element or vector.

Neighbouring threads store neighbouring elements, so their accesses coalesce.
"""

import math
from dataclasses import dataclass

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Reduce
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.loops import Body, For, Kind, Let, Scope, Store
from tilewright.ir.prim import Stage, reads
from tilewright.ir.sizes import typical
from tilewright.schedule.builder import ScheduleBuilder
from tilewright.schedule.cpu.simple import innermost, merge_contiguous
from tilewright.schedule.cpu.stencil import pack_weights
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.plan import VECTOR, WARP
from tilewright.schedule.knobs import Space
from tilewright.schedule.lowering.storage import Storage
from tilewright.schedule.lowering.summation import PLAIN_CHUNK, initial_value, summed_in_chunks

_MOST_UNROLLED = 32  # a reduction of more steps keeps its outer loops, which bounds the code's size
_FILLS_GPU = 1 << 17  # so many elements fill a large GPU, even at four to a thread


@dataclass(frozen=True)
class Pointwise:
    stage: Stage
    threads: int
    lanes: int

    @property
    def reads(self) -> list[Buffer]:
        return reads(self.stage)

    @property
    def writes(self) -> list[Buffer]:
        return [self.stage.buffer]

    @property
    def shape(self) -> object:
        return self.threads, self.lanes

    def lower(self, storage: Storage) -> For:
        stage, last = self.stage, innermost(self.stage)
        axes = sorted(stage.axes, key=lambda axis: axis is last)
        extents = [axis.extent // (self.lanes if axis is last else 1) for axis in axes]
        point, lane = Axis("point", ix.product(extents)), Axis("lane", self.lanes)
        at: dict[Symbol, Dim] = dict(zip(axes, ix.unflatten(point, extents), strict=True))
        if last is not None:
            at[last] = at[last] * self.lanes + lane
        body = _element(plan.reindexed(stage, (point, lane), at, stage.value), lane, storage)
        block = Axis("block", ix.ceil_div(point.extent, self.threads))
        thread = Axis("thread", self.threads)
        number = block * self.threads + thread
        guarded = plan.when(expr.guard(point.extent - 1 - number), Let(point, number, body))
        return plan.grid(block, thread, guarded)


def _element(stage: Stage, lane: Axis, storage: Storage) -> Body:
    value = storage.lower(stage.value, {})
    reduction = next((e for e in expr.nodes(value) if isinstance(e, Reduce)), None)
    if reduction is None:
        return (plan.vectorized(lane, *plan.stored(stage, value, storage, {})),)
    acc = Buffer("acc", (lane.extent,), reduction.dtype)
    feed = plan.vectorized(lane, Store(acc[lane], reduction.body, reduction.combine))
    for n, axis in reversed(list(enumerate(reduction.axes))):
        inner = reduction.axes[n:]
        fixed = all(isinstance(each.extent, int) for each in inner)
        whole = fixed and math.prod(each.high + 1 for each in inner) <= _MOST_UNROLLED
        feed = For(axis, axis.extent, (feed,), Kind.UNROLLED if whole else Kind.SERIAL)
    clear = plan.vectorized(lane, Store(acc[lane], initial_value(reduction.combine, acc.dtype)))
    finish = plan.stored(stage, plan.epilogue(value, acc[lane]), storage, {})
    summed = summed_in_chunks((feed,), acc, 1, PLAIN_CHUNK)
    return plan.allocated([acc], Scope.REGISTER, (clear, *summed, plan.vectorized(lane, *finish)))


def pointwise(stage: Stage, space: Space, builder: ScheduleBuilder) -> Pointwise:
    if stage.reduction is None:
        stage = merge_contiguous(stage)
    elif channel := innermost(stage):
        stage = pack_weights(stage, channel, WARP * VECTOR, builder)
    last, size, lanes = innermost(stage), typical(ix.product(a.extent for a in stage.axes)), 1
    if last is not None and last.extent % VECTOR == 0:
        lanes = space.choose("lanes", (1, VECTOR), VECTOR if size >= _FILLS_GPU else 1)
    counts = [n for n in (32, 64, 128, 256, 512) if n == WARP or n <= size]
    threads = space.count("threads", counts, 256 if size >= _FILLS_GPU else 128)
    return Pointwise(stage, threads, lanes)
