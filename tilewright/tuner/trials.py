"""Runs trials: batches are compiled side by side, and kernels are measured one at a time."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilewright.backend.kernel import Kernel
from tilewright.base.workers import Failure
from tilewright.bench.noise import NoiseMonitor
from tilewright.compiler.assembly.kernels import COMPILE_TIMEOUT, compile_job
from tilewright.compiler.tasks.extraction import Task
from tilewright.database.records import Record
from tilewright.errors import TilewrightError
from tilewright.schedule.cpu.instructions import is_exact
from tilewright.schedule.knobs import ALGORITHM, DIRECT, replaying
from tilewright.tuner.budget import Budget
from tilewright.tuner.executors.interface import Executor, Job
from tilewright.tuner.measure.trial import Timing, Workload, measure
from tilewright.tuner.search.candidates import Candidate
from tilewright.tuner.search.state import CONVERGED, EXHAUSTED, TaskState

MEASURE_TIMEOUT = 20.0  # seconds, and more for a large kernel
_SLOWEST_FLOPS = 2e8  # the speed of the NumPy evaluator on a busy machine
_CALLS_PER_WORKER = 3  # in a batch, so that workers which compile quick kernels seldom wait
_FOR_DEFAULTS = 2 / 3  # of a search's time, the most that may go to measuring every task once
_USUAL_TRIAL, _TRIALS_FOR_PACE = 0.3, 8  # seconds, until so many trials have shown the pace
_COSTS_KEPT = 5  # their median ignores the first trial, which also draws the test data


@dataclass(eq=False)
class _Trial:
    state: TaskState
    candidate: Candidate
    kernel: Kernel | None = None
    measured_from: float | None = None
    reference_score: float = 1


class Trials:
    def __init__(self, executor: Executor, states: Sequence[TaskState], budget: Budget) -> None:
        self._executor, self._states, self._budget = executor, states, budget
        self._allowed = 0.0  # trials that may still be drawn
        # The forms of one kernel share its weights and its calls, and a loop rereads its weights.
        usual = (s for s in states if s.share == 1)
        self._weight_bytes = sum(
            round(s.task.constant_bytes * min(s.calls, s.task.calls)) for s in usual
        )
        self._compiling: dict[Job, tuple[list[TaskState], list[_Trial]]] = {}
        self._compiled: list[_Trial] = []
        self._measuring: dict[Job, _Trial] = {}
        self._monitor = NoiseMonitor()

    def run(self, until: float = 1) -> Iterator[tuple[Task, Record]]:
        """Yield each trial's task and record, until the candidates or a share of the budget end.

        Another call goes on with the trials under way, and with any states that were added.
        """
        budget = self._budget
        self._allowed = until * budget.trials - budget.used - len(self._under_way())
        while not budget.is_spent and budget.share_spent < until:
            while job := self._next_job():
                self._executor.start(job)
            # A cluster may have no room for a while, with nothing under way.
            if self._executor.room(timed=False) and not (self._compiling or self._measuring):
                return
            for job, results in self._executor.collect():
                if job in self._measuring:
                    yield self._conclude(self._measuring.pop(job), *results)
                else:
                    yield from self._take_kernels(*self._compiling.pop(job), results)

    def _next_job(self) -> Job | None:
        size = _CALLS_PER_WORKER * self._executor.room(timed=False)
        if self._compiled and self._executor.room(timed=True):
            return self._measure(self._compiled.pop(0))
        batch = self._draw(size) if len(self._compiled) < 2 * size else []
        return self._compile(batch) if batch else None

    def _draw(self, size: int) -> list[_Trial]:
        batch: list[_Trial] = []
        is_hurried = self._is_hurried()
        while len(batch) < size and self._allowed > 0:
            searching = (state for state in self._states if not state.ending)
            if not (state := max(searching, key=lambda s: s.priority(is_hurried), default=None)):
                break
            if state.has_converged(self._budget):
                state.ending = CONVERGED
            elif candidate := state.search.ask():
                self._allowed -= 1
                batch.append(_Trial(state, candidate))
            elif any(trial.state is state for trial in (*batch, *self._under_way())):
                break  # its results may open new neighbours
            else:
                state.ending = EXHAUSTED
        return batch

    def _is_hurried(self) -> bool:
        """Return whether the defaults of all unmeasured tasks would take most of the time left."""
        budget, unmeasured = self._budget, sum(not state.search.seen for state in self._states)
        pace = budget.trial_seconds if budget.used >= _TRIALS_FOR_PACE else None
        left = budget.time_left - budget.reserved
        return unmeasured * (pace or _USUAL_TRIAL) > _FOR_DEFAULTS * left

    def _under_way(self) -> list[_Trial]:
        compiling = (trial for _, batch in self._compiling.values() for trial in batch)
        return [*compiling, *self._compiled, *self._measuring.values()]

    def _compile(self, batch: list[_Trial]) -> Job:
        """Return the job that compiles a batch, and any reference kernel that its tasks lack."""
        baselines = {trial.state for trial in batch if _is_baseline(trial.candidate)}
        states = dict.fromkeys(trial.state for trial in batch)
        lacking = [state for state in states if state.reference is None and state not in baselines]
        calls = []
        for state in lacking:
            chooser = replaying({} if state.default_score else {ALGORITHM: DIRECT})
            calls.append(compile_job(state.task, state.search.resolve(chooser).knobs))
        calls += [compile_job(trial.state.task, trial.candidate.knobs) for trial in batch]
        self._compiling[job := Job(calls, COMPILE_TIMEOUT)] = lacking, batch
        return job

    def _take_kernels(
        self, lacking: list[TaskState], batch: list[_Trial], kernels: list[Any]
    ) -> Iterator[tuple[Task, Record]]:
        compiled = list(zip(batch, kernels[len(lacking) :], strict=True))
        baselines = [(t.state, kernel) for t, kernel in compiled if _is_baseline(t.candidate)]
        for state, kernel in (*zip(lacking, kernels, strict=False), *baselines):
            if isinstance(kernel, Failure):
                raise TilewrightError(
                    f"The default schedule of {state.task.name} does not compile: "
                    f"{kernel.detail}. This is a fault in Tilewright; please report it."
                )
            state.reference = state.reference or kernel
        for trial, kernel in compiled:
            if isinstance(kernel, Failure):
                yield self._conclude(trial, Failure("compile", kernel.detail))
            else:
                self._compiled.append(replace(trial, kernel=kernel))

    def _measure(self, trial: _Trial) -> Job:
        state, task, trial.measured_from = trial.state, trial.state.task, time.monotonic()
        assert state.reference is not None and trial.kernel is not None
        trial.reference_score = state.default_score or 1
        work = Workload(task.key, task.func, task.backend, self._weight_bytes, state.cases)
        to_beat = state.best_score / trial.reference_score
        call = partial(measure, work, state.reference, trial.kernel, to_beat)
        flops = sum(case.operations(task.func) for case in (*work.timed, *work.only_checked))
        self._measuring[job := Job([call], MEASURE_TIMEOUT + flops / _SLOWEST_FLOPS, True)] = trial
        return job

    def _conclude(self, trial: _Trial, result: Timing | Failure) -> tuple[Task, Record]:
        state, record = trial.state, _record_of(trial, result)
        if isinstance(result, Timing):
            self._monitor.note(state, result.reference_seconds / trial.reference_score, result.lost)
        if trial.measured_from:
            state.costs = [*state.costs, time.monotonic() - trial.measured_from][-_COSTS_KEPT:]
        self._budget.used += 1
        state.search.tell(trial.candidate, record.score)
        state.add(record, trial.kernel)
        return state.task, record


def _is_baseline(candidate: Candidate) -> bool:
    return not candidate.deltas and candidate.algorithm == DIRECT


def _record_of(trial: _Trial, result: Timing | Failure) -> Record:
    task, candidate = trial.state.task, trial.candidate
    record = Record(
        *(task.key, task.rule.name, task.rule.version, candidate.knobs, candidate.fingerprint),
        strict=is_exact(candidate.algorithm),
        weight_bytes=trial.kernel.weight_bytes if trial.kernel else 0,
        departures=candidate.deltas,
    )
    if isinstance(result, Failure):
        return replace(record, failure=result.reason, detail=result.detail)
    return replace(
        record,
        seconds=result.reference_seconds * result.ratio,
        baseline_seconds=result.reference_seconds / trial.reference_score,
        score=result.ratio * trial.reference_score,
        error=result.error,
    )
