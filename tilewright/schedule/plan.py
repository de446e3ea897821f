"""A schedule is plain data that says how the stages of a kernel become loops."""

from __future__ import annotations

import abc
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Kind
from tilewright.ir.matrix import Instruction
from tilewright.ir.prim import AnyStage, PrimFunc, Stage, reads
from tilewright.ir.printer import Printer
from tilewright.schedule.layout import Layout


@dataclass(frozen=True)
class AnySchedule(abc.ABC):
    """The schedules of all devices have a kernel, stages that run at build time, and layouts."""

    func: PrimFunc
    prepared: Sequence[Stage] = field(default=(), kw_only=True)
    layouts: Mapping[Buffer, Layout] = field(default_factory=dict, kw_only=True)

    @property
    @abc.abstractmethod
    def reads(self) -> set[Buffer]: ...

    @abc.abstractmethod
    def summary(self) -> list[object]:
        """Return what the knobs decided. Records hold a hash of its text, which must not change."""

    def fingerprint(self) -> str:
        """Return a hash that is equal for schedules of one kernel that give the same code."""
        return hashlib.sha256(repr(self.summary()).encode()).hexdigest()[:32]

    @property
    def parameters(self) -> list[Buffer]:
        """The lowered kernel takes the inputs and weights that it reads, and then the outputs."""
        given, used = (*self.func.inputs, *(s.buffer for s in self.prepared)), self.reads
        return [*(buffer for buffer in given if buffer in used), *self.func.outputs]


@dataclass(frozen=True)
class Loop:
    """A loop steps through what enclosing loops leave of `axis`, `step` elements at a time.

    `Loop(i, 64), Loop(i, 6)` tiles `i` twice. A step need not divide what it steps through: the
    last piece is shorter. `producers` run first in each iteration, over just the region that the
    iteration reads. `companions` run before them, over the iteration's range of `axis`, into
    buffers that all threads see. `partition` cuts the range where the stage's guards change, so
    that most pieces need no guard. A loop with a `fallback` must have a step of 1.
    """

    axis: Axis
    step: int = 1
    kind: Kind = Kind.SERIAL
    producers: tuple[Nest, ...] = ()
    partition: bool = False
    companions: tuple[Nest, ...] = ()
    fallback: Fallback | None = None


class Fallback(NamedTuple):
    """Where `condition` holds, `nest` replaces an iteration of a loop, over the same ranges."""

    condition: Expr
    nest: Nest


class Tensorized(NamedTuple):
    """A tensorized nest sums `dot(left, right)` terms with a matrix instruction.

    The instruction covers some of `row` and of the nest's vector axis, and the last reduction axis.
    If that axis has a loop, the instruction covers one step of it.
    """

    instruction: Instruction
    row: Axis | None


@dataclass(frozen=True)
class Nest:
    """A nest has the loops of one stage. The rest of each axis is unrolled, as the register tile.

    Accumulators live across the reduction loops at the end. A reduction loop that stands further
    out blocks the reduction. Parallel loops come first, and run as one.
    """

    stage: AnyStage
    loops: tuple[Loop, ...]
    vector: Axis | None = None
    lanes: int = 1
    # Each turn of the innermost reduction loop prefetches these offsets, given in the axes.
    prefetch: tuple[tuple[Buffer, Dim], ...] = ()
    # These accesses are prefetched for a whole register tile, before it begins.
    warm: tuple[Load, ...] = ()
    tensorized: Tensorized | None = None
    prefetch_level: int = 2  # of the cache that `prefetch` fills
    # These take the place of `prefetch` in a tile whose rows are counted at run time.
    partial_prefetch: tuple[tuple[Buffer, Dim], ...] = ()
    # A map's loads run along this axis. Its tile is a square of `lanes`, which is transposed.
    transposed: Axis | None = None

    def inside(self, *outer: Loop) -> Nest:
        return replace(self, loops=(*outer, *self.loops))

    def walk(self) -> Iterator[Nest]:
        """Yield every nest that runs inside this nest, producers first, and then this nest."""
        for loop in self.loops:
            for inner in (*loop.companions, *loop.producers):
                yield from inner.walk()
            if loop.fallback:
                yield from loop.fallback.nest.walk()
        yield self


