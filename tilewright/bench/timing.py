"""Defines the timing loop. A machine's speed drifts, so what is compared is timed in turn."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.base.deadline import check_deadline
from tilewright.bench.noise import BUSY, RunQueueWait, pinned_threads, stalled

# A timer takes one turn, and returns the seconds of a run, or of each call in a run.
Timer: TypeAlias = Callable[[], Any]

SIGNIFICANT = 1.02  # two copies of one build differ by up to 1.4%, so a smaller ratio is a tie
STRETCHES = 3  # a machine may be slow for seconds on end, so rounds are also judged in parts
_MOST_ROUNDS = 1000  # bounds the times that are kept of a very quick timer
_PAUSE = 0.12  # seconds, after which another runtime's threads have stopped spinning
_TURN, _MOST_RUNS = 0.15, 200  # the seconds and the runs of a turn that follows a pause


def time_in_turn(
    timers: Sequence[Timer],
    seconds: float = 0,
    rounds: int = STRETCHES,
    is_settled: Callable[[np.ndarray], bool] = lambda times: False,
) -> np.ndarray:
    """Return the times by round and timer, after at least `rounds` rounds and `seconds`.

    After `rounds` rounds, it stops early if the result `is_settled`.
    """
    times, end = list[Any](), time.monotonic() + seconds
    while len(times) < rounds or not (
        len(times) >= _MOST_ROUNDS or time.monotonic() >= end or is_settled(np.array(times))
    ):
        check_deadline()
        times.append([timer() for timer in timers])
    return np.array(times)


def time_undisturbed(
    timers: Sequence[Timer],
    seconds: float,
    rounds: int = STRETCHES,
    is_settled: Callable[[np.ndarray], bool] = lambda times: False,
) -> tuple[np.ndarray, float]:
    """Time our own code in turn. Return the times, and the share that was lost to other programs.

    On a busy machine, few whole rounds are undisturbed. Timing then goes on for longer, and each
    timer's quickest turn in each stretch of rounds is returned.
    """
    waiting = RunQueueWait()
    timers[0]()  # this shows which threads belong to the pool
    with pinned_threads(waiting.idle_threads):
        times = time_in_turn(timers, seconds, rounds, is_settled)
        lost = max(waiting.share, stalled(times.reshape(len(times), len(timers), -1).sum(axis=2)))
        if lost > BUSY:
            more = np.concatenate([times, time_in_turn(timers, 2 * seconds, rounds)])
            times = np.array([part.min(axis=0) for part in np.array_split(more, STRETCHES)])
    return times, lost


def paired_ratio(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the median ratio of times that were taken in the same rounds."""
    return float(np.median(np.maximum(ours, 1e-9) / np.maximum(theirs, 1e-9)))


def run_timer(run: Callable[[], object], pauses: bool = False) -> Timer:
    """Return a timer of a whole model, whose first run in each turn only warms the caches.

    With `pauses`, a turn first waits for other runtimes' threads to sleep, and makes more runs.
    """

    def turn() -> float:
        time.sleep(_PAUSE * pauses)
        times: list[float] = []
        while len(times) < 2 or (pauses and sum(times[1:]) < _TURN and len(times) < _MOST_RUNS):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    return turn


def latencies(
    runs: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    seconds: float = 0,
    pauses: bool = True,
) -> dict[str, float]:
    """Return the seconds of each run. Our own builds share their threads, and need no pauses."""
    times = time_in_turn([run_timer(run, pauses) for run in runs.values()], seconds, rounds)
    # Rounds are scaled by their geometric mean. A median would make middling runs all look equal.
    usual = np.exp(np.log(times).mean(axis=1, keepdims=True))
    typical = np.median(times / usual, axis=0) * np.median(usual)
    return dict(zip(runs, typical.tolist(), strict=True))
