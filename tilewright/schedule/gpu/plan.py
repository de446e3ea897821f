"""This module defines a GPU schedule, and the loop builders that all kinds of launch share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.base.target import Gpu
from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Load, Op
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Body, For, If, Kind, Let, LoopFunc, Scope, Store
from tilewright.ir.types import itemsize
from tilewright.schedule.knobs import Space
from tilewright.schedule.lowering.storage import Storage, allocated, when
from tilewright.schedule.plan import AnySchedule

WARP = 32
VECTOR = 4  # elements in the widest load


@dataclass(frozen=True)
class Launch:
    """A launch is one grid of thread blocks. `lower` returns its loops, which `grid` builds."""

    kind: str  # the kind and the shape enter the fingerprint, so their text must not change
    shape: object  # what the launch's knobs decided
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]  # in global memory
    lower: Callable[[Storage], For]


@dataclass(frozen=True)
class GpuSchedule(AnySchedule):
    """A GPU schedule runs `launches` in turn on one stream."""

    launches: tuple[Launch, ...]

    @property
    def reads(self) -> set[Buffer]:
        return {buffer for launch in self.launches for buffer in launch.reads}

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.writes]

    def summary(self) -> list[object]:
        return [(launch.kind, launch.shape) for launch in self.launches]


def lower(schedule: GpuSchedule) -> LoopFunc:
    func, storage = schedule.func, Storage(schedule)
    shared = [storage.flat(buffer) for buffer in schedule.writes if buffer not in func.outputs]
    launches = tuple(each.lower(storage) for each in schedule.launches)
    body = allocated(shared[::-1], Scope.SHARED, launches)
    return LoopFunc(storage.parameters, func.symbols, body)


def gpu_of(space: Space) -> Gpu:
    assert isinstance(space.target, Gpu)
    return space.target


def grid(blocks: Sequence[Axis], thread: Axis, body: Body) -> For:
    """Return the loops of a launch that has one thread block for each point of `blocks`."""
    block, places = merged("block", blocks) if len(blocks) > 1 else (blocks[0], {})
    for axis, value in places.items():
        body = (Let(axis, value, body),)
    return For(block, block.extent, (For(thread, thread.extent, body, Kind.THREAD),), Kind.BLOCK)


def at(axis: Axis, value: Dim, body: Body) -> Body:
    """Return statements that run a body with `axis` set to a value, unless it is past the end."""
    inside = expr.guard(axis.extent - 1 - value)
    return () if inside is expr.FALSE else when(inside, Let(axis, value, body))


def unrolled(axis: Axis, *body: loops.Statement) -> For:
    return For(axis, axis.extent, body, Kind.UNROLLED)


def vectorized(lane: Axis, *body: loops.Statement) -> For:
    """Return a vector loop over a few neighbours, or an unrolled loop if lanes may diverge."""
    nodes = expr.nodes(*loops.expressions(body))
    tests = [s.condition for s in loops.statements(body) if isinstance(s, If)]
    selects = (e.args for e in nodes if isinstance(e, Op) and e.name == "select")
    tests += [test for test, *sides in selects if expr.loads(*sides)]
    checked = any(isinstance(symbol, Checked) for symbol in expr.symbols(*nodes))
    words = all(itemsize(e.dtype) == 4 for e in nodes if isinstance(e, Load))
    if lane.high == 0 or checked or not words or lane in expr.symbols(*tests):
        return unrolled(lane, *body)
    return For(lane, lane.extent, body, Kind.VECTOR, lane.high + 1)


def shuffled(own: Load, combine: str, threads: int) -> Body:
    """Combine a value among 2, 4, ... or 32 neighbouring threads, which all get the result."""
    masks = (expr.const(1 << n, "int32") for n in range(threads.bit_length() - 1))
    return tuple(Store(own, Op("shuffle", (own, mask), own.dtype), combine) for mask in masks)


def merged(name: str, axes: Sequence[Axis]) -> tuple[Axis, dict[Axis, Dim]]:
    """Return one axis that fuses several, and the old axes in terms of the new one."""
    extents = [axis.extent for axis in axes]
    one = Axis(name, ix.product(extents))
    return one, dict(zip(axes, ix.unflatten(one, extents), strict=True))
