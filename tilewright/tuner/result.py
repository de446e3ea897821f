"""Defines what `tune` returns. Its fields are the keys of `tune --json`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TuneResult:
    tasks: int
    trials: int  # measured by this run
    failed: int
    seconds: float
    default_ms: float  # the whole model, in float32 and with default schedules
    tuned_ms: float
    kernels_ms: float = 0  # the sum of the best kernels' times, each timed alone in its trial
    timed: bool = False  # if not, the two times above are only sums of kernels
    # The rest describe the plans, if there was an error budget.
    measure: str | None = None
    error: float | None = None  # of the chosen plan, margin included
    plan_ms: float | None = None  # the chosen plan, with default schedules
    complete: bool = True  # if not, time ran out before all layers and plans were measured
    curve: list[dict[str, float]] = field(default_factory=list)  # each plan's errors and ms
