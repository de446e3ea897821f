"""Picks the rule for a kernel from its structure. Tuning and building both come through here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.structure import contraction, reduces_rows
from tilewright.schedule.contraction import schedule_contraction
from tilewright.schedule.draft import Draft
from tilewright.schedule.gpu.rule import schedule_on_gpu
from tilewright.schedule.knobs import Space
from tilewright.schedule.lower import AnySchedule
from tilewright.schedule.plan import Nest, Schedule
from tilewright.schedule.rows import schedule_rows, serial_nests
from tilewright.schedule.simple import sharing, spread
from tilewright.schedule.stencil import schedule_stencil


@dataclass(frozen=True)
class Rule:
    """Raise `version` whenever the same knobs come to mean other code.

    Do so too if the defaults change speed, because stored scores are ratios to it.
    """

    name: str
    version: int
    open: Callable[[Draft, Sequence[Stage], Space], AnySchedule]

    def apply(self, func: PrimFunc, space: Space) -> AnySchedule:
        return self.open(Draft(func), [s for s in func.stages if isinstance(s, Stage)], space)


def _stage_by_stage(draft: Draft, stages: Sequence[Stage], space: Space) -> Schedule:
    nests: list[Nest] = []
    for number, stage in enumerate(draft.func.stages):
        if isinstance(stage, Stage):
            own = space.within(f"part{number}")
            nests += [spread(n, sharing(own, stage)) for n in serial_nests(draft, [stage], own)]
        else:
            nests.append(Nest(stage, ()))
    return draft.finish(*nests)


CONTRACTION = Rule("contraction", 1, schedule_contraction)
STENCIL = Rule("stencil", 1, schedule_stencil)
ATTENTION = Rule("attention", 1, schedule_rows)
ROWS = Rule("rows", 1, schedule_rows)
ELEMENTWISE = Rule("elementwise", 1, schedule_rows)
STAGES = Rule("stages", 1, _stage_by_stage)


# One function serves them all. Apart, they have their own versions, and their own kin.
ON_GPU = {
    rule: Rule(f"gpu-{rule.name}", 1, schedule_on_gpu)
    for rule in (CONTRACTION, STENCIL, ATTENTION, ROWS, ELEMENTWISE, STAGES)
}


def rule_for(func: PrimFunc, on_gpu: bool = False) -> Rule:
    if on_gpu:
        return ON_GPU[rule_for(func)]
    stages = [stage for stage in func.stages if isinstance(stage, Stage)]
    if len(stages) < len(func.stages) or func.outputs != (stages[-1].buffer,):
        return STAGES
    *producers, last = stages
    if any(stage.reduction is not None for stage in producers):
        return ATTENTION if any(map(contraction, stages)) else ROWS
    if last.reduction is None:
        return ELEMENTWISE
    return CONTRACTION if contraction(last) else ROWS if reduces_rows(last) else STENCIL
