"""Runs trials. A machine either compiles a batch on all its cores, or measures one kernel."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tilewright.compiler.single import Compiled
from tilewright.database.records import Record, winner
from tilewright.errors import TilewrightError
from tilewright.schedule.knobs import sampled
from tilewright.tuner.budget import Budget, promise
from tilewright.tuner.fleet import Errand, Fleet
from tilewright.tuner.measure import Bench, Timing, compile_candidate, measure
from tilewright.tuner.search import Candidate, Search
from tilewright.tuner.workers import Failure

COMPILE_TIMEOUT = 120.0
MEASURE_TIMEOUT = 20.0  # and more for a large kernel
_JOBS_PER_WORKER = 3
_COMPILING = 0.2  # seconds that a typical trial costs before it is measured
_SLOWEST_FLOPS = 2e8  # the evaluator's, on a busy machine


@dataclass(eq=False)
class Contest:
    """The tuning of one task."""

    search: Search
    bench: Bench
    records: list[Record]  # the best few that worked, best first
    baseline: Compiled | None = None
    is_open: bool = True
    costs: list[float] = field(default_factory=list)

    @property
    def best_score(self) -> float:
        return (self.records[0].score if self.records else None) or float("inf")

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
        task, search = self.search.task, self.search
        if not search.seen:
            return True, task.flops * task.calls
        cost = statistics.median(self.costs[-5:] or [0]) + _COMPILING
        seconds = (self.best_seconds or 0) * task.calls
        return False, promise(seconds, len(search.seen), search.since_progress, cost)

    def keep(self, record: Record) -> None:
        if record.score is not None:
            self.records = sorted([*self.records, record], key=lambda r: r.score or 0)[:16]


@dataclass(eq=False)
class _Trial:
    contest: Contest
    candidate: Candidate
    kernel: Compiled | None = None
    measured_from: float | None = None


class Trials:
    def __init__(self, fleet: Fleet, contests: Sequence[Contest], budget: Budget) -> None:
        self._fleet, self._contests, self._budget = fleet, contests, budget
        self._allowed = budget.trials - budget.used
        self._compiling: dict[Errand, tuple[list[Contest], list[_Trial]]] = {}
        self._compiled: list[_Trial] = []
        self._measuring: dict[Errand, _Trial] = {}

    def run(self) -> Iterator[Record]:
        """Each trial as it ends, until the budget is spent or nothing is left to try."""
        while not self._budget.is_spent:
            # A cluster may have no room for a while, with nothing under way.
            while (room := self._fleet.room()) and (errand := self._next_errand(room)):
                self._fleet.start(errand)
            if room and not (self._compiling or self._measuring):
                return
            for errand, results in self._fleet.collect():
                if errand in self._measuring:
                    yield self._conclude(self._measuring.pop(errand), *results)
                else:
                    yield from self._take_kernels(*self._compiling.pop(errand), results)

    def _next_errand(self, room: int) -> Errand | None:
        if self._compiled:
            return self._measure(self._compiled.pop(0))
        batch = self._draw(_JOBS_PER_WORKER * room)
        return self._compile(batch) if batch else None

    def _draw(self, size: int) -> list[_Trial]:
        batch: list[_Trial] = []
        while len(batch) < min(size, self._allowed):
            open_contests = (contest for contest in self._contests if contest.is_open)
            contest = max(open_contests, key=lambda c: c.priority, default=None)
            if contest is None:
                break
            search = contest.search
            if search.since_progress < self._budget.patience and (candidate := search.ask()):
                batch.append(_Trial(contest, candidate))
            else:
                contest.is_open = False
        self._allowed -= len(batch)
        return batch

    def _compile(self, batch: list[_Trial]) -> Errand:
        """With the baselines that are still missing."""
        new = [c for c in dict.fromkeys(trial.contest for trial in batch) if c.baseline is None]
        jobs = [
            partial(compile_candidate, c.bench.func, replace(c.bench.settings, math="strict"), {})
            for c in new
        ]
        for trial in batch:
            bench, knobs = trial.contest.bench, trial.candidate.knobs
            jobs.append(partial(compile_candidate, bench.func, bench.settings, knobs))
        errand = Errand(jobs, COMPILE_TIMEOUT)
        self._compiling[errand] = new, batch
        return errand

    def _take_kernels(
        self, new: list[Contest], batch: list[_Trial], kernels: list[Any]
    ) -> Iterator[Record]:
        for contest, kernel in zip(new, kernels, strict=False):
            if isinstance(kernel, Failure):
                raise TilewrightError(
                    f"The default schedule of {contest.search.task.name} does not compile: "
                    f"{kernel.detail}. This is a fault in Tilewright; please report it."
                )
            contest.baseline = kernel
        for trial, kernel in zip(batch, kernels[len(new) :], strict=True):
            if isinstance(kernel, Failure):
                yield self._conclude(trial, Failure("compile", kernel.detail))
            else:
                self._compiled.append(replace(trial, kernel=kernel))

    def _measure(self, trial: _Trial) -> Errand:
        contest, trial.measured_from = trial.contest, time.monotonic()
        assert contest.baseline is not None and trial.kernel is not None
        job = partial(measure, contest.bench, contest.baseline, trial.kernel, contest.best_score)
        flops = sum(each for (each,) in sampled(contest.bench.func.flops))
        errand = Errand([job], MEASURE_TIMEOUT + flops / _SLOWEST_FLOPS)
        self._measuring[errand] = trial
        return errand

    def _conclude(self, trial: _Trial, result: Timing | Failure) -> Record:
        contest, candidate, task = trial.contest, trial.candidate, trial.contest.search.task
        schedule = candidate.knobs, candidate.fingerprint, candidate.space.is_strict
        weight_bytes = trial.kernel.weight_bytes if trial.kernel else 0
        record = Record(task.key, task.rule.name, task.rule.version, *schedule, weight_bytes)
        record = _judged(record, result)
        contest.search.tell(candidate, record.score)
        contest.keep(record)
        if trial.measured_from:
            contest.costs = [*contest.costs[-4:], time.monotonic() - trial.measured_from]
        self._budget.used += 1
        return record


def _judged(record: Record, result: Timing | Failure) -> Record:
    if isinstance(result, Failure):
        return replace(record, score=None, failure=result.reason, detail=result.detail)
    base = result.baseline_seconds
    return replace(
        record,
        seconds=base * result.score,
        baseline_seconds=base,
        score=result.score,
        error=result.error,
    )
