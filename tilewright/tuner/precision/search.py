"""Searches for the fastest plan within a budget, and for a few more on either side of it.

Estimates only propose plans. Half of the samples choose among real builds, and the other half
confirms the choice. Every plan is held to the same margin on both.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.bench.error import Metric, error_on
from tilewright.bench.samples import Given, Samples
from tilewright.bench.timing import SIGNIFICANT
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.errors import TilewrightError
from tilewright.runtime.model import Model
from tilewright.tuner.precision.knapsack import Moves

_FEWEST_SAMPLES = 8
_USUAL_BUDGETS = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1)  # the curve has a point for each
_AIM = 0.9  # of a budget, which leaves room for fresh inputs to differ from the samples
_ROOM = 0.98  # of the budget, since tuned schedules round a little differently
_BISECTIONS = 3
_BACKING_OFF = 0.8  # a plan that fails is followed by one with at most this share of its error


class Errors(NamedTuple):
    choosing: float  # on the samples that choose
    promised: float  # the smallest budget that the plan meets on both halves, margin included


def errors_of(model: Model, samples: Samples, metric: Metric | None) -> Errors:
    choosing, held_out = (error_on(model, samples, half, metric) for half in halves(samples))
    return Errors(choosing.value, max(choosing.value / _AIM, held_out.bound))


@dataclass
class PlanSearch:
    compilation: Compilation
    moves: Moves
    samples: Samples
    metric: Metric | None
    seconds: float  # of the float32 build
    errors: dict[int, Errors] = field(default_factory=lambda: {0: Errors(0, 0)})  # by moves

    def run(self, budget: float) -> tuple[int, list[int]]:
        """Return the number of moves for the budget, and the numbers for the curve's points."""
        moves, budget = self.moves, _ROOM * budget
        aims = (_AIM * each for each in (*_USUAL_BUDGETS, math.inf))
        others = self._spaced([moves.within(aim) for aim in aims])
        for count in {*others, *([] if self.metric else [moves.within(_AIM * budget)])}:
            self._measure(count)
        chosen = self._confirmed(self._bisected(_AIM * budget), budget)
        chosen = max([chosen, *(n for n in others if self.errors[n].promised <= budget)])
        return chosen, sorted({0, chosen, *(n for n in others if self._is_apart(n, chosen))})

    def _is_apart(self, first: int, second: int) -> bool:
        """Return whether two plans should differ in time by more than noise."""
        times = sorted(self.seconds - self.moves.savings[n] for n in (first, second))
        return times[0] * SIGNIFICANT < times[1]

    def _spaced(self, counts: list[int]) -> list[int]:
        kept = [0]
        for count in counts:
            kept += [count] * self._is_apart(kept[-1], count)
        return kept[1:]

    def _measure(self, count: int) -> Errors:
        if count not in self.errors:
            narrow = self.compilation.narrowed(Precision(self.moves.plan(count)))
            model = narrow.build({}, portable=False)
            self.errors[count] = errors_of(model, self.samples, self.metric)
        return self.errors[count]

    def _bisected(self, aim: float) -> int:
        """Return the most moves that stay within an aim on the choosing samples."""
        high = min(
            (n for n, both in self.errors.items() if both.choosing > aim),
            default=len(self.moves) + 1,
        )
        low = max(n for n in self.errors if n < high)
        for _ in range(_BISECTIONS):
            if not self._is_apart(low, high - 1):
                break
            middle = (low + high) // 2
            low, high = (middle, high) if self._measure(middle).choosing <= aim else (low, middle)
        return low

    def _confirmed(self, count: int, budget: float) -> int:
        while (error := self._measure(count).promised) > budget:
            estimate = self.moves.errors[count] * min(budget / error, _BACKING_OFF)
            count = min(self.moves.within(estimate), count * 9 // 10)
        return count


def enough_samples(given: Given, compilation: Compilation) -> Samples:
    """Return the samples with the strict build's outputs, unless they are too few for a plan."""
    samples = Samples(given, compilation.strict().build({}), compilation.module.reading)
    if len(samples) < _FEWEST_SAMPLES:
        with samples:
            raise TilewrightError(
                f"A plan needs at least {_FEWEST_SAMPLES} different samples, half to choose it and "
                f"half to confirm it, and there are {len(samples)}. 24 or more are better. Give a "
                "folder of .npz files, or one .npz that stacks them along the first axis."
            )
    return samples


def halves(samples: Samples) -> tuple[range, range]:
    """Return the samples that choose a plan, and those that are held out to confirm it."""
    return range(0, len(samples), 2), range(1, len(samples), 2)
