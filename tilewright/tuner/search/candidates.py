"""Defines a candidate: one choice of a task's knobs, before it is compiled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilewright.compiler.tasks.extraction import Task
from tilewright.schedule.knobs import ALGORITHM, DIRECT, Chooser, Knob, Knobs
from tilewright.tuner.search.deltas import Deltas, deltas_of


@dataclass(frozen=True, eq=False)
class Candidate:
    knobs: Knobs
    options: Mapping[str, Sequence[Knob]]
    defaults: Knobs  # each knob's default, given the knobs that were chosen before it
    fingerprint: str

    @cached_property
    def deltas(self) -> Deltas:
        return deltas_of(self.knobs, self.defaults)

    @property
    def algorithm(self) -> str:
        return str(self.knobs.get(ALGORITHM, DIRECT))


Resolver: TypeAlias = Callable[[Chooser], Candidate]


def resolve(task: Task, chooser: Chooser) -> Candidate:
    schedule, space = task.schedule(chooser)
    return Candidate(space.chosen, space.options, space.defaults, schedule.fingerprint())
