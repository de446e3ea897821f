"""The cost model: a Gaussian process over departures from the defaults.

It is fitted afresh to a task's own trials and to those of similar tasks. With none, it expects each
departure to cost a little, and is unsure by how much.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilewright.schedule.departures import Departures
from tilewright.schedule.knobs import ALGORITHM

P = dict(
    cost=0.01,
    step=0.03,
    value=1.3,
    alg=0.12,
    algcost=0.08,
    inter=0.03,
    reach=6,
    noise=0.012,
    other=0.5,
    bend=0.1,
    rung=2,
    like=0.8,
    far=3,
    decay=1,
)


@dataclass(frozen=True, eq=False)
class Point:
    algorithm: str
    departures: Departures

    @cached_property
    def steps(self) -> dict[Hashable, float]:
        return dict(_steps(self.departures))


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
        # How bad the bad ones are is of little interest.
        bent = P["bend"] * np.log1p(np.maximum(losses, 0) / P["bend"])
        return [point for point, _ in chosen], np.minimum(losses, bent)


def _steps(departures: Departures) -> Iterator[tuple[Hashable, float]]:
    """A count that is four times its default has also taken the steps to twice."""
    for name, value in departures.items():
        if isinstance(value, float):
            rungs = max(round(P["rung"] * abs(math.log2(value))), 1)
            yield from (
                ((name, value > 1, rung), (1 + rung) ** -(1 - P["decay"])) for rung in range(rungs)
            )
        elif name != ALGORITHM:
            yield (name, value), P["value"]


def likeness(distance: float) -> float:
    """How much of what holds for one task should hold for another, so far from it."""
    return P["like"] * math.exp(-distance / P["far"])


def expected_gains(
    points: Sequence[Point], own: Experience, others: Sequence[tuple[float, Experience]]
) -> np.ndarray:
    """By what fraction each point should improve on the best. Others come with their likeness."""
    groups = [own.telling(96), *(experience.telling(32) for _, experience in others)]
    known = [point for each, _ in groups for point in each]
    losses = np.concatenate([each for _, each in groups])
    every, n = [*known, *points], len(known)
    task = np.array([g for g, (each, _) in enumerate(groups) for _ in each] + [0] * len(points))
    akin = np.array([1, *(like for like, _ in others)])[task]
    algorithm = np.unique([point.algorithm for point in every], return_inverse=True)[1]
    columns: dict[Hashable, int] = {}
    cells = [
        (i, columns.setdefault(k, len(columns)), v)
        for i, p in enumerate(every)
        for k, v in p.steps.items()
    ]
    steps = np.zeros((len(every), len(columns)))
    for row, column, value in cells:
        steps[row, column] = value
    switched = np.array([ALGORITHM in point.departures for point in every])
    length = (steps**2).sum(axis=1)
    shared = steps @ steps[:n].T
    same_task, same_algorithm = task[:, None] == task[:n], algorithm[:, None] == algorithm[:n]
    kinship = np.where(same_task, 1, akin[:, None] * akin[:n])
    apart = length[:, None] + length[:n] - 2 * shared
    covariance = kinship * (
        P["step"] ** 2 * shared * np.where(same_algorithm, 1, P["other"])
        + P["alg"] ** 2 * same_algorithm * switched[:, None] * switched[:n]
    ) + P["inter"] ** 2 * same_task * same_algorithm * np.exp(-apart / P["reach"])
    variance = P["step"] ** 2 * length + P["alg"] ** 2 * switched + P["inter"] ** 2
    prior = P["cost"] * length + P["algcost"] * switched
    inverse = np.linalg.inv(covariance[:n] + P["noise"] ** 2 * np.eye(n))
    mean = prior + covariance @ (inverse @ (losses - prior[:n]))
    spread = np.sqrt(np.maximum(variance - ((covariance @ inverse) * covariance).sum(axis=1), 1e-8))
    best = min(mean[: len(groups[0][0])], default=0)
    z = (best - mean[n:]) / spread[n:]
    below = np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in z])
    return np.asarray(spread[n:] * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)))
