"""Searches for the fastest plan within a budget, and for a few more on either side of it.

Estimates only propose plans. Half of the samples choose among real builds, and the other half,
which has no part in that, confirms the choice.
"""

import math
from dataclasses import dataclass, field

from tilewright.bench.error import Estimate, Metric, error_on
from tilewright.bench.samples import Given, Samples
from tilewright.bench.timing import SIGNIFICANT
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.errors import TilewrightError
from tilewright.tuner.precision.knapsack import Moves

_FEWEST_SAMPLES = 8
_USUAL_BUDGETS = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1)  # the curve has a point for each
_AIM = 0.9  # of a budget, which leaves room for fresh inputs to differ from the samples
_MARGIN = 2  # standard errors, by which the held-out error must stay below the budget
_BISECTIONS = 3
_BACKING_OFF = 0.8  # the most that the estimated error may keep of itself, in one step back


@dataclass
class PlanSearch:
    compilation: Compilation
    moves: Moves
    samples: Samples
    metric: Metric | None
    seconds: float  # of the float32 build
    # The errors on the choosing and on the held-out samples, by the number of moves.
    errors: dict[int, tuple[float, Estimate]] = field(default_factory=lambda: {0: (0, Estimate(0))})

    def run(self, budget: float) -> tuple[int, list[int]]:
        """Return the number of moves for the budget, and the numbers for the curve's points."""
        moves = self.moves
        aims = (_AIM * each for each in (*_USUAL_BUDGETS, math.inf))
        others = self._spaced([moves.within(aim) for aim in aims])
        for count in {*others, *([] if self.metric else [moves.within(_AIM * budget)])}:
            self._measure(count)
        chosen = self._confirmed(self._bisected(_AIM * budget), budget)
        # A faster point that meets the budget on only some samples would be picked by luck.
        fair = (n for n in others if n < chosen or self.errors[n][1].value > budget)
        return chosen, sorted({0, chosen, *(n for n in fair if self._is_apart(n, chosen))})

    def _is_apart(self, first: int, second: int) -> bool:
        """Return whether two plans should differ in time by more than noise."""
        times = sorted(self.seconds - self.moves.savings[n] for n in (first, second))
        return times[0] * SIGNIFICANT < times[1]

    def _spaced(self, counts: list[int]) -> list[int]:
        kept = [0]
        for count in counts:
            kept += [count] * self._is_apart(kept[-1], count)
        return kept[1:]

    def _measure(self, count: int) -> tuple[float, Estimate]:
        if count not in self.errors:
            model = self.compilation.narrowed(Precision(self.moves.plan(count))).build({})
            chosen, held_out = (
                error_on(model, self.samples, half, self.metric) for half in halves(self.samples)
            )
            self.errors[count] = chosen.value, held_out
        return self.errors[count]

    def _bisected(self, aim: float) -> int:
        """Return the most moves that stay within an aim on the choosing samples."""
        high = min(
            (n for n, both in self.errors.items() if both[0] > aim), default=len(self.moves) + 1
        )
        low = max(n for n in self.errors if n < high)
        for _ in range(_BISECTIONS):
            if not self._is_apart(low, high - 1):
                break
            middle = (low + high) // 2
            low, high = (middle, high) if self._measure(middle)[0] <= aim else (low, middle)
        return low

    def _held_out_bound(self, count: int) -> float:
        held_out = self._measure(count)[1]
        return held_out.value + _MARGIN * held_out.standard_error

    def _confirmed(self, count: int, budget: float) -> int:
        while (error := self._held_out_bound(count)) > budget:
            estimate = self.moves.errors[count] * min(budget / error, _BACKING_OFF)
            count = min(self.moves.within(estimate), count * 9 // 10)
        return count


def enough_samples(given: Given, compilation: Compilation) -> Samples:
    """Return the samples with the strict build's outputs, unless they are too few for a plan."""
    if len(samples := Samples(given, compilation.strict().build({}))) < _FEWEST_SAMPLES:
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
