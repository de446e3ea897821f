"""Spends a budget of trials on a model's tasks, and stores each trial's record."""

import contextlib
import logging
import math
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import optuna
import threadpoolctl

from tilewright.base.deadline import check_deadline
from tilewright.base.files import PathLike, default_database
from tilewright.base.target import host
from tilewright.bench.runs import FEWEST_STEPS, Run
from tilewright.bench.samples import Given, Samples
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import Task
from tilewright.database.outbox import Outbox
from tilewright.database.records import Machine, ModelEntry, TaskEntry, winner
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.tuner.budget import Budget
from tilewright.tuner.executors import open_executor
from tilewright.tuner.executors.interface import Executor
from tilewright.tuner.finishing import Finishing
from tilewright.tuner.measure.usage import unpadded_cases, usages, usual_keys
from tilewright.tuner.progress import SEARCHING, Progress
from tilewright.tuner.result import TuneResult
from tilewright.tuner.search.state import TaskState
from tilewright.tuner.search.warm_start import start_tasks
from tilewright.tuner.trials import Trials

T = TypeVar("T")

_OTHERS_SHARE = 0.1  # weighs the savings of tasks that only other plans or rarer sizes use
_BEFORE_OTHERS = 0.6  # of a search, which goes to the model's own tasks alone
_FINISHING = 1 / 3  # of a search's time, the most that is kept back for finishing it
_SHORT = 120  # seconds, in which a large kernel's first trial may not end
_log = logging.getLogger(__name__)


def _unwatched(progress: Progress) -> None:
    pass


