"""Runs trials: batches are compiled side by side, and kernels are measured one at a time."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from tilewright.compiler.single import Compiled
from tilewright.database.records import Machine, Record
from tilewright.errors import TilewrightError
from tilewright.schedule.knobs import DIRECT, replaying, sampled
from tilewright.tuner.budget import Budget
from tilewright.tuner.candidates import Candidate
from tilewright.tuner.conditions import Lookout
from tilewright.tuner.contest import CONVERGED, EXHAUSTED, Contest
from tilewright.tuner.fleet import Errand, Fleet
from tilewright.tuner.measure import Timing, compile_candidate, measure
from tilewright.tuner.peaks import Peaks
from tilewright.tuner.workers import Failure

COMPILE_TIMEOUT = 120.0
MEASURE_TIMEOUT = 20.0  # and more for a large kernel
_JOBS_PER_WORKER = 3
_SLOWEST_FLOPS = 2e8  # the evaluator's, on a busy machine
_Result: TypeAlias = tuple[Machine, Record]


@dataclass(eq=False)
class _Trial:
    contest: Contest
    candidate: Candidate
    earlier: Record | None = None  # if this only times a leader again, which is not counted
    kernel: Compiled | None = None
    measured_from: float | None = None
    pacer_score: float = 1


class Trials:
    def __init__(self, fleet: Fleet, contests: Sequence[Contest], budget: Budget) -> None:
        self._fleet, self._contests, self._budget = fleet, contests, budget
        self._allowed = budget.trials - budget.used
        self._drawn: list[_Trial] = []
        self._compiling: dict[Errand, tuple[list[Contest], list[_Trial]]] = {}
        self._compiled: list[_Trial] = []
        self._measuring: dict[Errand, _Trial] = {}
        self._lookout, self._peaks = Lookout(), Peaks(0, 0)

    def run(self) -> Iterator[_Result]:
        """Each trial as it ends, and again with any later score, while there are trials to make."""
        while not self._budget.is_spent:
            while errand := self._next_errand():
                self._fleet.start(errand)
            # A cluster may have no room for a while, with nothing under way.
            if self._fleet.room(timed=False) and not (self._compiling or self._measuring):
                return
            for errand, results in self._fleet.collect(waits=not self._draw_ahead()):
                if errand in self._measuring:
                    yield from self._conclude(self._measuring.pop(errand), *results)
                else:
                    yield from self._take_kernels(*self._compiling.pop(errand), results)

    def _next_errand(self) -> Errand | None:
        size = _JOBS_PER_WORKER * self._fleet.room(timed=False)
        if self._compiled and self._fleet.room(timed=True):
            return self._measure(self._compiled.pop(0))
        if len(self._compiled) >= 2 * size:
            return None
        batch, self._drawn = self._drawn + self._draw(size - len(self._drawn)), []
        return self._compile(batch) if batch else None

    def _draw_ahead(self) -> bool:
        """Choosing a trial takes a core, so the next batch is chosen while this one compiles."""
        wanted = max((len(batch) for _, batch in self._compiling.values()), default=0)
        drawn = self._draw(1) if len(self._drawn) < wanted and not self._measuring else []
        self._drawn += drawn
        return bool(drawn)

    def _draw(self, size: int) -> list[_Trial]:
        batch: list[_Trial] = []
        while len(batch) < size and self._allowed:
            open_contests = (contest for contest in self._contests if not contest.ending)
            contest = max(open_contests, key=lambda c: c.priority, default=None)
            if contest is None:
                break
            if contest.has_converged(self._budget):
                contest.ending = CONVERGED
            elif candidate := contest.search.ask():
                self._allowed -= 1
                batch += [*self._defence(contest), _Trial(contest, candidate)]
            else:
                contest.ending = EXHAUSTED
        return batch

    def _defence(self, contest: Contest) -> Iterator[_Trial]:
        """So that one lucky time does not keep first place."""
        if leader := contest.call_leader():
            candidate = contest.search.resolve(replaying(leader.knobs))
            trial = _Trial(contest, candidate, leader, contest.kernels.get(leader.fingerprint))
            if trial.kernel:
                self._compiled.append(trial)
            else:
                yield trial

    def _compile(self, batch: list[_Trial]) -> Errand:
        """With the pacers that are still missing, unless they are in the batch anyway."""
        defaults = {t.contest for t in batch if _is_baseline(t)}
        contests = dict.fromkeys(trial.contest for trial in batch)
        new = [c for c in contests if c.pacer is None and c not in defaults]
        jobs = [partial(compile_candidate, c.bench.func, c.pacer_settings, {}) for c in new]
        for trial in batch:
            bench, knobs = trial.contest.bench, trial.candidate.knobs
            jobs.append(partial(compile_candidate, bench.func, bench.settings, knobs))
        errand = Errand(jobs, COMPILE_TIMEOUT)
        self._compiling[errand] = new, batch
        return errand

    def _take_kernels(
        self, new: list[Contest], batch: list[_Trial], kernels: list[Any]
    ) -> Iterator[_Result]:
        compiled = list(zip(batch, kernels[len(new) :], strict=True))
        baselines = [(trial.contest, kernel) for trial, kernel in compiled if _is_baseline(trial)]
        for contest, kernel in (*zip(new, kernels, strict=False), *baselines):
            if isinstance(kernel, Failure):
                raise TilewrightError(
                    f"The default schedule of {contest.task.name} does not compile: "
                    f"{kernel.detail}. This is a fault in Tilewright; please report it."
                )
            contest.pacer = contest.pacer or kernel
        for trial, kernel in compiled:
            if isinstance(kernel, Failure):
                yield from self._conclude(trial, Failure("compile", kernel.detail))
            else:
                self._compiled.append(replace(trial, kernel=kernel))

    def _measure(self, trial: _Trial) -> Errand:
        contest, trial.measured_from = trial.contest, time.monotonic()
        assert contest.pacer is not None and trial.kernel is not None
        trial.pacer_score = contest.default_score or 1
        to_beat = math.inf if trial.earlier else contest.best_score / trial.pacer_score
        job = partial(measure, contest.bench, contest.pacer, trial.kernel, to_beat)
        flops = sum(each for (each,) in sampled(contest.bench.func.flops))
        errand = Errand([job], MEASURE_TIMEOUT + flops / _SLOWEST_FLOPS, timed=True)
        self._measuring[errand] = trial
        return errand

    def _conclude(self, trial: _Trial, result: Timing | Failure) -> Iterator[_Result]:
        contest = trial.contest
        if isinstance(result, Timing):
            result = result.against_baseline(trial.pacer_score)
            self._observe(contest, result)
        if trial.earlier is None:
            record = _judged(trial, result)
            self._budget.used += 1
            contest.trials += 1
            if trial.measured_from:
                contest.costs = [*contest.costs[-4:], time.monotonic() - trial.measured_from]
        elif isinstance(result, Timing):
            record = replace(trial.earlier, score=((trial.earlier.score or 0) + result.score) / 2)
        else:
            return
        contest.search.tell(trial.candidate, record.score)
        contest.keep(record, trial.kernel)
        yield contest.machine, record

    def _observe(self, contest: Contest, timing: Timing) -> None:
        self._lookout.note(contest, timing.baseline_seconds, timing.waited)
        if timing.peaks:
            self._peaks = self._peaks.raised(timing.peaks)
            contest.gauged_seconds = timing.score * timing.baseline_seconds
            for each in self._contests:
                each.hold_against(self._peaks)


def _is_baseline(trial: _Trial) -> bool:
    return not trial.candidate.departures and trial.candidate.algorithm == DIRECT


def _judged(trial: _Trial, result: Timing | Failure) -> Record:
    task, candidate = trial.contest.task, trial.candidate
    record = Record(
        *(task.key, task.rule.name, task.rule.version, candidate.knobs, candidate.fingerprint),
        strict=candidate.algorithm == DIRECT,
        weight_bytes=trial.kernel.weight_bytes if trial.kernel else 0,
        departures=candidate.departures,
    )
    if isinstance(result, Failure):
        return replace(record, failure=result.reason, detail=result.detail)
    base, score = result.baseline_seconds, result.score
    return replace(
        record, seconds=base * score, baseline_seconds=base, score=score, error=result.error
    )
