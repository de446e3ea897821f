"""A schedule builder collects the edits to a kernel's stages that all rules have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.ir import expr
from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.index import Axis
from tilewright.ir.prim import PrimFunc, Stage, reads
from tilewright.ir.structure import is_constant
from tilewright.schedule.layout import Layout
from tilewright.schedule.plan import Nest, Schedule


def define(name: str, axes: Sequence[Axis], value: Expr, at_run_time: bool = False) -> Stage:
    """Return a stage with one dimension for each axis. By default it is constant if it can be."""
    constant = is_constant(value) and not at_run_time
    buffer = Buffer(name, tuple(a.extent for a in axes), value.dtype, constant)
    return Stage(buffer, tuple(axes), tuple(axes), value)


def inlined(e: Expr, producers: Sequence[Stage]) -> Expr:
    """Return the expression with the elementwise producers that it reads inlined into it."""
    maps = {s.buffer: s for s in producers if s.reduction is None and s.is_plain}

    def expand(load: expr.Load) -> Expr:
        if load.buffer not in maps:
            return load
        return expr.rewrite_loads(maps[load.buffer].at(load.indices), expand)

    return expr.rewrite_loads(e, expand)


def still_read(producers: Sequence[Stage], *consumers: Stage) -> list[Stage]:
    """Return the producers that the consumers need, directly or through one another."""
    needed, kept = {buffer for stage in consumers for buffer in reads(stage)}, []
    for stage in reversed(producers):
        if stage.buffer in needed:
            kept.append(stage)
            needed.update(reads(stage))
    return kept[::-1]


def swapped(stage: Stage, old: Expr, new: Expr) -> Stage:
    return replace(stage, value=expr.swap(stage.value, old, new))


@dataclass
class ScheduleBuilder:
    func: PrimFunc
    prepared: list[Stage] = field(default_factory=list)
    layouts: dict[Buffer, Layout] = field(default_factory=dict)

    def pack(self, copy: Stage, layout: Layout) -> list[Stage]:
        """Store a stage's result in a layout. Return it, unless it can run at build time."""
        self.layouts[copy.buffer] = layout
        if not copy.buffer.constant:
            return [copy]
        self.prepared.append(copy)
        return []

    def finish(self, *nests: Nest) -> Schedule:
        return Schedule(self.func, nests, tuple(self.prepared), self.layouts)
