"""`tune`: spends a budget on a model's tasks, and keeps every trial in the database."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import optuna

from tilewright.compiler.building import assemble
from tilewright.compiler.choices import best_records, machine_of
from tilewright.database.outbox import Outbox
from tilewright.database.records import ModelEntry, Record
from tilewright.database.store import Database
from tilewright.files import PathLike, default_database
from tilewright.ir import IRModule
from tilewright.ir.printer import format_prim_func
from tilewright.ir.types import TensorType
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs, typical
from tilewright.settings import Settings
from tilewright.tasks import Task, extract_tasks
from tilewright.timing import race, runs_on_samples, sample_inputs
from tilewright.transform.pipeline import optimize
from tilewright.tuner.budget import Budget
from tilewright.tuner.finals import finalists, hold_finals
from tilewright.tuner.fleet import Fleet, open_fleet
from tilewright.tuner.measure import Bench
from tilewright.tuner.search import PROGRESS, Search
from tilewright.tuner.trials import Contest, Trials

Build: TypeAlias = Callable[[Mapping[Task, Knobs]], Model]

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
    with open_fleet(settings, scheduler) as fleet, Database(db, create=True) as database:
        searched = _search(fused, tasks, fleet, budget, database, seed, watch)
        watch(replace(searched, phase="timing the whole model"))
        best = best_records(database, tasks, fleet.settings)
        knobs = {task: record.knobs for task, (record, _) in best.items()}
        timing = partial(_time_model, _builder(fused, tasks, fleet), knobs)
        default, tuned = fleet.call(timing) or _sums_of_kernels(searched.contests)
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
    with open_fleet(settings, scheduler) as fleet, Database(db, create=True) as database:
        return _search(fused, tasks, fleet, budget, database, seed, watch)


def _search(
    fused: IRModule,
    tasks: Sequence[Task],
    fleet: Fleet,
    budget: Budget,
    database: Database,
    seed: int | None,
    watch: Callable[[Progress], None],
) -> Progress:
    settings, machine, failed = fleet.settings, machine_of(fleet.settings), 0
    described = [(task.key, task.name, format_prim_func(task.func, task.name)) for task in tasks]
    with Outbox(database, machine, described) as outbox, _quiet_optuna():
        _remember_model(database, fused, settings)
        seed = secrets.randbits(32) if seed is None else seed
        contests = _contests(database, tasks, settings, seed)
        watch(Progress("searching", budget, failed, contests))
        for record in Trials(fleet, contests, budget).run():
            outbox.add(record)
            failed += record.failure is not None
            watch(Progress("searching", budget, failed, contests))
        if not budget.is_spent:
            _log.info("Stopped after %d trials: nothing is left to try.", budget.used)
    watch(progress := Progress("timing the finalists in the model", budget, failed, contests))
    if budget.used:
        entrants = {c.search.task: _finalists(c, database, settings) for c in contests}
        finals = partial(hold_finals, entrants, _builder(fused, tasks, fleet))
        database.rescore(machine, fleet.call(finals))
    return progress


def _builder(fused: IRModule, tasks: Sequence[Task], fleet: Fleet) -> Build:
    """One that can be sent to a worker, since this machine may be unable to run the model."""
    return partial(_build, fused, tasks, fleet.settings)


def _build(
    fused: IRModule, tasks: Sequence[Task], settings: Settings, knobs: Mapping[Task, Knobs]
) -> Model:
    return Model(assemble(fused, tasks, knobs, settings).artifact())


def _time_model(build: Build, knobs: Mapping[Task, Knobs]) -> list[float]:
    """Milliseconds with the default schedules, and with these."""
    models = {"default": build({}), "tuned": build(knobs)}
    if not runs_on_samples(models["default"]):
        return []
    feeds = sample_inputs(models["default"])
    contenders = {name: partial(model.run, feeds) for name, model in models.items()}
    return [1e3 * seconds for seconds in race(contenders, 5, models["tuned"].threads).values()]


def _sums_of_kernels(contests: Sequence[Contest]) -> list[float]:
    _log.info(
        "The model does not run on made-up inputs, so its times are the sums of its kernels'."
    )
    timed = [(1e3 * c.search.task.calls * (c.best_seconds or 0), c.best_score) for c in contests]
    return [sum(ms / score for ms, score in timed if ms), sum(ms for ms, _ in timed)]


def _remember_model(database: Database, module: IRModule, settings: Settings) -> None:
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
        # A cluster's workers cache under this key, and serve other tuners too.
        bench = Bench(f"{task.key} {settings} {cold}", task.func, settings, cold)
        return Contest(search, bench, records)

    return list(map(contest, tasks))


def _finalists(contest: Contest, database: Database, settings: Settings) -> list[Record]:
    """From the database, which other tuners may have added to. Each schedule enters once."""
    task, default = contest.search.task, contest.search.default
    where = task.key, machine_of(settings), task.rule.version
    own = database.find(*where, default.fingerprint)
    distinct: dict[str, Record] = {}
    for record in database.best(*where, settings.strict):
        distinct.setdefault(record.fingerprint, record)
    return finalists(list(distinct.values()), distinct.get(default.fingerprint, own))


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
