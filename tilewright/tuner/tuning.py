"""Spends a budget of trials on a model's tasks, and stores each trial's record."""

import contextlib
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import optuna
import threadpoolctl

from tilewright.base.files import PathLike, default_database
from tilewright.base.target import host
from tilewright.bench.inputs import typical_runs
from tilewright.bench.runs import FEWEST_STEPS, Run
from tilewright.bench.samples import Given, Samples
from tilewright.bench.timing import latencies
from tilewright.compiler.assembly.assemble import Assembly
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import Task
from tilewright.compiler.tasks.records import recorded_knobs
from tilewright.database.outbox import Outbox
from tilewright.database.records import Machine, ModelEntry, Record, TaskEntry, winner
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.ir import IRModule
from tilewright.options.settings import Settings
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs
from tilewright.tuner.budget import Budget
from tilewright.tuner.executors import open_executor
from tilewright.tuner.executors.interface import Executor
from tilewright.tuner.measure.usage import unpadded_cases, usages, usual_keys
from tilewright.tuner.measure.validation import Build, shortlist, validate
from tilewright.tuner.search.state import TaskState
from tilewright.tuner.search.warm_start import start_tasks
from tilewright.tuner.trials import Trials

_FINAL_TIMING = 2  # seconds for the whole model's times, which are only reported
_OTHERS_SHARE = 0.1  # weighs the savings of tasks that only other plans or rarer sizes use
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneResult:
    tasks: int
    trials: int  # measured by this run
    failed: int
    seconds: float
    default_ms: float  # the whole model, timed at the end
    tuned_ms: float
    kernels_ms: float = 0  # the sum of the best kernels' times, each timed alone in its trial
    error: float | None = None  # of the chosen plan, margin included, if there was an error budget
    curve: list[dict[str, float]] = field(default_factory=list)  # each plan's error and ms


@dataclass(frozen=True)
class Progress:
    phase: str
    budget: Budget
    states: Sequence[TaskState]

    @property
    def failed(self) -> int:
        return sum(len(state.failures) for state in self.states)

    @property
    def kernel_sum(self) -> float | None:
        """Return the sum of the best times of all kernel calls, or None while one is untimed."""
        times = [(state.best_seconds, state.calls) for state in self.states if state.share == 1]
        known = [seconds * calls for seconds, calls in times if seconds is not None]
        return sum(known) if times and len(known) == len(times) else None


@dataclass(frozen=True)
class Tuning:
    """Holds how to search: for how long, where to measure, and where to keep the trials."""

    budget: Budget
    db: PathLike | None = None
    seed: int | None = None
    scheduler: str | None = None
    watch: Callable[[Progress], None] = lambda progress: None
    fleet: Sequence[str] = ()  # the targets to remember for the model, if it has several
    runs: Sequence[Run] = ()  # to time the kernels and the model on, the typical one first

    def database(self) -> Database:
        return Database(self.db or default_database(), create=True)

    def runnable(self, compilation: Compilation) -> Compilation:
        """Return the model for this machine, which runs the samples even if a cluster times it."""
        try:
            return compilation.attached()
        except TilewrightError:
            if not self.scheduler:
                raise
        return compilation.retargeted(replace(compilation.settings, target=host()))

    def timed_on(self, given: Given | None, compilation: Compilation) -> "Tuning":
        """Return this tuning with the samples that stand for all the given ones."""
        if given is None:
            return self
        self.watch(Progress("reading the samples", self.budget, []))
        if self.scheduler and compilation.settings.accelerator:  # this machine may have no GPU
            compilation = Compilation(compilation.module)
        with Samples(given, self.runnable(compilation).build({}), runs=False) as samples:
            return replace(self, runs=samples.representative())

    def run(
        self,
        compilation: Compilation,
        others: Sequence[Compilation] = (),
        times_the_model: bool = True,
    ) -> TuneResult:
        """Search, validate the winners inside the model, and time it with and without them.

        The `others` are the model at other precisions, whose tasks get a few of the trials.
        """
        budget = self.budget
        compilation.warn_of_limits()
        with self._opened(compilation) as (executor, compilation, database):
            states = self._started(database, compilation, others)
            own = states[: len(compilation.tasks)]
            usual = self._weighed(states, compilation)
            last_winners, used = {state: winner(state.records) for state in own}, budget.used
            progress = self._search(executor, database, compilation, states)
            _log_ending(budget, states)
            build = partial(_build, compilation.fused, compilation.tasks, compilation.settings, {})
            if budget.used > used:
                self.watch(replace(progress, phase="validating the best in the model"))
                _validate(last_winners, build, self.runs, executor, database)
            whole = []
            if times_the_model:
                self.watch(replace(progress, phase="timing the whole model"))
                knobs = recorded_knobs(database, compilation.tasks)
                whole = executor.call(partial(_time_model, build, knobs, self.runs))
        if times_the_model and not whole:
            _log.info(
                "The model does not run on made-up inputs, so its times are its kernels' sums."
            )
        sums, counts = _kernel_sums(usual), (len(states), budget.used, progress.failed)
        default, tuned = whole or sums
        return TuneResult(*counts, budget.elapsed, default, tuned, kernels_ms=sums[1])

    def search_only(
        self, compilation: Compilation, others: Sequence[Compilation], tasks: Collection[Task]
    ) -> int:
        """Spend the budget on some tasks of these compilations. Return how many trials failed."""
        with self._opened(compilation) as (executor, compilation, database):
            states = self._started(database, compilation, others, {task.key for task in tasks})
            return self._search(executor, database, compilation, states).failed

    @contextlib.contextmanager
    def _opened(self, compilation: Compilation) -> Iterator[tuple[Executor, Compilation, Database]]:
        with (
            open_executor(compilation, self.scheduler) as (executor, attached),
            self.database() as database,
            _quiet_libraries(),
        ):
            yield executor, attached, database

    def _started(
        self,
        database: Database,
        compilation: Compilation,
        others: Sequence[Compilation],
        keys: Collection[str] | None = None,
    ) -> list[TaskState]:
        """Return a search state for each distinct task, bound to the first one's back ends."""
        distinct: dict[tuple[str, str], Task] = {}
        every = (task for each in (compilation, *others) for task in each.tasks)
        for task in (task for task in every if keys is None or task.key in keys):
            backend = compilation.backends[task.device]
            own = task if task.backend is backend else replace(task, backend=backend)
            distinct.setdefault((task.key, task.device), own)
        seed = secrets.randbits(32) if self.seed is None else self.seed
        states = start_tasks(database, list(distinct.values()), seed)
        for each in (compilation, *others):
            found, unpadded = usages(each, self.runs) if self.runs else {}, unpadded_cases(each)
            for state in (state for state in states if not state.sampled_calls):
                if usage := found.get(state.task.key):
                    state.cases, state.sampled_calls = usage.cases, usage.calls
                else:
                    state.cases = state.cases or unpadded.get(state.task.key, ())
        return states

    def _weighed(self, states: Sequence[TaskState], compilation: Compilation) -> list[TaskState]:
        """Return the tasks that usual runs call, and give the others a smaller share of trials."""
        own = states[: len(compilation.tasks)]
        keys = (
            {s.task.key for s in own if s.sampled_calls} if self.runs else usual_keys(compilation)
        )
        usual = [state for state in own if state.task.key in keys]
        has_steps = self.runs and any(tie.axis is not None for tie in compilation.fused.state)
        for state in (state for state in states if state not in usual):
            # What a decoder's steps do not call is called at most once for all of them.
            is_rare = has_steps and not state.sampled_calls
            state.share = _OTHERS_SHARE / (FEWEST_STEPS if is_rare else 1)
        return usual

    def _search(
        self,
        executor: Executor,
        database: Database,
        compilation: Compilation,
        states: Sequence[TaskState],
    ) -> Progress:
        self.budget.begin_search()
        self.watch(progress := Progress("searching", self.budget, states))
        with Outbox(database, _entries([state.task for state in states])) as outbox:
            _remember_model(database, compilation, self.fleet)
            for task, record in Trials(executor, states, self.budget).run():
                outbox.add(task.backend.machine, record)
                self.watch(progress)
        return progress


