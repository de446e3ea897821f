"""Decides how much tuning is allowed, and which tasks get it next."""

import math
import time
from dataclasses import dataclass, field
from numbers import Integral, Real

from tilewright.base.units import parse_duration
from tilewright.errors import TilewrightError

DEFAULT_TRIALS = 500  # for a whole model, when neither trials nor a time is given
# Added to every task's counts, so that its first few trials do not swing its priority too far.
_PRIOR_TRIALS, _PRIOR_MISSES = 4, 6


@dataclass
class Budget:
    trials: float
    seconds: float
    patience: float = 128  # trials without progress, after which a task has converged
    counts_earlier_runs: bool = False  # whether stored trials count toward that patience
    used: int = 0
    start: float = field(default_factory=time.monotonic)
    _search_began: tuple[float, int] = (0, 0)  # the seconds and the trials that went before it

    @staticmethod
    def of(trials: int | None, duration: float | str | None) -> "Budget":
        """Return a budget. With only a time, trials are unlimited; with both, either ends it."""
        seconds = parse_duration(duration) if isinstance(duration, str) else duration
        if trials is not None and not (isinstance(trials, Integral) and trials > 0):
            raise TilewrightError(f"trials is {trials!r}. Give a whole number above zero.")
        if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
            raise TilewrightError(f"time is {duration!r}. Give seconds above zero, or say 20m.")
        return Budget(trials or (math.inf if seconds else DEFAULT_TRIALS), seconds or math.inf)

    def renewed(self, parts: int = 1) -> "Budget":
        """Return an unused budget that starts now, with this one's limits divided by `parts`."""
        trials = self.trials if math.isinf(self.trials) else math.ceil(self.trials / parts)
        return Budget(trials, self.seconds / parts, self.patience, self.counts_earlier_runs)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def is_spent(self) -> bool:
        return self.used >= self.trials or self.elapsed >= self.seconds

    def begin_search(self) -> None:
        """Judge the pace of trials from now on, since planning may have taken long before."""
        self._search_began = self.elapsed, self.used

    @property
    def seconds_left(self) -> float:
        seconds, made = self.elapsed - self._search_began[0], self.used - self._search_began[1]
        by_trials = (self.trials - self.used) * seconds / made if made else math.inf
        return max(min(by_trials, self.seconds - self.elapsed), 0)


def expected_saving(seconds_in_model: float, trials: int, since_progress: int) -> float:
    """Return a number proportional to the time that one more trial of a task should save.

    Gains shrink as a task is searched, and faster while it fails to improve.
    """
    return seconds_in_model / ((trials + _PRIOR_TRIALS) * (since_progress + _PRIOR_MISSES))
