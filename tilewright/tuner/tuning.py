"""`tune`: spends a budget on a model's tasks, and keeps every trial in the database."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import optuna

from tilewright.compiler.building import assemble
from tilewright.compiler.choices import best_records, machine_of
from tilewright.database.records import ModelEntry, Record
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.files import PathLike, default_database
from tilewright.ir import IRModule
from tilewright.ir.printer import format_prim_func
from tilewright.ir.types import TensorType
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs, typical
from tilewright.settings import Settings
from tilewright.target import missing_on_host, usable_cores
from tilewright.tasks import Task, extract_tasks
from tilewright.timing import race, sample_inputs
from tilewright.transform.pipeline import optimize
from tilewright.tuner.budget import Budget
from tilewright.tuner.finals import finalists, hold_finals
from tilewright.tuner.measure import Bench
from tilewright.tuner.search import PROGRESS, Candidate, Search
from tilewright.tuner.trials import Contest, Trials
from tilewright.tuner.workers import Workers

_MOST_WORKERS = 8
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneResult:
    tasks: int
    trials: int  # measured by this run
    failed: int
    seconds: float
    default_ms: float  # the whole model, timed at the end
    tuned_ms: float


@dataclass(frozen=True)
class Progress:
    phase: str
    budget: Budget
    failed: int
    contests: Sequence[Contest]

    @property
    def estimate(self) -> float | None:
        """The model's latency, once every task has a time."""
        times = [(c.best_seconds, c.search.task.calls) for c in self.contests]
        known = [seconds * calls for seconds, calls in times if seconds is not None]
        return sum(known) if len(known) == len(times) else None


def tune(
    module: IRModule,
    *,
    trials: int | None = None,
    time: float | str | None = None,
    db: PathLike | None = None,
    threads: int | None = None,
    target: str = "host",
    math: str = "fast",
    seed: int | None = None,
    scheduler: str | None = None,
) -> TuneResult:
    """Measure `trials` more candidates (500 by default), or search for a `time` such as "20m"."""
    settings, budget = Settings.of(target, threads, math), Budget.of(trials, time)
    return run_tuning(module, settings, budget, db or default_database(), seed, scheduler=scheduler)


def run_tuning(
    module: IRModule,
    settings: Settings,
    budget: Budget,
    db: PathLike,
    seed: int | None = None,
    watch: Callable[[Progress], None] = lambda progress: None,
    scheduler: str | None = None,
) -> TuneResult:
    fused = optimize(module)
    tasks = extract_tasks(fused)
    searched = run_search(fused, tasks, settings, budget, db, seed, watch, scheduler)
    watch(replace(searched, phase="timing the whole model"))
    with Database(db) as database:
        knobs = {task: r.knobs for task, (r, _) in best_records(database, tasks, settings).items()}
    models = [Model(assemble(fused, tasks, each, settings).artifact()) for each in ({}, knobs)]
    feeds = sample_inputs(models[0])
    contenders = {
        name: partial(m.run, feeds) for name, m in zip(("default", "tuned"), models, strict=True)
    }
    default, tuned = (1e3 * seconds for seconds in race(contenders, 5, settings.threads).values())
    return TuneResult(len(tasks), budget.used, searched.failed, budget.elapsed, default, tuned)


def run_search(
    fused: IRModule,
    tasks: Sequence[Task],
    settings: Settings,
    budget: Budget,
    db: PathLike,
    seed: int | None = None,
    watch: Callable[[Progress], None] = lambda progress: None,
    scheduler: str | None = None,
) -> Progress:
    """Spend the budget on an optimised module's tasks, then settle their winners."""
    if missing := missing_on_host(settings.target.arch, settings.target.features):
        raise TilewrightError(
            f"Tuning runs code for {settings.target.cpu}, and this CPU lacks {', '.join(missing)}. "
            "Tune on a machine of that kind."
        )
    failed = 0

    def build(knobs: Mapping[Task, Knobs]) -> Model:
        return Model(assemble(fused, tasks, knobs, settings).artifact())

    with Database(db, create=True) as database:
        _register(database, fused, tasks, settings)
        with Workers(min(usable_cores(), _MOST_WORKERS)) as workers, _quiet_optuna():
            contests = _contests(
                database, tasks, settings, secrets.randbits(32) if seed is None else seed
            )
            trials = Trials(workers, database, machine_of(settings))
            while not budget.is_spent and (
                batch := _next_batch(contests, budget, 3 * len(workers))
            ):
                for record in trials.run(batch):
                    budget.used += 1
                    failed += record.failure is not None
                    watch(Progress("searching", budget, failed, contests))
                    if budget.is_spent:
                        break
            if not budget.is_spent:
                _log.info("Stopped after %d trials: nothing is left to try.", budget.used)
        watch(progress := Progress("timing the finalists in the model", budget, failed, contests))
        if budget.used:
            entrants = {c.search.task: _finalists(c, database, settings) for c in contests}
            database.rescore(machine_of(settings), hold_finals(entrants, build))
    return progress


def _register(
    database: Database, module: IRModule, tasks: Sequence[Task], settings: Settings
) -> None:
    described = ((task.key, task.name, format_prim_func(task.func, task.name)) for task in tasks)
    database.register(machine_of(settings), described)
    if source := module.source:
        options = {
            "shapes": source.shapes,
            "dims": source.dims,
            "threads": settings.threads,
            "target": settings.target.cpu,
            "math": settings.math,
        }
        database.remember_model(ModelEntry(source.path, source.digest, options))


def _contests(
    database: Database, tasks: Sequence[Task], settings: Settings, seed: int
) -> list[Contest]:
    machine = machine_of(settings)
    constants = ((b, task.calls) for task in tasks for b in task.func.inputs if b.constant)
    weights = sum(typical(TensorType(b.shape, b.dtype).nbytes) * calls for b, calls in constants)
    cold = weights > settings.target.l3_bytes / 4  # activations, and other cores, take the rest
    borrowed = best_records(database, tasks, settings)

    def contest(task: Task) -> Contest:
        records = database.best(task.key, machine, task.rule.version, settings.strict)
        seen = database.fingerprints(task.key, machine, task.rule.version)
        # Winners under an older rule, or for other threads, are good places to start.
        hints = database.best(task.key, machine, None, settings.strict, limit=2)
        hints += borrowed.get(task, ())[:1]
        search = Search(task, settings, seed, records, seen, [hint.knobs for hint in hints])
        if records:
            level = (records[0].score or 0) / PROGRESS
            search.since_progress = database.trials_since(
                level, task.key, machine, task.rule.version, settings.strict
            )
        return Contest(search, Bench(task.key, task.func, settings, cold), records)

    return list(map(contest, tasks))


def _finalists(contest: Contest, database: Database, settings: Settings) -> list[Record]:
    task, fingerprint = contest.search.task, contest.search.default.fingerprint
    default = database.find(task.key, machine_of(settings), task.rule.version, fingerprint)
    return finalists(contest.records, default)


def _next_batch(
    contests: Sequence[Contest], budget: Budget, size: int
) -> list[tuple[Contest, Candidate]]:
    batch: list[tuple[Contest, Candidate]] = []
    while len(batch) < min(size, budget.trials - budget.used):
        contest = max((c for c in contests if c.is_open), key=lambda c: c.priority, default=None)
        if contest is None:
            break
        if contest.search.since_progress < budget.patience and (candidate := contest.search.ask()):
            batch.append((contest, candidate))
        else:
            contest.is_open = False
    return batch


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