@dataclass(frozen=True)
class Tuning:
    """Holds how to search: for how long, where to measure, and where to keep the trials."""

    budget: Budget
    db: PathLike | None = None
    seed: int | None = None
    scheduler: str | None = None
    watch: Callable[[Progress], None] = _unwatched
    fleet: Sequence[str] = ()  # the targets to remember for the model, if it has several
    runs: Sequence[Run] = ()  # to time the kernels and the model on, the typical one first

    def database(self) -> Database:
        return Database(self.db or default_database(), create=True)

    def show(self, stage: str, done: int = 0, total: int = 0, part: str = "") -> None:
        self.watch(Progress(stage, self.budget, done, total, part))

    def stage(self, stage: str, parts: Sequence[T]) -> Iterator[T]:
        """Yield the parts of a stage, and show each as it begins."""
        for done, part in enumerate(parts):
            self.show(stage, done, len(parts))
            yield part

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
        self.show("reading the samples")
        if self.scheduler and compilation.settings.accelerator:  # this machine may have no GPU
            compilation = Compilation(compilation.module)
        with (
            self.budget.enforced(),
            Samples(given, self.runnable(compilation).build({})) as samples,
        ):
            return replace(self, runs=samples.representative())
        return self

    def run(
        self,
        compilation: Compilation,
        others: Callable[[], Sequence[Compilation]] = tuple,
        times_the_model: bool = True,
        afterwards: float = 0,
    ) -> TuneResult:
        """Search, validate the winners inside the model, and time it with and without them.

        `others` gives the model at other precisions, whose tasks get a few of the later trials.
        The search leaves the caller so many seconds `afterwards`.
        """
        budget, used, whole = self.budget, self.budget.used, list[float]()
        compilation.warn_of_limits()
        with self._opened(compilation) as (executor, compilation, database):
            self.show("preparing the tasks")
            _remember_model(database, compilation, self.fleet)
            failed = self._ensure_a_record(executor, database, compilation)
            states, usual = list[TaskState](), list[TaskState]()
            with budget.enforced():
                states += self._started(database, compilation, [compilation])
                usual = self._weighed(states, compilation)
                last_winners = {state: winner(state.records) for state in states}
                finishing = Finishing(compilation, last_winners, self.runs, budget, times_the_model)
                most = _FINISHING * (budget.time_left - afterwards)

                def reserve() -> None:
                    if budget.seconds == math.inf:
                        return
                    # Until a task has a choice, there is nothing to validate or to measure again.
                    if any(len(state.records) > 1 for state in states):
                        budget.reserved = afterwards + min(finishing.seconds(), most)
                    elif times_the_model:
                        budget.reserved = min(finishing.seconds(builds=0), most)

                budget.begin_search()
                reserve()
                trials = Trials(executor, states, budget)
                self._search(database, trials, states, _BEFORE_OTHERS, reserve)
                if not budget.is_spent:
                    states += self._joined(database, compilation, others(), states)
                    self._search(database, trials, states, 1, reserve)
                _log_ending(budget, states)
                if budget.used > used:
                    finishing.validate(executor, database, self.show)
                if times_the_model and budget.allows(finishing.seconds(builds=0)):
                    self.show("timing the whole model")
                    whole = finishing.time_model(executor, database)
        sums = _kernel_sums(usual)
        counts = len(states) or len(compilation.tasks), budget.used, failed + _failed(states)
        default, tuned = whole or sums
        return TuneResult(*counts, budget.elapsed, default, tuned, sums[1], timed=bool(whole))

    def search_only(self, compilation: Compilation, tasks: Collection[Task]) -> int:
        """Spend the budget on some tasks of a compilation. Return how many trials failed."""
        with self._opened(compilation) as (executor, compilation, database):
            states = self._started(database, compilation, [compilation], {t.key for t in tasks})
            self.budget.begin_search()
            self._search(database, Trials(executor, states, self.budget), states)
            return _failed(states)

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
        models: Sequence[Compilation],
        keys: Collection[str] | None = None,
    ) -> list[TaskState]:
        """Return a state for each distinct task of some models, on a compilation's back ends."""
        distinct: dict[tuple[str, str], Task] = {}
        every = (task for each in models for task in each.tasks)
        for task in (task for task in every if keys is None or task.key in keys):
            backend = compilation.backends[task.device]
            own = task if task.backend is backend else replace(task, backend=backend)
            distinct.setdefault((task.key, task.device), own)
        seed = secrets.randbits(32) if self.seed is None else self.seed
        states = start_tasks(database, list(distinct.values()), seed)
        for each in models:
            check_deadline()
            found, unpadded = usages(each, self.runs) if self.runs else {}, unpadded_cases(each)
            for state in (state for state in states if not state.sampled_calls):
                if usage := found.get(state.task.key):
                    state.cases, state.sampled_calls = usage.cases, usage.calls
                else:
                    state.cases = state.cases or unpadded.get(state.task.key, ())
        return states

    def _weighed(self, states: Sequence[TaskState], compilation: Compilation) -> list[TaskState]:
        """Return the tasks that usual runs call, and give the others a smaller share of trials."""
        sampled = {state.task.key for state in states if state.sampled_calls}
        keys = sampled if self.runs else usual_keys(compilation)
        self._lower_shares([state for state in states if state.task.key not in keys], compilation)
        return [state for state in states if state.task.key in keys]

    def _lower_shares(self, states: Sequence[TaskState], compilation: Compilation) -> None:
        has_steps = self.runs and any(tie.axis is not None for tie in compilation.fused.state)
        for state in states:
            # What a decoder's steps do not call is called at most once for all of them.
            is_rare = has_steps and not state.sampled_calls
            state.share = _OTHERS_SHARE / (FEWEST_STEPS if is_rare else 1)

    def _joined(
        self,
        database: Database,
        compilation: Compilation,
        others: Sequence[Compilation],
        known: Sequence[TaskState],
    ) -> list[TaskState]:
        """Return the states of the tasks that only the model's other plans have."""
        keys = {task.key for each in others for task in each.tasks} - {s.task.key for s in known}
        states = self._started(database, compilation, others, keys) if keys else []
        self._lower_shares(states, compilation)
        return states

    def _ensure_a_record(
        self, executor: Executor, database: Database, compilation: Compilation
    ) -> int:
        """If time is short, first measure the lightest task, since `build` needs one record.

        Return how many trials failed.
        """
        budget, tasks = self.budget, compilation.tasks
        if budget.time_left > _SHORT or budget.used >= budget.trials or not tasks:
            return 0
        if any(database.best(*task.record_key, task.backend.settings.is_strict) for task in tasks):
            return 0
        lightest = min(tasks, key=lambda task: task.flops + task.constant_bytes)
        states, one = start_tasks(database, [lightest], seed=0), Budget(1, math.inf)
        replace(self, budget=one, watch=_unwatched)._search(
            database, Trials(executor, states, one), states
        )
        budget.used += one.used
        return _failed(states)

    def _search(
        self,
        database: Database,
        trials: Trials,
        states: Sequence[TaskState],
        until: float = 1,
        after_each: Callable[[], None] = lambda: None,
    ) -> None:
        """Make and store trials, until a share of the budget is spent."""
        self.watch(progress := Progress(SEARCHING, self.budget, states=states))
        with Outbox(database, _entries(states)) as outbox:
            for task, record in trials.run(until):
                outbox.add(task.backend.machine, record)
                after_each()
                self.watch(progress)


def _failed(states: Sequence[TaskState]) -> int:
    return sum(len(state.failures) for state in states)


def _entries(states: Sequence[TaskState]) -> dict[Machine, list[TaskEntry]]:
    entries = defaultdict(list)
    for task in (state.task for state in states):
        entries[task.backend.machine].append(task.entry)
    return entries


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