def _entries(tasks: Sequence[Task]) -> dict[Machine, list[TaskEntry]]:
    entries = defaultdict(list)
    for task in tasks:
        entries[task.backend.machine].append(task.entry)
    return entries


def _validate(
    last_winners: Mapping[TaskState, Record | None],
    build: Build,
    runs: Sequence[Run],
    executor: Executor,
    database: Database,
) -> None:
    shortlists = {}
    for state, last in last_winners.items():
        task, backend = state.task, state.task.backend
        if backend.is_synchronous:
            # The records are read again, since other tuners may have added to them.
            default = database.find(*task.record_key, state.search.default.fingerprint)
            records = database.best(*task.record_key, backend.settings.is_strict)
            shortlists[task] = shortlist(records, default, last)
    backends = {task.key: task.backend for task in shortlists}
    for record in executor.call(partial(validate, shortlists, build, runs)):
        backend = backends[record.task]
        database.confirm(backend.machine, record, backend.settings.is_strict)


def _log_ending(budget: Budget, states: Sequence[TaskState]) -> None:
    for state in (state for state in states if state.failures):
        task, first = state.task, state.failures[0]
        _log.warning(
            "%d of %d trials of %s (%s) failed, the first as %r: %s. %s",
            *(len(state.failures), state.trials, task.name, task.signature),
            *(first.failure, (first.detail or "").rstrip(".")),
            "The others serve it." if state.records else "It is untuned, and gets its default.",
        )
    if not budget.is_spent:
        endings = Counter(state.ending for state in states)
        tally = ", ".join(f"{count} {ending}" for ending, count in endings.items()) or "none"
        _log.info(
            "Stopped after %d trials: nothing is left to gain. Tasks: %s.", budget.used, tally
        )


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


def _time_model(build: Build, knobs: Mapping[Task, Knobs], real: Sequence[Run]) -> list[float]:
    """Return the untuned and the tuned model's milliseconds, or [] if it refuses made-up inputs."""
    models = {"default": build({}), "tuned": build(knobs)}
    runs, times = typical_runs(models["default"], real), []
    for run in runs:
        calls = {name: run.caller(model) for name, model in models.items()}
        seconds = latencies(calls, seconds=_FINAL_TIMING / len(runs), pauses=False)
        times.append([1e3 * run.share * each for each in seconds.values()])
    return list(map(sum, zip(*times, strict=True)))


def _kernel_sums(states: Sequence[TaskState]) -> tuple[float, float]:
    """Return the summed milliseconds of all kernel calls: by default, and at their best."""
    timed = [(1e3 * s.calls * s.best_seconds, s) for s in states if s.best_seconds]
    defaults = (ms * (state.default_score or 1) / state.best_score for ms, state in timed)
    return sum(defaults), sum(ms for ms, _ in timed)


def _remember_model(database: Database, compilation: Compilation, fleet: Sequence[str]) -> None:
    if source := compilation.module.source:
        options = source.options | compilation.settings.options | compilation.precision.options
        options |= {"target": list(fleet)} if fleet else {}
        database.remember_model(ModelEntry(source.path, source.digest, options))


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Keep Optuna quiet, and keep BLAS's threads from spinning while a kernel is timed."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with threadpoolctl.threadpool_limits(1, "blas"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
