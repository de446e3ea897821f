"""Ends a search: validates its winners inside the model, and times the model with and without them.

Both steps build the whole model several times, so under a time limit their cost is foreseen.
"""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tilewright.bench.inputs import typical_runs
from tilewright.bench.runs import Run
from tilewright.bench.timing import latencies
from tilewright.compiler.assembly.assemble import Assembly
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import Task
from tilewright.compiler.tasks.records import recorded_knobs
from tilewright.database.records import Record
from tilewright.database.store import Database
from tilewright.ir import IRModule
from tilewright.options.settings import Settings
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs
from tilewright.tuner.budget import Budget
from tilewright.tuner.executors.interface import Executor
from tilewright.tuner.measure import validation
from tilewright.tuner.measure.case import likely_cases
from tilewright.tuner.measure.validation import Build, shortlist, validate
from tilewright.tuner.search.state import COMPILING, TaskState

# Each loop of timings lasts so many seconds, or this share of the time limit if that is less.
_VALIDATING, _TIMING, _SHARE_OF_LIMIT = validation.SECONDS, 2.0, 0.02
_TIMING_RUNS = 28  # the fewest that timing two builds takes
_SECONDS_PER_TASK, _SECONDS_PER_WEIGHT_BYTE = 0.01, 4e-9  # to build from compiled kernels
_log = logging.getLogger(__name__)


@dataclass
class Finishing:
    compilation: Compilation
    last_winners: Mapping[TaskState, Record | None]  # by the state of each task of the model
    runs: Sequence[Run]
    budget: Budget
    times_the_model: bool

    def seconds(self, builds: int = validation.MOST_BUILDS) -> float:
        """Return about how long it takes to finish, if the validation compares so many builds."""
        states = list(self.last_winners)
        run = sum(state.expected_seconds * state.calls for state in states if state.share == 1)
        total = COMPILING * sum(not state.search.seen for state in states)
        if self.times_the_model:
            total += 2 * self._build_seconds + max(self._loop(_TIMING), _TIMING_RUNS * run)
        if builds:
            rounds = (validation.FEWEST_ROUNDS + 1) * run * self._work_of_all_sizes
            total += sum(max(self._loop(_VALIDATING), count * rounds) for count in (builds, 2))
            total += (builds + 1) * self._build_seconds
        return total

    def validate(self, executor: Executor, database: Database, show: Callable[[str], None]) -> None:
        """Store a verdict on each task's best records, or on as many as there is time for."""
        counts = range(validation.MOST_BUILDS, 1, -1)
        if not (most := next((n for n in counts if self.budget.allows(self.seconds(n))), 0)):
            _log.info("No time is left to validate the best schedules inside the model.")
            return
        show("validating the best schedules in the model")
        shortlists = {}
        for state, last in self.last_winners.items():
            task, backend = state.task, state.task.backend
            if backend.is_synchronous:
                # The records are read again, since other tuners may have added to them.
                default = database.find(*task.record_key, state.search.default.fingerprint)
                records = database.best(*task.record_key, backend.settings.is_strict)
                shortlists[task] = shortlist(records, default, last)[:most]
        backends = {task.key: task.backend for task in shortlists}
        judge = partial(validate, shortlists, self._build, self.runs, self._loop(_VALIDATING))
        for record in executor.call(judge):
            backend = backends[record.task]
            database.confirm(backend.machine, record, backend.settings.is_strict)

    def time_model(self, executor: Executor, database: Database) -> list[float]:
        """Return the untuned and the tuned model's milliseconds, or [] if it cannot be run."""
        knobs = recorded_knobs(database, self.compilation.tasks)
        timing = partial(_time_model, self._build, knobs, self.runs, self._loop(_TIMING))
        if not (times := executor.call(timing)):
            _log.info(
                "The model does not run on made-up inputs, so its times are its kernels' sums."
            )
        return times

    def _loop(self, seconds: float) -> float:
        return min(seconds, _SHARE_OF_LIMIT * self.budget.seconds)

    @cached_property
    def _build(self) -> Build:
        whole = self.compilation
        return partial(_build, whole.fused, whole.tasks, whole.settings, {})

    @cached_property
    def _build_seconds(self) -> float:
        tasks = self.compilation.tasks
        weights = sum(task.constant_bytes * task.calls for task in tasks if task.is_primary)
        return _SECONDS_PER_TASK * len(tasks) + _SECONDS_PER_WEIGHT_BYTE * weights

    @cached_property
    def _work_of_all_sizes(self) -> float:
        """Return the work at all the sizes that are timed, over that at the usual ones."""
        state = max(self.last_winners, key=lambda s: s.task.flops * s.calls * s.share, default=None)
        if state is None:
            return 1
        func = state.task.func
        work = [max(case.operations(func), 1) for case in state.cases or likely_cases(func)]
        return sum(work) / work[0]


def _build(
    fused: IRModule,
    tasks: Sequence[Task],
    settings: Settings,
    transformed: dict[Hashable, np.ndarray],
    knobs: Mapping[Task, Knobs],
) -> Model:
    """Build a model on the measuring machine, which is sent these parts and no `Compilation`."""
    return Model(Assembly(fused, tasks, knobs, settings, transformed, portable=False).artifact())


def remote_build(
    compilation: Compilation, settings: Settings, knobs: Mapping[Task, Knobs]
) -> Callable[[], Model]:
    """Return a call that builds a model on the machine that has these settings."""
    there = compilation.retargeted(settings)
    return partial(_build, there.fused, there.tasks, settings, {}, there.knobs_like(knobs))


def _time_model(
    build: Build, knobs: Mapping[Task, Knobs], real: Sequence[Run], seconds: float
) -> list[float]:
    models = {"default": build({}), "tuned": build(knobs)}
    runs, times = typical_runs(models["default"], real), []
    for run in runs:
        calls = {name: run.caller(model) for name, model in models.items()}
        found = latencies(calls, seconds=seconds / len(runs), pauses=False)
        times.append([1e3 * run.share * each for each in found.values()])
    return list(map(sum, zip(*times, strict=True)))
