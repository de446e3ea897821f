"""Holds the state of one task's tuning: its search, its best records and its priority."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.backend.kernel import Kernel
from tilewright.backend.work import main_shapes
from tilewright.compiler.tasks.extraction import Task
from tilewright.database.records import Record, winner
from tilewright.ir.index import concrete
from tilewright.tuner.budget import Budget, expected_saving
from tilewright.tuner.measure.case import Case, likely_cases
from tilewright.tuner.search.descent import Search

EXHAUSTED, CONVERGED = "with no new schedule", "no longer improving"
COMPILING = 0.1  # seconds that a typical trial costs before it is measured
_USUAL_FLOPS, _USUAL_BYTES = 5e10, 1e10  # in a second, to guess at a kernel that was never timed
_RECORDS_KEPT = 16  # enough for a steady median of the baseline's time


@dataclass(eq=False)
class TaskState:
    task: Task
    search: Search
    records: list[Record]  # the best few that worked, best first
    default_score: float | None = None
    # Candidates are timed against this kernel: the default once it has a score, else the baseline.
    reference: Kernel | None = None
    ending: str | None = None  # why it gets no more trials
    share: float = 1  # the weight of its savings in its priority
    cases: Sequence[Case] = ()  # to time it on, in place of its likely sizes and drawn tables
    sampled_calls: float | None = None  # in a usual run of the samples, if any reach it
    trials: int = 0  # in this run
    failures: list[Record] = field(default_factory=list)  # in this run
    costs: list[float] = field(default_factory=list)  # the seconds of its latest measurements

    @property
    def calls(self) -> float:
        """Return how often a typical run calls the task."""
        return self.sampled_calls or self.task.calls

    @property
    def best_score(self) -> float:
        return (self.records[0].score if self.records else None) or math.inf

    @property
    def best_seconds(self) -> float | None:
        """Return the winner's seconds on the median machine among those that timed the task."""
        best = winner(self.records)
        if best is None or best.score is None:
            return None
        return best.score * statistics.median(r.baseline_seconds or 0 for r in self.records)

    @property
    def expected_seconds(self) -> float:
        """Return the winner's seconds, or a guess if there is none yet."""
        return self._guessed_seconds if self.best_seconds is None else self.best_seconds

    @cached_property
    def shapes(self) -> str:
        """Return the shapes of the task's largest inputs and its output, as it is timed."""
        func = self.task.func
        sizes = (self.cases or likely_cases(func))[0].dims(func)
        *inputs, output = (
            "x".join(map(str, concrete(s, sizes))) or "scalar" for s in main_shapes(func)
        )
        return f"{', '.join(inputs)} -> {output}"

    @cached_property
    def _guessed_seconds(self) -> float:
        return self.task.flops / _USUAL_FLOPS + self.task.constant_bytes / _USUAL_BYTES

    def priority(self, is_hurried: bool = False) -> tuple[float, float]:
        """Return the task's rank for the next trial.

        Unmeasured tasks lead, by share and by size, unless there is no time to measure them all.
        """
        task, search = self.task, self.search
        if not (search.seen or is_hurried):
            return self.share, task.flops * self.calls
        cost = statistics.median(self.costs or [0]) + COMPILING
        once = (self.best_seconds or 0) if search.seen else self._guessed_seconds
        seconds = once * self.calls * self.share
        return 0, expected_saving(seconds, len(search.seen), search.since_progress) / cost

    def has_converged(self, budget: Budget) -> bool:
        stale = self.search.since_progress
        return (stale if budget.counts_earlier_runs else min(stale, self.trials)) >= budget.patience

    def add(self, record: Record, kernel: Kernel | None) -> None:
        self.trials += 1
        if record.failure:
            return self.failures.append(record)
        self.records = sorted([*self.records, record], key=lambda r: r.score or 0)[:_RECORDS_KEPT]
        if record.fingerprint == self.search.default.fingerprint:
            self.default_score, self.reference = record.score, kernel
        return None
