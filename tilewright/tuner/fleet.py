"""Where a tuner's jobs run: on this machine, or a cluster. No machine runs two errands at once."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tilewright.errors import TilewrightError
from tilewright.settings import Settings
from tilewright.target import missing_on_host, usable_cores
from tilewright.tuner.workers import Workers

T = TypeVar("T")

_MOST_WORKERS = 8


@dataclass(frozen=True, eq=False)
class Errand:
    """Picklable jobs that run side by side, each in a worker process and within the timeout."""

    jobs: Sequence[Callable[[], Any]]
    timeout: float


class Fleet(Protocol):
    settings: Settings  # as the machines see them: they know their own caches

    def room(self) -> int:
        """How many jobs a free machine can run side by side. Zero if none is free."""

    def start(self, errand: Errand) -> None:
        """Give an errand to a free machine."""

    def collect(self) -> list[tuple[Errand, list[Any]]]:
        """Wait briefly for errands to end. Each comes with a result or a `Failure` per job."""

    def call(self, job: Callable[[], T]) -> T:
        """Run a job that builds and times whole models. It ends all errands, for good."""


def worker_count() -> int:
    return min(usable_cores(), _MOST_WORKERS)


class ThisMachine:
    """The tuner waits while an errand runs, so that nothing competes with a measurement."""

    def __init__(self, settings: Settings, workers: Workers) -> None:
        self.settings, self._workers = settings, workers
        self._errands: list[Errand] = []

    def room(self) -> int:
        return 0 if self._errands else len(self._workers)

    def start(self, errand: Errand) -> None:
        self._errands.append(errand)

    def collect(self) -> list[tuple[Errand, list[Any]]]:
        errands, self._errands = self._errands, []
        return [(errand, self._workers.map(errand.jobs, errand.timeout)) for errand in errands]

    def call(self, job: Callable[[], T]) -> T:
        self._workers.close()  # their caches make way for the models
        return job()  # in this process, which has the weights


@contextlib.contextmanager
def open_fleet(settings: Settings, scheduler: str | None) -> Iterator[Fleet]:
    if scheduler:
        try:
            from tilewright.tuner.cluster import Cluster
        except ModuleNotFoundError as error:
            raise TilewrightError(
                "A scheduler needs Dask. Install it: pip install 'tilewright[cluster]'"
            ) from error
        with contextlib.closing(Cluster(scheduler, settings)) as cluster:
            yield cluster
    elif missing := missing_on_host(settings.target.arch, settings.target.features):
        raise TilewrightError(
            f"Tuning runs code for {settings.target.cpu}, and this CPU lacks {', '.join(missing)}. "
            "Tune on a machine of that kind, or reach one with --scheduler."
        )
    else:
        with Workers(worker_count()) as workers:
            yield ThisMachine(settings, workers)
