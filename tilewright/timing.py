"""Times whole models against one another. Machines drift, so contenders take turns."""

import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from tilewright.errors import DeviceFault, TilewrightError
from tilewright.runtime.model import Model, manifest_of, shapes_at

T = TypeVar("T")

_PAUSE = 0.12  # lets the last contender's threads stop spinning
_TURN = 0.15
_FEWEST_ROUNDS = 6


def sample_inputs(model: Model, seed: int = 0, point: int = 0) -> dict[str, np.ndarray]:
    """Normal floats; masks of ones; other integers 0, which is valid wherever any index is.

    `point` picks one of the manifest's samples of the free dimensions.
    """
    random, sizes = np.random.default_rng(seed), manifest_of(model).samples[point]
    feeds = {}
    for info, shape in zip(model.inputs, shapes_at(model, sizes), strict=False):
        if "float" in info.dtype:
            feeds[info.name] = np.asarray(random.standard_normal(shape), info.dtype)
        else:
            feeds[info.name] = np.full(shape, "mask" in info.name.lower(), info.dtype)
    return feeds


def runs_on_samples(model: Model, point: int = 0) -> bool:
    """A model whose shapes depend on its data may refuse inputs that are made up."""
    try:
        model.run(sample_inputs(model, point=point))
    except DeviceFault:
        raise
    except TilewrightError:
        return False
    return True


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, threads: int = 2
) -> dict[str, float]:
    """Each one's median seconds. The first run of every turn only warms the caches."""
    times: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_PAUSE * (threads > 1))
            run()
            turn: list[float] = []
            while len(turn) < 2 or (sum(turn) < _TURN and len(turn) < 200):
                start = time.perf_counter()
                run()
                turn.append(time.perf_counter() - start)
            times[name] += turn
    return {name: statistics.median(samples) for name, samples in times.items()}


def repeated(one_round: Callable[[], T], seconds: float, most: int = 1000) -> list[T]:
    """For so long, but a few times at least."""
    rounds, end = list[T](), time.monotonic() + seconds
    while len(rounds) < (most if time.monotonic() < end else _FEWEST_ROUNDS):
        rounds.append(one_round())
    return rounds


def in_lockstep(builds: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """As `race`, for our own builds, which share their threads and so need no pause.

    A turn is one timed run, and is compared only with the others of its round. That tells apart
    builds that differ by a hundredth, on a machine whose speed swings by a third.
    """
    runs = builds.values()
    rounds = repeated(lambda: [timeit.repeat(r, number=1, repeat=2)[-1] for r in runs], seconds)
    # A round's median would be one of the builds, and middling ones would all come out as 1.
    usual = np.exp(np.log(rounds).mean(axis=1, keepdims=True))
    times = np.median(rounds / usual, axis=0) * np.median(usual)
    return dict(zip(builds, times.tolist(), strict=True))
