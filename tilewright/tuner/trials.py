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
from tilewright.tuner.budget import promise
from tilewright.tuner.measure import Bench, Timing, compile_candidate, measure
from tilewright.tuner.search import Candidate, Search
from tilewright.tuner.workers import Failure, Workers

COMPILE_TIMEOUT = 120.0
MEASURE_TIMEOUT = 20.0  # and more for a large kernel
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

    def keep(self, record: Record) -> None:
        if record.score is not None:
            self.records = sorted([*self.records, record], key=lambda r: r.score or 0)[:16]


class Trials:
    def __init__(self, workers: Workers, database: Database, machine: Machine) -> None:
        self.workers, self.database, self.machine = workers, database, machine

    def run(self, batch: Sequence[tuple[Contest, Candidate]]) -> Iterator[Record]:
        """Each record is committed before it is yielded."""
        self._compile_baselines([contest for contest, _ in batch])
        jobs = [
            partial(compile_candidate, c.bench.func, c.bench.settings, k.knobs) for c, k in batch
        ]
        kernels = self.workers.map(jobs, COMPILE_TIMEOUT)
        for (contest, candidate), kernel in zip(batch, kernels, strict=True):
            start, task = time.monotonic(), contest.search.task
            rule, knobs, strict = task.rule, candidate.knobs, candidate.space.is_strict
            record = Record(task.key, rule.name, rule.version, knobs, candidate.fingerprint, strict)
            if isinstance(kernel, Failure):
                record = _judged(record, Failure("compile", kernel.detail))
            else:
                result = self._measure(contest, kernel)
                record = _judged(replace(record, weight_bytes=kernel.weight_bytes), result)
            self.database.add(self.machine, record)
            contest.search.tell(candidate, record.score)
            contest.keep(record)
            contest.costs = [*contest.costs[-4:], time.monotonic() - start]
            yield record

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

    def _measure(self, contest: Contest, kernel: Compiled) -> Timing | Failure:
        assert contest.baseline is not None
        job = partial(measure, contest.bench, contest.baseline, kernel, contest.best_score)
        return self.workers.run(job, MEASURE_TIMEOUT + contest.search.task.flops / _SLOWEST_FLOPS)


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
