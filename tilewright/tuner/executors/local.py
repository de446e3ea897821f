"""Runs the tuner's jobs in worker processes on this machine."""

from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.base.workers import Workers
from tilewright.tuner.executors.interface import Job

T = TypeVar("T")


class LocalExecutor:
    """Measures in the first worker. Meanwhile only the cores that it does not use may compile."""

    def __init__(self, threads: int, workers: Workers, cores: int) -> None:
        self._workers = workers
        self._spare = range(1, 1 + min(cores - threads, len(workers) - 1))
        self._results: dict[Job, dict[int, Any]] = {}
        self._waiting: list[tuple[Job, int]] = []
        self._running: dict[int, tuple[Job, int]] = {}  # by worker

    def room(self, timed: bool) -> int:
        is_taken = any(job.timed == timed or not self._spare for job in self._results)
        return 0 if is_taken else len(self._workers)

    def start(self, job: Job) -> None:
        self._results[job] = {}
        self._waiting += [(job, number) for number in range(len(job.calls))]

    def collect(self) -> list[tuple[Job, list[Any]]]:
        self._dispatch()
        for worker, result in self._workers.finished():
            job, number = self._running.pop(worker)
            self._results[job][number] = result
        self._dispatch()
        over = [job for job, done in self._results.items() if len(done) == len(job.calls)]
        return [(j, [result for _, result in sorted(self._results.pop(j).items())]) for j in over]

    def _dispatch(self) -> None:
        is_timing = any(job.timed for job in self._results)
        compilers = self._spare if is_timing else range(len(self._workers))
        for job, number in list(self._waiting):
            is_quiet = all(worker in self._spare for worker in self._running)
            allowed = [0] * is_quiet if job.timed else reversed(compilers)
            if (worker := next((n for n in allowed if n not in self._running), None)) is not None:
                self._waiting.remove((job, number))
                self._running[worker] = job, number
                self._workers.start(worker, job.calls[number], job.timeout)

    def call(self, function: Callable[[], T]) -> T:
        self._workers.close()  # their caches make way for the models
        return function()  # in this process, which has the weights
