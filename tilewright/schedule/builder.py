"""A schedule builder collects the edits to a kernel's stages that all rules have in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Op
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import PrimFunc, Stage, reads
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction, contraction, is_constant
from tilewright.schedule.layout import Layout
from tilewright.schedule.plan import Nest, Schedule, Sweep


def define(name: str, axes: Sequence[Axis], value: Expr, at_run_time: bool = False) -> Stage:
    """Return a stage over `axes`. Its buffer is constant if its value is, unless `at_run_time`."""
    constant = is_constant(value) and not at_run_time
    buffer = Buffer(name, tuple(a.extent for a in axes), value.dtype, constant)
    return Stage(buffer, tuple(axes), tuple(axes), value)


def innermost(stage: Stage) -> Axis | None:
    """Return the axis along which the stage's stores lie closest together."""

    def distance(axis: Axis) -> float:
        return abs(typical(ix.stride(stage.offset, axis) or 0)) or math.inf

    return min(reversed(stage.axes), key=distance, default=None)


def inlined(e: Expr, producers: Sequence[Stage]) -> Expr:
    """Return the expression with its loads of elementwise producers replaced by their values."""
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


def moved(load: expr.Load, values: Mapping[Axis, Dim]) -> expr.Load:
    """Return a load at other values of its axes, as a prefetch needs."""
    return load.buffer[[ix.substitute(index, values) for index in load.indices]]


def substituted(e: Expr, values: Mapping[Buffer, Expr]) -> Expr:
    """Return the expression with each load of these buffers replaced by the given value."""
    return expr.rewrite_loads(e, lambda load: values.get(load.buffer, load))


def epilogue(value: Expr, total: Expr) -> Expr:
    """Return the value with `total` in place of its reduction, even where that decides an index."""
    return expr.rewrite(value, None, lambda e: total if isinstance(e, expr.Reduce) else e)


def reindexed(stage: Stage, axes: Sequence[Axis], values: Mapping[Axis, Dim]) -> Stage:
    """Return the stage over new axes. `values` gives its present axes in terms of the new ones."""
    store = tuple(ix.substitute(index, values) for index in stage.store)
    return Stage(stage.buffer, tuple(axes), store, expr.rewrite(stage.value, values))


def sum_of_products(stage: Stage) -> Contraction | None:
    """Return a stage's contraction if it is the plain sum of `left * right`, and else None."""
    form, total = contraction(stage), stage.reduction
    if form is None or total is None or total.combine != "add" or not isinstance(total.body, Op):
        return None
    return form if total.body.name == "mul" and form.left in total.body.args else None


@dataclass
class ScheduleBuilder:
    func: PrimFunc
    prepared: list[Stage] = field(default_factory=list)
    layouts: dict[Buffer, Layout] = field(default_factory=dict)

    def pack(self, copy: Stage, layout: Layout) -> list[Stage]:
        """Give a stage's result a layout. Return `[copy]`, or `[]` if it runs at build time."""
        self.layouts[copy.buffer] = layout
        if not copy.buffer.constant:
            return [copy]
        self.prepared.append(copy)
        return []

    def finish(self, *nests: Nest | Sweep) -> Schedule:
        return Schedule(self.func, nests, prepared=self.prepared, layouts=self.layouts)
