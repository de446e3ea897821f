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

from tilewright.base.host import own_cores

BUSY = 0.1  # the share of the time that threads may wait for a core
_DRIFT = 1.25  # a change in speed that is beyond what a shared machine shows from turn to turn
_QUICK_QUANTILE = 0.25  # this quantile of the rounds is undisturbed even if most of them stall
_STALL = 1.5  # a round that is this many times slower than the quick ones has lost a core
_DRIFT_WINDOW, _WAIT_WINDOW = 15, 7  # trials whose median is judged, so no outlier decides
_THREADS = Path("/proc/self/task")
_log = logging.getLogger(__name__)


class RunQueueWait:
    """Measures how long the process's threads wait for a core. Only Linux reports that."""

    def __init__(self) -> None:
        self._start, self._before = time.perf_counter(), _schedstats()

    @property
    def share(self) -> float:
        now, before = (
            sum(waited for _, waited in a.values()) for a in (_schedstats(), self._before)
        )
        return (now - before) * 1e-9 / (time.perf_counter() - self._start)

    @property
    def idle_threads(self) -> set[int]:
        """Return the threads that have not run at all, such as those of BLAS."""
        return {thread for thread, now in _schedstats().items() if now == self._before.get(thread)}


def stalled(rounds: ArrayLike) -> float:
    """Return the share of the time that was lost in stalls, from the seconds of each round.

    When a virtual machine's host takes a core away, no thread is seen to wait for it.
    """
    seconds = np.asarray(rounds)
    usual = np.quantile(seconds, _QUICK_QUANTILE, axis=0, method="lower")
    return float(np.maximum(seconds - _STALL * usual, 0).sum() / seconds.sum())


def _schedstats() -> dict[int, tuple[int, int]]:
    """Return for each thread the nanoseconds that it has run, and that it has waited to."""
    stats = {}
    for thread in _THREADS.glob("*"):
        with contextlib.suppress(OSError):
            ran, waited = (thread / "schedstat").read_text().split()[:2]
            stats[int(thread.name)] = int(ran), int(waited)
    return stats


@contextlib.contextmanager
def pinned_threads(idle_threads: Collection[int] = ()) -> Iterator[None]:
    """Pin this thread and the pool's threads to a core each, if they need every core.

    Beside a busy program Linux puts them on one core, so a kernel is timed as if it were serial.
    """
    others = {*idle_threads, *(thread.native_id for thread in threading.enumerate())}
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


class NoiseMonitor:
    """Watches the times of the reference kernels, and warns once of a busy or drifting machine."""

    def __init__(self) -> None:
        self._first: dict[Hashable, float] = {}
        self._drifts: deque[float] = deque([1.0] * _DRIFT_WINDOW, maxlen=_DRIFT_WINDOW)
        self._waits: deque[float] = deque([0.0] * _WAIT_WINDOW, maxlen=_WAIT_WINDOW)
        self._has_warned = False

    def note(self, task: Hashable, baseline_seconds: float, waited: float) -> None:
        self._drifts.append(baseline_seconds / self._first.setdefault(task, baseline_seconds))
        self._waits.append(waited)
        if not self._has_warned and (problem := self._problem()):
            self._has_warned = True
            _log.warning("%s For the best result, tune on an idle machine.", problem)

    def _problem(self) -> str | None:
        if statistics.median(self._waits) > BUSY:
            return (
                "The machine is busy: another program, here or on its host, is taking cores from "
                "the measurements. Each now lasts longer, and only its quickest turns count."
            )
        if not 1 / _DRIFT < (drift := statistics.median(self._drifts)) < _DRIFT:
            return (
                f"The machine's speed is drifting: the same kernels take {drift:.2f} times as long "
                "as at first. Scores are ratios to kernels timed in turn, and still compare."
            )
        return None
