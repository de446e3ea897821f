"""The cost model: a Gaussian process over departures from the defaults.

It is fitted afresh to a task's own trials and to those of similar tasks. With none, it expects a
schedule to be as slow as it is strained, and is the less sure the further that is from the default.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from tilewright.schedule.departures import Departures, is_detail
from tilewright.schedule.knobs import ALGORITHM

# All are fractions of a kernel's time, and were chosen on the yardstick's training tables.
_STEP_COST, _STEP_SPREAD = 0.008, 0.05  # of one step away from the defaults
_DETAIL = 0.4  # of a step, for a knob that is only a detail
_ALGORITHM_COST, _ALGORITHM_SPREAD = 0.05, 0.08
_INTERPLAY, _REACH = 0.03, 6  # what knobs do only together, and over how many steps that fades
_NOISE = 0.045
_STRAIN_COST = 0.4
_BAD = 0.1  # how much worse than this a trial is, is of little interest
_OWN_TRIALS, _OTHERS_TRIALS = 96, 32


@dataclass(frozen=True, eq=False)
class Point:
    algorithm: str
    departures: Departures
    strain: float = 0  # the logarithm of its ratio to the default's, as far as it is known

    @cached_property
    def steps(self) -> dict[Hashable, float]:
        return {step: size for each in self.departures.items() for step, size in _steps(*each)}


@lru_cache(4096, typed=True)
def _steps(name: str, value: bool | float | str) -> list[tuple[Hashable, float]]:
    """A count that is four times its default has also taken the steps to twice."""
    size = _DETAIL if is_detail(name) else 1
    if isinstance(value, float):
        rungs = range(1, max(round(2 * abs(math.log2(value))), 1) + 1)
        return [((name, value > 1, rung), size * rung**-0.5) for rung in rungs]
    return [((name, value), size * 1.3)] if name != ALGORITHM else []


@dataclass
class Experience:
    """What one task's trials have shown: the logarithm of each score, by its fingerprint."""

    outcomes: dict[str, tuple[Point, float]] = field(default_factory=dict)

    def add(self, fingerprint: str, point: Point, score: float) -> None:
        self.outcomes[fingerprint] = point, math.log(score)

    def telling(self, count: int) -> tuple[list[Point], np.ndarray]:
        """Some of the trials, and their losses against the default: the best, and the latest."""
        every = list(self.outcomes.values())
        origin = next((value for point, value in every if not point.departures), 0)
        best = sorted(every, key=lambda outcome: outcome[1])[: count // 2]
        chosen = list(dict([*best, *reversed(every)]).items())[:count]
        losses = np.array([value - origin for _, value in chosen])
        bent = _BAD * np.log1p(np.maximum(losses, 0) / _BAD)
        return [point for point, _ in chosen], np.minimum(losses, bent)


def likeness(distance: float) -> float:
    """How much of what holds for one task should hold for another, so far from it."""
    return 0.8 * math.exp(-distance / 2)


def expected_gains(
    points: Sequence[Point], own: Experience, others: Sequence[tuple[float, Experience]]
) -> np.ndarray:
    """By what fraction each point should improve on the best. Others come with their likeness."""
    groups = [own.telling(_OWN_TRIALS), *(each.telling(_OTHERS_TRIALS) for _, each in others)]
    known = [point for each, _ in groups for point in each]
    tasks = np.array([g for g, (each, _) in enumerate(groups) for _ in each] + [0] * len(points))
    alike = np.array([1, *(like for like, _ in others)])[tasks]
    prior, variance, covariance = _prior([*known, *points], len(known), tasks, alike)

    n, losses = len(known), np.concatenate([each for _, each in groups])
    weights = covariance @ np.linalg.inv(covariance[:n] + _NOISE**2 * np.eye(n))
    mean = prior + weights @ (losses - prior[:n])
    spread = np.sqrt(np.maximum(variance - (weights * covariance).sum(axis=1), 1e-8))[n:]
    # The best as the model sees it, so that one lucky time does not set the bar.
    z = (min(mean[: len(groups[0][0])], default=0) - mean[n:]) / spread
    below = np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in z])
    return np.asarray(spread * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)))


def _prior(
    points: Sequence[Point], n: int, tasks: np.ndarray, alike: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's mean and variance, and its covariance with each of the first `n`."""
    columns = {key: c for c, key in enumerate({key: None for p in points for key in p.steps})}
    steps = np.zeros((len(points), len(columns)))
    for row, point in zip(steps, points, strict=True):
        row[[columns[key] for key in point.steps]] = list(point.steps.values())
    algorithms = np.unique([point.algorithm for point in points], return_inverse=True)[1]
    switched = np.array([ALGORITHM in point.departures for point in points])
    strains = np.array([point.strain for point in points])

    length, shared = (steps**2).sum(axis=1), steps @ steps[:n].T
    same_task, same_algorithm = tasks[:, None] == tasks[:n], algorithms[:, None] == algorithms[:n]
    kinship = np.where(same_task, 1, alike[:, None] * alike[:n])
    nearness = np.exp((2 * shared - length[:, None] - length[:n]) / _REACH)
    covariance = (
        _STEP_SPREAD**2 * kinship * shared * (1 + same_algorithm) / 2
        # Which algorithm wins carries over only between tasks that are very much alike.
        + _ALGORITHM_SPREAD**2 * kinship**3 * same_algorithm * switched[:, None] * switched[:n]
        + _INTERPLAY**2 * same_task * same_algorithm * nearness
    )
    mean = _STEP_COST * length + _ALGORITHM_COST * switched + _STRAIN_COST * strains
    variance = _STEP_SPREAD**2 * length + _ALGORITHM_SPREAD**2 * switched + _INTERPLAY**2
    return mean, variance, covariance
