"""Searches for the fastest plan within a budget, and for a few more on either side of it.

Estimates only propose plans. Each proposal is built and measured, with its margin.
"""

import math
from dataclasses import dataclass

from tilewright.bench.timing import SIGNIFICANT
from tilewright.database.measurements import MeasuredPlan
from tilewright.database.plans import INFINITE
from tilewright.tuner.precision.candidates import Candidates
from tilewright.tuner.precision.knapsack import Moves

_USUAL_ERRORS = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1)  # in `l2`; the curve has a point near each
_ROOM = 0.98  # of the budget, since tuned schedules round a little differently
_AIM = 0.9  # of an error, since estimates are rough
_GUESSES, _MOST_STEPS = 3, 7  # the first plans are interpolated, and the rest bisect
# Each stage leaves the time to measure so many plans, and this share of the limit for trials.
_AFTER_BUDGET, _AFTER_CURVE = (0, 0.08), (3, 0.3)


@dataclass
class PlanSearch:
    candidates: Candidates
    moves: Moves

    def for_budget(self, budget: float) -> bool:
        """Measure plans until no faster one can be within a budget. Return whether it got there."""
        if (exact := self.candidates.find({})) and self.candidates.error(exact).bound > budget:
            return True  # not even a plan that changes nothing could be shown to meet it
        budget *= _ROOM
        for step in range(_MOST_STEPS):
            low, high = self._bracket(budget)
            if not (apart := [n for n in range(low + 1, high) if self._is_apart(low, n)]):
                break
            if step and not self.candidates.leaves_time(_AFTER_BUDGET):
                return False
            self.candidates.tuning.show("searching for the plan", step)
            count = self._guess(budget) if step < _GUESSES else (apart[0] + apart[-1]) // 2
            self.candidates.add(self.moves.plan(min(max(count, apart[0]), apart[-1])))
        return True

    def for_curve(self) -> bool:
        """Measure the plans for some usual errors. Return whether there was time for all."""
        counts, wanted = list(self._known()), list[int]()
        for count in (self.moves.within(_AIM * error) for error in (*_USUAL_ERRORS, math.inf)):
            wanted += [count] * all(self._is_apart(count, n) for n in (0, *counts, *wanted))
        for done, count in enumerate(wanted):
            if not self.candidates.leaves_time(_AFTER_CURVE):
                return False
            self.candidates.tuning.show("measuring plans for other budgets", done, len(wanted))
            self.candidates.add(self.moves.plan(count))
        return True

    def _known(self) -> dict[int, MeasuredPlan]:
        """Return the measured plans that consist of the first moves, by their number."""
        found = ((n, self.candidates.find(self.moves.plan(n))) for n in range(len(self.moves) + 1))
        return {count: known for count, known in found if known}

    def _bracket(self, budget: float) -> tuple[int, int]:
        """Return the most moves that are known to be within a budget, and the fewest beyond it."""
        bounds = {n: self.candidates.error(known).bound for n, known in self._known().items() if n}
        high = min((n for n in bounds if bounds[n] > budget), default=len(self.moves) + 1)
        return max((n for n in bounds if n < high), default=0), high

    def _guess(self, budget: float) -> int:
        """Return the moves that should just meet a budget, going by the nearest measured plan."""
        pairs = []
        for known in self.candidates.measured:
            estimate = self.moves.error_of(self.candidates.plan_of(known.variants))
            estimate = known.errors["l2"][0] if estimate is None else estimate
            error = self.candidates.error(known)
            if known.variants and error.value and error.bound < INFINITE:
                pairs.append((budget / error.bound, estimate))
        if not (pairs and budget):
            return len(self.moves) // 2
        room, estimate = min(pairs, key=lambda pair: abs(math.log(pair[0])))
        power = 1 / 2 if self.candidates.measure == "cosine" else 1
        return self.moves.within(_ROOM * estimate * room**power)

    def _is_apart(self, first: int, second: int) -> bool:
        """Return whether two plans should differ in time by more than noise."""
        times = sorted(1 - self.moves.savings[n] for n in (first, second))
        return times[0] * SIGNIFICANT < times[1]
