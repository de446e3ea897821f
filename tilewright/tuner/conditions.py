"""Notices when a machine is unfit for timing: shared with another program, or changing speed."""

import contextlib
import logging
import os
import statistics
import threading
import time
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tilewright.target import own_cores

CROWDED = 0.1  # the share of the time that threads may wait for a core
_DRIFT, _STALL = 1.25, 1.5
_THREADS = Path("/proc/self/task")
_log = logging.getLogger(__name__)


class Queueing:
    """How long this process's threads have waited for a core. Only Linux tells."""

    def __init__(self) -> None:
        self._start, self._before = time.perf_counter(), _accounts()

    @property
    def share(self) -> float:
        now, before = (sum(waited for _, waited in a.values()) for a in (_accounts(), self._before))
        return (now - before) * 1e-9 / (time.perf_counter() - self._start)

    @property
    def sleepers(self) -> set[int]:
        """The threads that have not run at all, such as those of BLAS."""
        return {thread for thread, now in _accounts().items() if now == self._before.get(thread)}


def stalled(rounds: ArrayLike) -> float:
    """The share of the time that was lost in stalls, from each contender's seconds in each round.

    When a virtual machine's host takes a core away, no thread is seen to wait for it.
    """
    seconds = np.asarray(rounds)
    usual = np.quantile(seconds, 0.25, axis=0, method="lower")
    return float(np.maximum(seconds - _STALL * usual, 0).sum() / seconds.sum())


def _accounts() -> dict[int, tuple[int, int]]:
    """For each thread, the nanoseconds that it has run, and that it has waited to."""
    accounts = {}
    for thread in _THREADS.glob("*"):
        with contextlib.suppress(OSError):
            ran, waited = (thread / "schedstat").read_text().split()[:2]
            accounts[int(thread.name)] = int(ran), int(waited)
    return accounts


@contextlib.contextmanager
def a_core_each(sleepers: Collection[int] = ()) -> Iterator[None]:
    """If this thread and the pool's need every core, keep them apart.

    Beside a busy program Linux puts them on one, and a kernel is then timed as if it were serial.
    """
    others = {*sleepers, *(thread.native_id for thread in threading.enumerate())}
    pool = [int(path.name) for path in _THREADS.glob("*") if int(path.name) not in others]
    threads, cores = [0, *pool], own_cores()
    if not pool or len(threads) != len(cores):
        yield
        return
    allowed = os.sched_getaffinity(0)
    try:
        for thread, cpus in zip(threads, cores, strict=True):
            os.sched_setaffinity(thread, cpus)
        yield
    finally:
        for thread in threads:
            os.sched_setaffinity(thread, allowed)


class Lookout:
    """Every trial times its task's default again. This watches those times, and speaks once."""

    def __init__(self) -> None:
        self._first: dict[Hashable, float] = {}
        self._paces: deque[float] = deque([1.0] * 15, maxlen=15)
        self._waits: deque[float] = deque([0.0] * 7, maxlen=7)
        self._has_spoken = False

    def note(self, task: Hashable, baseline_seconds: float, waited: float) -> None:
        self._paces.append(baseline_seconds / self._first.setdefault(task, baseline_seconds))
        self._waits.append(waited)
        if not self._has_spoken and (trouble := self._trouble()):
            self._has_spoken = True
            _log.warning("%s For the best result, tune on an idle machine.", trouble)

    def _trouble(self) -> str | None:
        if statistics.median(self._waits) > CROWDED:
            return (
                "The machine is busy: another program, here or on its host, is taking cores from "
                "the measurements. Each now lasts longer, and only its quickest turns count."
            )
        if not 1 / _DRIFT < (pace := statistics.median(self._paces)) < _DRIFT:
            return (
                f"The machine's speed is drifting: the same kernels take {pace:.2f} times as long "
                "as at first. Scores are ratios to kernels timed in turn, and still compare."
            )
        return None
