"""The tuning of one task: its search, its leaders, and whether it deserves more trials."""

import math
import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property

from tilewright.compiler.kin import machine_of
from tilewright.compiler.single import Compiled
from tilewright.database.records import Machine, Record, winner
from tilewright.settings import Settings
from tilewright.tasks import Task
from tilewright.tuner.budget import Budget, promise
from tilewright.tuner.measure import Bench
from tilewright.tuner.peaks import Peaks
from tilewright.tuner.roofline import NEAR_ROOFLINE, fewest_flops, least_seconds
from tilewright.tuner.search import Search

AT_ROOFLINE, EXHAUSTED, CONVERGED = "at the roofline", "with no new schedule", "no longer improving"
_COMPILING = 0.1  # seconds that a typical trial costs before it is measured
_LEADERS = 16
_DEFENCE = 16  # trials after which a leader is timed yet again


@dataclass(eq=False)
class Contest:
    task: Task
    search: Search
    bench: Bench
    records: list[Record]  # the best few that worked, best first
    default_score: float | None = None  # once it is known, the default is the pacer
    pacer: Compiled | None = None  # what candidates take turns with; at first, the baseline
    kernels: dict[str, Compiled] = field(default_factory=dict)  # of those records, by fingerprint
    ending: str | None = None  # why it gets no more trials
    trials: int = 0  # in this run
    gauged_seconds: float = 0  # of its latest leader
    costs: list[float] = field(default_factory=list)
    _defended: dict[str, int] = field(default_factory=dict)  # after how many trials, by record

    @property
    def machine(self) -> Machine:
        return machine_of(self.bench.settings)

    @property
    def best_score(self) -> float:
        return (self.records[0].score if self.records else None) or math.inf

    @property
    def best_seconds(self) -> float | None:
        """On a typical one of the machines that timed it. Candidates are ranked by score alone."""
        best = winner(self.records)
        if best is None or best.score is None:
            return None
        return best.score * statistics.median(r.baseline_seconds or 0 for r in self.records)

    @property
    def priority(self) -> tuple[bool, float]:
        """A task that was never measured comes first, the largest of them before the others."""
        task, search = self.task, self.search
        if not search.seen:
            return True, task.flops * task.calls
        cost = statistics.median(self.costs[-5:] or [0]) + _COMPILING
        seconds = (self.best_seconds or 0) * task.calls
        return False, promise(seconds, len(search.seen), search.since_progress, cost)

    def has_converged(self, budget: Budget) -> bool:
        fruitless = self.search.since_progress
        return (fruitless if budget.remembers else min(fruitless, self.trials)) >= budget.patience

    def hold_against(self, peaks: Peaks) -> None:
        """It ends at the roofline, and opens again if the peaks prove to be higher."""
        if self.ending in (None, AT_ROOFLINE) and self.gauged_seconds:
            self.ending = AT_ROOFLINE if self._is_at_roofline(self.gauged_seconds, peaks) else None

    def _is_at_roofline(self, seconds: float, peaks: Peaks) -> bool:
        """A free dimension has other sizes, at which there may be more to gain."""
        lightest = min(record.weight_bytes for record in self.records) if self.records else 0
        cold_bytes = self.bench.cold * min(lightest, self.task.constant_bytes)
        least = least_seconds(self._fewest_flops, cold_bytes, peaks)
        return not self.task.func.symbols and seconds <= NEAR_ROOFLINE * least

    def call_leader(self) -> Record | None:
        """The leader, if it is due to be timed again: once when it is new, then now and again."""
        if len(self.records) < 2 or self.records[0].fingerprint == self.search.default.fingerprint:
            return None
        leader = self.records[0]
        if self.trials - self._defended.get(leader.id, -_DEFENCE) < _DEFENCE:
            return None
        self._defended[leader.id] = self.trials
        return leader

    @property
    def pacer_settings(self) -> Settings:
        settings = self.bench.settings
        return settings if self.default_score else replace(settings, math="strict")

    def keep(self, record: Record, kernel: Compiled | None) -> None:
        """A new record, or a new score for an old one."""
        others = [other for other in self.records if other.id != record.id]
        worked = [record] * (record.score is not None)
        self.records = sorted([*others, *worked], key=lambda r: r.score or 0)[:_LEADERS]
        self.kernels |= {record.fingerprint: kernel} if kernel and worked else {}
        if worked and record.fingerprint == self.search.default.fingerprint:
            self.default_score, self.pacer = record.score, kernel
        wanted = {self.search.default.fingerprint, *(r.fingerprint for r in self.records)}
        self.kernels = {key: each for key, each in self.kernels.items() if key in wanted}

    @cached_property
    def _fewest_flops(self) -> int:
        return fewest_flops(self.task, self.bench.settings)
