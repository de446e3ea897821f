"""This module defines a GPU schedule, and the loop builders that all kinds of launch share."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tilewright.base.target import Gpu
from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Expr, Load, Op
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.loops import Alloc, Body, For, If, Kind, Let, LoopFunc, Scope, Store
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.types import itemsize
from tilewright.schedule.knobs import Space
from tilewright.schedule.layout import Layout
from tilewright.schedule.lowering.storage import Storage

WARP = 32
VECTOR = 4  # elements in the widest load


class Launch(Protocol):
    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]:
        """These are the buffers that the launch writes in global memory."""

    @property
    def shape(self) -> object:
        """The shape is what the launch's knobs decided. It enters the schedule's fingerprint."""

    def lower(self, storage: Storage) -> For:
        """Return a loop over the grid's blocks, around a loop over the threads of a block."""


@dataclass(frozen=True)
class GpuSchedule:
    """A GPU schedule runs `launches` in turn on one stream, and `prepared` stages at build time."""

    func: PrimFunc
    launches: tuple[Launch, ...]
    prepared: tuple[Stage, ...] = ()
    layouts: Mapping[Buffer, Layout] = field(default_factory=dict)

    @property
    def reads(self) -> set[Buffer]:
        return {buffer for launch in self.launches for buffer in launch.reads}

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.writes]

    def fingerprint(self) -> str:
        shapes = [(type(launch).__name__, launch.shape) for launch in self.launches]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()[:32]


def lower(schedule: GpuSchedule) -> LoopFunc:
    func, storage = schedule.func, Storage(schedule.layouts)
    params = storage.parameters(schedule)
    shared = [storage.flat(buffer) for buffer in schedule.writes if buffer not in func.outputs]
    launches = tuple(each.lower(storage) for each in schedule.launches)
    body = allocated(shared[::-1], Scope.SHARED, launches)
    return LoopFunc(params, func.symbols, body)


def gpu_of(space: Space) -> Gpu:
    assert isinstance(space.target, Gpu)
    return space.target


def grid(block: Axis, thread: Axis, body: Body) -> For:
    return For(block, block.extent, (For(thread, thread.extent, body, Kind.THREAD),), Kind.BLOCK)


def allocated(buffers: Sequence[Buffer], scope: Scope, body: Body) -> Body:
    for buffer in reversed(buffers):
        body = (Alloc(buffer, scope, body),)
    return body


def bound(values: Mapping[Symbol, Dim], body: Body) -> Body:
    for symbol, value in values.items():
        body = (Let(symbol, value, body),)
    return body


def unrolled(axis: Axis, *body: loops.Statement) -> For:
    return For(axis, axis.extent, body, Kind.UNROLLED)


def vectorized(lane: Axis, *body: loops.Statement) -> For:
    """Return a vector loop over a few neighbours, or an unrolled one if its lanes may diverge."""
    nodes = expr.nodes(*loops.expressions(body))
    tests = [s.condition for s in loops.statements(body) if isinstance(s, If)]
    selects = (e.args for e in nodes if isinstance(e, Op) and e.name == "select")
    tests += [test for test, *sides in selects if expr.loads(*sides)]
    checked = any(isinstance(symbol, Checked) for symbol in expr.symbols(*nodes))
    words = all(itemsize(e.dtype) == 4 for e in nodes if isinstance(e, Load))
    if lane.high == 0 or checked or not words or lane in expr.symbols(*tests):
        return unrolled(lane, *body)
    return For(lane, lane.extent, body, Kind.VECTOR, lane.high + 1)


def when(condition: Expr, *body: loops.Statement) -> Body:
    return body if condition is expr.TRUE else (If(condition, body),)


def substituted(e: Expr, values: Mapping[Buffer, Expr]) -> Expr:
    """Return the expression with each load of these buffers replaced by the given value."""
    return expr.rewrite_loads(e, lambda load: values.get(load.buffer, load))


def stored(stage: Stage, value: Expr, storage: Storage, at: Mapping[Symbol, Dim]) -> Body:
    """Return the store of a lowered value as a stage's result at one point, if it is in bounds."""
    target = storage.lower(stage.buffer[stage.store], at)
    assert isinstance(target, Load)
    within = expr.rewrite(expr.inside(stage.store, stage.buffer.shape), at)
    return when(within, Store(target, value))


def merged(name: str, axes: Sequence[Axis]) -> tuple[Axis, dict[Symbol, Dim]]:
    """Return one axis that fuses several, and each of those in terms of it."""
    extents = [axis.extent for axis in axes]
    one = Axis(name, ix.product(extents))
    return one, dict(zip(axes, ix.unflatten(one, extents), strict=True))


def reindexed(
    stage: Stage, axes: Sequence[Axis], values: Mapping[Symbol, Dim], value: Expr
) -> Stage:
    """Return the stage over new axes, storing `value` instead of its own."""
    store = tuple(ix.substitute(index, values) for index in stage.store)
    return Stage(stage.buffer, tuple(axes), store, expr.rewrite(value, values))


def epilogue(value: Expr, total: Expr) -> Expr:
    """Return the value with `total` in place of its reduction, even where that decides an index."""
    return expr.rewrite(value, None, lambda e: total if isinstance(e, expr.Reduce) else e)
