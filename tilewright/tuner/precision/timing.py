"""Times builds in turn with the float32 one."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.bench.inputs import typical_runs
from tilewright.bench.runs import Run
from tilewright.bench.timing import time_in_turn, time_undisturbed
from tilewright.runtime.model import Model, manifest_of

_SECONDS, _FEWEST_ROUNDS = 1.0, 5  # for each build


def time_builds(builds: Sequence[Callable[[], Model]], real: Sequence[Run]) -> list[np.ndarray]:
    """Return the seconds of each call in each build, corrected for drift in the machine's speed.

    Each build is timed in turn with the first, so only two are in memory at a time.
    """
    base = builds[0]()
    runs, ours = typical_runs(base, real), len(manifest_of(base).calls)

    def timer(model: Model, first: int, count: int) -> Callable[[], np.ndarray]:
        profilers = [run.profiler(model) for run in runs]

        def turn() -> np.ndarray:
            profilers[0]()  # it may find its weights in the cache when it runs alone
            seconds = [run.share * each() for run, each in zip(runs, profilers, strict=True)]
            return np.pad(np.sum(seconds, axis=0), (first, count))

        turn()  # the first runs take memory
        return turn

    own, others = list[np.ndarray](), list[np.ndarray]()
    for build in builds[1:]:
        other = build()
        timers = [timer(base, 0, len(manifest_of(other).calls)), timer(other, ours, 0)]
        rounds = time_undisturbed(timers, _SECONDS, _FEWEST_ROUNDS)[0].sum(axis=1)
        own += list(rounds[:, :ours])
        others.append(np.median(rounds[:, ours:] / rounds[:, :ours].sum(1, keepdims=True), axis=0))
    usual = np.median(own or time_in_turn([timer(base, 0, 0)], rounds=_FEWEST_ROUNDS)[:, 0], axis=0)
    return [usual, *(shares * usual.sum() for shares in others)]
