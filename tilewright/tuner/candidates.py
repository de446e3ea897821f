"""A point in a task's space, with all that is known of it before it is compiled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilewright.schedule.departures import Departures, departures_of
from tilewright.schedule.knobs import ALGORITHM, DIRECT, Chooser, Knob, Knobs, Space
from tilewright.schedule.strain import Strain, strain_of
from tilewright.settings import Settings
from tilewright.tasks import Task


@dataclass(frozen=True, eq=False)
class Candidate:
    knobs: Knobs
    options: Mapping[str, Sequence[Knob]]
    defaults: Knobs  # as they are, given the knobs before each
    fingerprint: str
    strain: Strain

    @cached_property
    def departures(self) -> Departures:
        return departures_of(self.knobs, self.defaults)

    @property
    def algorithm(self) -> str:
        return str(self.knobs.get(ALGORITHM, DIRECT))


Resolver: TypeAlias = Callable[[Chooser], Candidate]


def resolve(task: Task, settings: Settings, chooser: Chooser) -> Candidate:
    space = Space(settings, chooser)
    schedule = task.rule.apply(task.func, space)
    strain = strain_of(schedule, settings)
    return Candidate(space.chosen, space.options, space.defaults, schedule.fingerprint(), strain)