class Limit(NamedTuple):
    """A limit narrows the range of `axis` to what any point of the other axes' ranges needs.

    A point needs the elements from `first` up to `end`. The range starts at a multiple of `unit`.
    """

    axis: Axis
    unit: int
    first: Expr
    end: Expr


@dataclass(frozen=True)
class Sweep:
    """A sweep runs nests that share their axes in turn, each over the ranges that its loops leave.

    Inside the loops, the body runs only if `limit` leaves it anything. `private` buffers hold just
    the ranges there, so nests may update them from one iteration of an inner sweep to the next.
    """

    body: tuple[Nest | Sweep, ...]
    loops: tuple[Loop, ...] = ()
    private: tuple[Stage, ...] = ()  # a stage for each buffer
    limit: Limit | None = None
    # The iterations of the last loop are dealt out, in turn, to the values of this axis.
    dealt: Axis | None = None

    def walk(self) -> Iterator[Nest]:
        return (nest for part in self.body for nest in part.walk())

    @property
    def results(self) -> list[Nest]:
        """Return the nests that write buffers which outlive the sweep."""
        own = {stage.buffer for stage in self.private}
        nests = (
            n for part in self.body for n in (part.results if isinstance(part, Sweep) else [part])
        )
        return [nest for nest in nests if own.isdisjoint(nest.stage.writes)]


def compute_at(loops: Sequence[Loop], *producers: Nest) -> tuple[Loop, ...]:
    """Return the loops with `producers` computed at the innermost of them."""
    return (*loops[:-1], replace(loops[-1], producers=(*loops[-1].producers, *producers)))


@dataclass(frozen=True)
class Schedule(AnySchedule):
    """A CPU schedule runs `nests` in turn, with barriers between."""

    nests: tuple[Nest | Sweep, ...]

    @property
    def reads(self) -> set[Buffer]:
        return {b for root in self.nests for nest in root.walk() for b in reads(nest.stage)}

    @property
    def writes(self) -> list[Buffer]:
        """All threads see these buffers: the results of outermost nests and of companions."""
        loops = (loop for root in self.nests for nest in root.walk() for loop in nest.loops)
        roots = (
            n for root in self.nests for n in (root.results if isinstance(root, Sweep) else [root])
        )
        whole = *roots, *(nest for loop in loops for nest in loop.companions)
        return list({buffer: None for nest in whole for buffer in nest.stage.writes})

    def summary(self) -> list[object]:
        printer = Printer(canonical=True)

        def describe(nest: Nest | Sweep) -> list[object]:
            if isinstance(nest, Sweep):
                steps = [
                    (min(loop.step, loop.axis.high + 1), loop.kind.value) for loop in nest.loops
                ]
                parts = nest.dealt and printer.index(nest.dealt.extent)
                return [steps, parts, *map(describe, nest.body)]
            stage = list(printer.stage(nest.stage))
            loops = [
                [
                    *(printer[loop.axis], min(loop.step, loop.axis.high + 1)),
                    *(loop.kind.value, loop.partition, *map(describe, loop.producers)),
                ]
                for loop in nest.loops
            ]
            ahead = [printer.index(offset) for _, offset in nest.prefetch]
            ahead += map(printer.expr, nest.warm)
            ahead += [f"level {nest.prefetch_level}"] * (nest.prefetch_level != 2)
            vector = nest.vector and printer[nest.vector], nest.lanes
            return [stage, loops, *vector, ahead, *(nest.tensorized or ())[:1]]

        return [*map(describe, self.nests), *self.layouts.values()]
