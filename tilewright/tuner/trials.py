"""Runs trials: compiles on all cores, then measures while nothing else of ours runs."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.compiler.single import Compiled
from tilewright.database.records import Machine, Record, winner
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.schedule.knobs import Knobs
from tilewright.tuner.budget import promise
from tilewright.tuner.measure import Bench, Timing, compile_candidate, measure
from tilewright.tuner.search import Candidate, Search
from tilewright.tuner.workers import Failure, Workers

COMPILE_TIMEOUT = 120.0
MEASURE_TIMEOUT = 20.0  # and more for a large kernel
_SLOWEST_FLOPS = 2e8  # the evaluator's, on a busy machine
_TRIAL_SECONDS, _FINAL_SECONDS = 0.05, 0.25
_FINALISTS, _FINAL_MARGIN = 4, 1.04


@dataclass(eq=False)
class Contest:
    """The tuning of one task."""

    search: Search
    bench: Bench
    records: list[Record]  # the best few that worked, best first
    baseline: Compiled | None = None
    measured: int = 0  # in this run
    is_open: bool = True
    costs: list[float] = field(default_factory=list)

    @property
    def best_score(self) -> float:
        return (self.records[0].score if self.records else None) or float("inf")

    @property
    def best_seconds(self) -> float | None:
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
        cost = statistics.median(self.costs[-5:] or [0]) + 0.1
        seconds = (self.best_seconds or 0) * task.calls
        return False, promise(seconds, len(search.seen), search.since_progress, cost)

    def keep(self, *records: Record) -> None:
        by_id = {record.id: record for record in (*self.records, *records)}
        timed = (record for record in by_id.values() if record.score is not None)
        self.records = sorted(timed, key=lambda record: record.score or 0)[:16]


class Trials:
    def __init__(self, workers: Workers, database: Database, machine: Machine) -> None:
        self.workers, self.database, self.machine = workers, database, machine

    def run(self, batch: Sequence[tuple[Contest, Candidate]]) -> Iterator[Record]:
        """Each record is committed before it is yielded."""
        self._compile_baselines([contest for contest, _ in batch])
        kernels = self._compile([(contest, candidate.knobs) for contest, candidate in batch])
        for (contest, candidate), kernel in zip(batch, kernels, strict=True):
            start, task = time.monotonic(), contest.search.task
            rule, knobs, strict = task.rule, candidate.knobs, candidate.space.is_strict
            record = Record(task.key, rule.name, rule.version, knobs, candidate.fingerprint, strict)
            if isinstance(kernel, Failure):
                record = _judged(record, Failure("compile", kernel.detail))
            else:
                (result,) = self._measure(contest, [kernel], _TRIAL_SECONDS, contest.best_score)
                record = _judged(replace(record, weight_bytes=kernel.weight_bytes), result)
            self.database.add(self.machine, record)
            contest.search.tell(candidate, record.score)
            contest.keep(record)
            contest.measured += 1
            contest.costs = [*contest.costs[-4:], time.monotonic() - start]
            yield record

    def confirm(self, contest: Contest) -> None:
        """The least of many noisy times is a lucky one, so time the leaders again, side by side."""
        confirmed: set[str] = set()
        for _ in range(3):
            if not contest.records or contest.records[0].id in confirmed:
                return
            bar = contest.best_score * _FINAL_MARGIN
            leaders = [r for r in contest.records[:_FINALISTS] if (r.score or 0) <= bar]
            kernels = self._compile([(contest, record.knobs) for record in leaders])
            ready = {
                r.id: k for r, k in zip(leaders, kernels, strict=True) if isinstance(k, Compiled)
            }
            results = self._measure(contest, list(ready.values()), _FINAL_SECONDS, float("inf"))
            outcomes = dict(zip(ready, results, strict=True))
            revised = [
                replace(record, score=outcome.score)
                if isinstance(outcome, Timing)
                else _judged(record, outcome)
                for record in leaders
                # A crash cannot be laid at the door of any one of them.
                if isinstance(outcome := outcomes.get(record.id), Timing)
                or (isinstance(outcome, Failure) and outcome.reason == "wrong")
            ]
            self.database.revise(revised)
            contest.keep(*revised)
            confirmed.update(record.id for record in leaders)

    def _compile(self, wanted: Sequence[tuple[Contest, Knobs]]) -> list[Compiled | Failure]:
        jobs = [partial(compile_candidate, c.bench.func, c.bench.settings, k) for c, k in wanted]
        return self.workers.map(jobs, COMPILE_TIMEOUT)

    def _compile_baselines(self, contests: Sequence[Contest]) -> None:
        new = [contest for contest in dict.fromkeys(contests) if contest.baseline is None]
        jobs = [
            partial(compile_candidate, c.bench.func, replace(c.bench.settings, math="strict"), {})
            for c in new
        ]
        for contest, kernel in zip(new, self.workers.map(jobs, COMPILE_TIMEOUT), strict=True):
            if isinstance(kernel, Failure):
                raise TilewrightError(
                    f"The default schedule of {contest.search.task.name} does not compile: "
                    f"{kernel.detail}. This is a fault in Tilewright; please report it."
                )
            contest.baseline = kernel

    def _measure(
        self, contest: Contest, kernels: Sequence[Compiled], seconds: float, bar: float
    ) -> list[Timing | Failure]:
        assert contest.baseline is not None
        job = partial(measure, contest.bench, contest.baseline, kernels, seconds, bar)
        results = self.workers.run(
            job, MEASURE_TIMEOUT + contest.search.task.flops / _SLOWEST_FLOPS
        )
        return [results] * len(kernels) if isinstance(results, Failure) else results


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
