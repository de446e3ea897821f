"""A back end has one rule for each structure of kernel. This module defines both terms."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.lookups import lookup
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.structure import contraction, reduces_rows, sums_groups
from tilewright.schedule.builder import ScheduleBuilder
from tilewright.schedule.knobs import Space
from tilewright.schedule.plan import AnySchedule


class Structure(enum.StrEnum):
    CONTRACTION = enum.auto()
    GROUPS = enum.auto()  # a product by packed weights, in integers
    STENCIL = enum.auto()
    SAMPLING = enum.auto()  # reads a tensor at places that come from data
    ATTENTION = enum.auto()
    ROWS = enum.auto()
    ELEMENTWISE = enum.auto()
    STAGES = enum.auto()  # opaque stages, or several outputs


@dataclass(frozen=True)
class Rule:
    """A rule makes a schedule from a kernel and its knobs, for both tuning and building.

    Raise `version` whenever the same knobs come to mean other code, or the default schedule changes
    speed, since stored scores are ratios to its time. A new knob needs no new version.
    If only some kernels change, add a test for them to `revisions`. The rest keep their records.
    """

    name: str
    version: int
    define: Callable[[ScheduleBuilder, Sequence[Stage], Space], AnySchedule]
    revisions: Sequence[Callable[[PrimFunc], bool]] = ()

    def at(self, func: PrimFunc) -> "Rule":
        """Return the rule with one kernel's version, which counts the revisions that it has had."""
        version = self.version + sum(applies(func) for applies in self.revisions)
        return replace(self, version=version, revisions=())

    def apply(self, func: PrimFunc, space: Space) -> AnySchedule:
        stages = [stage for stage in func.stages if isinstance(stage, Stage)]
        return self.define(ScheduleBuilder(func), stages, space)


def structure_of(func: PrimFunc) -> Structure:
    stages = [stage for stage in func.stages if isinstance(stage, Stage)]
    if len(stages) < len(func.stages) or func.outputs != (stages[-1].buffer,):
        return Structure.STAGES
    *producers, last = stages
    if any(sums_groups(stage, last) for stage in producers):
        return Structure.GROUPS
    if any(stage.reduction is not None for stage in producers):
        return Structure.ATTENTION if any(map(contraction, stages)) else Structure.ROWS
    if (found := lookup(last)) and not (contraction(last) or found.reduces_rows):
        return Structure.SAMPLING
    if last.reduction is None:
        return Structure.ELEMENTWISE
    if contraction(last):
        return Structure.CONTRACTION
    return Structure.ROWS if reduces_rows(last) else Structure.STENCIL
