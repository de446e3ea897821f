"""Where a tuner's jobs run: on this machine, or a cluster. A measurement shares no core."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tilewright.compiler.kin import on_this_machine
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
    timed: bool = False  # a single job that measures, and needs its cores to itself


class Fleet(Protocol):
    settings: Settings  # as the machines see them: they know their own caches

    def room(self, timed: bool) -> int:
        """How many jobs of such an errand a machine can run side by side. Zero if none is free."""

    def start(self, errand: Errand) -> None:
        """Give an errand to a free machine."""

    def collect(self, waits: bool = True) -> list[tuple[Errand, list[Any]]]:
        """The errands that end, if it `waits` briefly. Each has a result or `Failure` per job."""

    def call(self, job: Callable[[], T]) -> T:
        """Run a job that builds and times whole models. It ends all errands, for good."""


def worker_count() -> int:
    return min(usable_cores(), _MOST_WORKERS)


class ThisMachine:
    """The first worker measures. Meanwhile only the cores that it does not use may compile."""

    def __init__(self, settings: Settings, workers: Workers, cores: int) -> None:
        self.settings, self._workers = settings, workers
        self._ahead = range(1, 1 + min(cores - settings.threads, len(workers) - 1))
        self._results: dict[Errand, dict[int, Any]] = {}
        self._waiting: list[tuple[Errand, int]] = []
        self._running: dict[int, tuple[Errand, int]] = {}  # by worker

    def room(self, timed: bool) -> int:
        is_taken = any(errand.timed == timed or not self._ahead for errand in self._results)
        return 0 if is_taken else len(self._workers)

    def start(self, errand: Errand) -> None:
        self._results[errand] = {}
        self._waiting += [(errand, number) for number in range(len(errand.jobs))]

    def collect(self, waits: bool = True) -> list[tuple[Errand, list[Any]]]:
        self._dispatch()
        for worker, result in self._workers.finished(waits):
            errand, number = self._running.pop(worker)
            self._results[errand][number] = result
        self._dispatch()
        over = [errand for errand, done in self._results.items() if len(done) == len(errand.jobs)]
        return [(e, [result for _, result in sorted(self._results.pop(e).items())]) for e in over]

    def _dispatch(self) -> None:
        is_timing = any(errand.timed for errand in self._results)
        compilers = self._ahead if is_timing else range(len(self._workers))
        for errand, number in list(self._waiting):
            is_quiet = all(worker in self._ahead for worker in self._running)
            allowed = [0] * is_quiet if errand.timed else reversed(compilers)
            if (worker := next((n for n in allowed if n not in self._running), None)) is not None:
                self._waiting.remove((errand, number))
                self._running[worker] = errand, number
                self._workers.start(worker, errand.jobs[number], errand.timeout)

    def call(self, job: Callable[[], T]) -> T:
        self._workers.close()  # their caches make way for the models
        return job()  # in this process, which has the weights


@contextlib.contextmanager
def open_fleet(settings: Settings, scheduler: str | None) -> Iterator[Fleet]:
    if scheduler and settings.gpu:
        raise TilewrightError(
            "A cluster measures only for CPUs. Drop --scheduler, and tune on the GPU's machine."
        )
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
        settings = on_this_machine(settings)
        with Workers(worker_count()) as workers:
            yield ThisMachine(settings, workers, usable_cores())
