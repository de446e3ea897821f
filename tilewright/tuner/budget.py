"""Decides how much tuning is allowed, and which tasks get it next."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral, Real

from tilewright.base.deadline import stopping_after
from tilewright.base.units import format_duration, parse_duration
from tilewright.errors import TilewrightError

DEFAULT_TRIALS = 500  # for a whole model, when neither trials nor a time is given
# Added to every task's counts, so that its first few trials do not swing its priority too far.
_PRIOR_TRIALS, _PRIOR_MISSES = 4, 6
# Work is planned to end at the time limit. What overruns it by these seconds, or by this share of
# it if that is more, is abandoned. That leaves room to end within ten seconds or a tenth.
_OVERRUN, _OVERRUN_SHARE = 4.0, 0.04


@dataclass
class Budget:
    trials: float
    seconds: float
    patience: float = 128  # trials without progress, after which a task has converged
    counts_earlier_runs: bool = False  # whether stored trials count toward that patience
    used: int = 0
    start: float = field(default_factory=time.monotonic)
    reserved: float = 0  # seconds that the search leaves for what follows it
    _latest_end: float = math.inf  # that of the budget which this one is a part of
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

    def part(self, parts: int, trials: float | None = None) -> "Budget":
        """Return an unused budget that starts now, with one of equal parts of the time left."""
        limits = trials or self.trials, max(self.time_left, 0) / parts
        return Budget(*limits, self.patience, self.counts_earlier_runs, _latest_end=self._end)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def time_left(self) -> float:
        return self.seconds - self.elapsed

    @property
    def is_spent(self) -> bool:
        return self.used >= self.trials or self.time_left <= self.reserved

    @property
    def share_spent(self) -> float:
        """Return how much of the search is over, from 0 to 1."""
        searched = self.elapsed - self._search_began[0]
        by_time = searched / (searched + max(self.time_left - self.reserved, 1e-9))
        return min(max(self.used / self.trials, by_time), 1)

    def share_of_limit(self, share: float) -> float:
        """Return a share of the time limit in seconds, or 0 if there is no limit."""
        return share * self.seconds if self.seconds < math.inf else 0

    def allows(self, seconds: float) -> bool:
        """Return whether work that should take so long is likely to end before it is abandoned."""
        return seconds < min(self.time_left + _OVERRUN / 2, self._end - time.monotonic())

    def enforced(self) -> contextlib.AbstractContextManager[None]:
        """Abandon a block if it overruns the time limit, and go on after it."""
        return stopping_after(self._end - time.monotonic())

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Fail if a model's import and passes overrun the time limit."""
        with self.enforced():
            yield
            return
        raise TilewrightError(
            f"The time, {format_duration(self.seconds)}, ran out while the model was being "
            "imported, so nothing was tuned. Give more time."
        )

    @property
    def _end(self) -> float:
        overrun = max(_OVERRUN, _OVERRUN_SHARE * self.seconds)
        return min(self.start + self.seconds + overrun, self._latest_end)

    def begin_search(self) -> None:
        """Judge the pace of trials from now on, since planning may have taken long before."""
        self._search_began = self.elapsed, self.used

    @property
    def trial_seconds(self) -> float | None:
        """Return how long a trial of this search takes on average, if one has been made."""
        seconds, made = self.elapsed - self._search_began[0], self.used - self._search_began[1]
        return seconds / made if made else None

    @property
    def search_time_left(self) -> float:
        by_trials = (self.trials - self.used) * pace if (pace := self.trial_seconds) else math.inf
        return max(min(by_trials, self.time_left - self.reserved), 0)


def expected_saving(seconds_in_model: float, trials: int, since_progress: int) -> float:
    """Return a number proportional to the time that one more trial of a task should save.

    Gains shrink as a task is searched, and faster while it fails to improve.
    """
    return seconds_in_model / ((trials + _PRIOR_TRIALS) * (since_progress + _PRIOR_MISSES))
