"""Describes how far tuning has come, for whoever watches it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.tuner.budget import Budget
from tilewright.tuner.search.state import TaskState

SEARCHING = "searching schedules"


@dataclass(frozen=True)
class Progress:
    stage: str
    budget: Budget
    done: int = 0  # of the stage's parts
    total: int = 0  # or 0 if that is not known
    part: str = ""  # the one that is under way
    states: Sequence[TaskState] = ()  # while schedules are searched

    @property
    def kernel_sum(self) -> float | None:
        """Return the sum of the best times of all kernel calls, or None while one is untimed."""
        times = [(state.best_seconds, state.calls) for state in self.states if state.share == 1]
        known = [seconds * calls for seconds, calls in times if seconds is not None]
        return sum(known) if times and len(known) == len(times) else None
