"""How much tuning is allowed, and which tasks get it next."""

import math
import time
from dataclasses import dataclass, field
from numbers import Integral, Real

from tilewright.errors import TilewrightError
from tilewright.units import parse_duration

DEFAULT_TRIALS = 500


@dataclass
class Budget:
    trials: float
    seconds: float
    patience: float = 128  # a task has converged after so many trials without progress
    remembers: bool = False  # whether those of earlier runs count
    used: int = 0
    start: float = field(default_factory=time.monotonic)

    @staticmethod
    def of(trials: int | None, duration: float | str | None) -> "Budget":
        """With only a time, trials are unlimited. With both, the first to run out ends the run."""
        seconds = parse_duration(duration) if isinstance(duration, str) else duration
        if trials is not None and not (isinstance(trials, Integral) and trials > 0):
            raise TilewrightError(f"trials is {trials!r}. Give a whole number above zero.")
        if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
            raise TilewrightError(f"time is {duration!r}. Give seconds above zero, or say 20m.")
        return Budget(trials or (math.inf if seconds else DEFAULT_TRIALS), seconds or math.inf)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def is_spent(self) -> bool:
        return self.used >= self.trials or self.elapsed >= self.seconds

    @property
    def seconds_left(self) -> float:
        by_trials = (self.trials - self.used) * self.elapsed / self.used if self.used else math.inf
        return max(min(by_trials, self.seconds - self.elapsed), 0)


def promise(seconds_in_model: float, trials: int, since_progress: int, trial_cost: float) -> float:
    """What one more trial of a task should save for each second that it costs, up to a factor.

    Gains shrink as a task is searched, and faster while it fails to improve.
    """
    return seconds_in_model / ((trials + 4) * (since_progress + 6) * trial_cost)
