"""A GPU schedule, and the pieces of loops that its kinds of launch have in common."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Expr, Load, Op
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.loops import Alloc, Body, For, If, Kind, Scope, Store
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.types import is_float, itemsize
from tilewright.schedule.layout import Layout
from tilewright.schedule.storage import Storage

WARP = 32
VECTOR = 4  # elements in the widest load


class Launch(Protocol):
    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]:
        """In global memory."""

    @property
    def shape(self) -> object:
        """What its knobs came to."""

    def lower(self, storage: Storage) -> For:
        """A loop over blocks, round one over the threads of a block."""


@dataclass(frozen=True)
class GpuSchedule:
    """`launches` run in turn on one stream. `prepared` stages run at build time."""

    func: PrimFunc
    launches: tuple[Launch, ...]
    prepared: tuple[Stage, ...] = ()
    layouts: Mapping[Buffer, Layout] = field(default_factory=dict)
    delay: float = 1  # the time expected, against that of the best choice of tiles

    @property
    def reads(self) -> set[Buffer]:
        return {buffer for launch in self.launches for buffer in launch.reads}

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.writes]

    def fingerprint(self) -> str:
        shapes = [(type(launch).__name__, launch.shape) for launch in self.launches]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()[:32]


def grid(block: Axis, thread: Axis, body: Body) -> For:
    return For(block, block.extent, (For(thread, thread.extent, body, Kind.THREAD),), Kind.BLOCK)


def held(buffers: Sequence[Buffer], scope: Scope, body: Body) -> Body:
    for buffer in reversed(buffers):
        body = (Alloc(buffer, scope, body),)
    return body


def unrolled(axis: Axis, *body: loops.Statement) -> For:
    return For(axis, axis.extent, body, Kind.UNROLLED)


def across(lane: Axis, *body: loops.Statement) -> For:
    """Over a few neighbouring elements: as one vector, unless they may part ways."""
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


def start_of(combine: str, dtype: str) -> Expr:
    """Unlike +0, adding to -0 is an exact no-op."""
    is_sum = combine == "add" and is_float(dtype)
    return expr.Const(-0.0, dtype) if is_sum else expr.identity(combine, dtype)


def substituted(e: Expr, values: Mapping[Buffer, Expr]) -> Expr:
    """With what stands in registers in the place of the loads of these buffers."""
    return expr.rewrite_loads(e, lambda load: values.get(load.buffer, load))


def stored(stage: Stage, value: Expr, storage: Storage, at: Mapping[Symbol, Dim]) -> Body:
    """A lowered value as a stage's result at one point, clipped to its buffer."""
    target = storage.lower(stage.buffer[stage.store], at)
    assert isinstance(target, Load)
    within = expr.rewrite(expr.inside(stage.store, stage.buffer.shape), at)
    return when(within, Store(target, value))


def merged(name: str, axes: Sequence[Axis]) -> tuple[Axis, dict[Symbol, Dim]]:
    """One axis for several, and each of those in terms of it."""
    extents = [axis.extent for axis in axes]
    one = Axis(name, ix.product(extents))
    return one, dict(zip(axes, ix.unflatten(one, extents), strict=True))


def over(stage: Stage, axes: Sequence[Axis], values: Mapping[Symbol, Dim], value: Expr) -> Stage:
    """A stage's store with another value, in terms of new axes."""
    store = tuple(ix.substitute(index, values) for index in stage.store)
    return Stage(stage.buffer, tuple(axes), store, expr.rewrite(value, values))


def epilogue(value: Expr, total: Expr) -> Expr:
    """With `total` for the reduction, even where that decides an index."""
    return expr.rewrite(value, None, lambda e: total if isinstance(e, expr.Reduce) else e)
