"""Defines how the tuner runs jobs on its machines. A measurement never shares a core."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Job:
    """Holds picklable calls that run in parallel, each in a worker and within the timeout."""

    calls: Sequence[Callable[[], Any]]
    timeout: float
    timed: bool = False  # a single call that measures, and needs its cores to itself


class Executor(Protocol):
    def room(self, timed: bool) -> int:
        """Return how many calls of such a job a machine can run at once, or 0 if none is free."""

    def start(self, job: Job) -> None:
        """Give a job to a free machine."""

    def collect(self) -> list[tuple[Job, list[Any]]]:
        """Wait briefly, and return the jobs that ended, with each call's result or `Failure`."""

    def call(self, function: Callable[[], T]) -> T:
        """Run a function that builds and times whole models. Only further calls may follow it."""
