"""A schedule: plain data that says how the stages of a kernel become loops."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.ir.expr import Buffer, Load
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Kind
from tilewright.ir.prim import AnyStage, PrimFunc, Stage, reads
from tilewright.ir.printer import Printer
from tilewright.schedule.layout import Layout


@dataclass(frozen=True)
class Loop:
    """Steps through what enclosing loops leave of `axis`, `step` elements at a time.

    `Loop(i, 64), Loop(i, 6)` tiles `i` twice. A step need not divide what it steps through: the
    last piece is shorter. `producers` run first in each iteration, over just the region that the
    iteration reads. `partition` cuts the range where guards change, so most pieces have none.
    """

    axis: Axis
    step: int = 1
    kind: Kind = Kind.SERIAL
    producers: tuple[Nest, ...] = ()
    partition: bool = False


@dataclass(frozen=True)
class Nest:
    """The loops of one stage. What they leave of each axis is unrolled, and is the register tile.

    Accumulators live across the reduction loops at the end. A reduction loop that stands further
    out blocks the reduction. Parallel loops come first, and run as one.
    """

    stage: AnyStage
    loops: tuple[Loop, ...]
    vector: Axis | None = None
    lanes: int = 1
    # Offsets, in terms of the axes, to fetch in each step of the innermost reduction loop.
    prefetch: tuple[tuple[Buffer, Dim], ...] = ()
    # Accesses to fetch for a whole register tile, before it begins.
    warm: tuple[Load, ...] = ()

    def inside(self, *outer: Loop) -> Nest:
        return replace(self, loops=(*outer, *self.loops))

    def walk(self) -> Iterator[Nest]:
        """This nest and all that are computed inside it, each after those it reads."""
        for loop in self.loops:
            for producer in loop.producers:
                yield from producer.walk()
        yield self


def computing(loops: Sequence[Loop], *producers: Nest) -> tuple[Loop, ...]:
    """The same loops, with `producers` computed at the innermost."""
    return (*loops[:-1], replace(loops[-1], producers=(*loops[-1].producers, *producers)))


@dataclass(frozen=True)
class Schedule:
    """`nests` run in turn, with a barrier after each. `prepared` stages run at build time."""

    func: PrimFunc
    nests: tuple[Nest, ...]
    prepared: tuple[Stage, ...] = ()
    layouts: Mapping[Buffer, Layout] = field(default_factory=dict)
    delay: float = 1  # the time expected of its algorithm, over that of the cheapest

    @property
    def reads(self) -> set[Buffer]:
        return {b for root in self.nests for nest in root.walk() for b in reads(nest.stage)}

    @property
    def writes(self) -> list[Buffer]:
        """Those that all threads see."""
        return [buffer for nest in self.nests for buffer in nest.stage.writes]

    def fingerprint(self) -> str:
        """Equal for knobs that differ but come to the same code."""
        printer = Printer(canonical=True)

        def describe(nest: Nest) -> list[object]:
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
            return [stage, loops, nest.vector and printer[nest.vector], nest.lanes, ahead]

        parts = [*map(describe, self.nests), *self.layouts.values()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
