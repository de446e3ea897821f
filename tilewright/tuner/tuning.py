"""`tune`: spends a budget on a model's tasks, and keeps every trial in the database."""

import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import optuna
import threadpoolctl

from tilewright.compiler.assemble import Assembly
from tilewright.compiler.building import compile_task, say_what_stays_on_the_cpu
from tilewright.compiler.choices import best_records
from tilewright.compiler.kin import entry_of, machine_of
from tilewright.compiler.single import Compiled
from tilewright.database.outbox import Outbox
from tilewright.database.records import ModelEntry, Record, winner
from tilewright.database.store import Database
from tilewright.files import PathLike, default_database
from tilewright.ir import IRModule
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs
from tilewright.settings import Settings
from tilewright.tasks import Task, by_device, extract_tasks
from tilewright.timing import in_lockstep, runs_on_samples, sample_inputs
from tilewright.transform.pipeline import optimize
from tilewright.tuner.budget import Budget
from tilewright.tuner.contest import Contest
from tilewright.tuner.finals import Build, finalists, hold_finals, outsiders
from tilewright.tuner.fleet import Fleet, open_fleet
from tilewright.tuner.opening import open_contests
from tilewright.tuner.trials import Trials

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneResult:
    tasks: int
    trials: int  # measured by this run
    failed: int
    seconds: float
    default_ms: float  # the whole model, timed at the end
    tuned_ms: float
    kernels_ms: float = 0  # the sum of the best kernels' times, each timed alone


@dataclass(frozen=True)
class Progress:
    phase: str
    budget: Budget
    failed: int
    contests: Sequence[Contest]

    @property
    def estimate(self) -> float | None:
        """The model's latency, once every task has a time."""
        times = [(c.best_seconds, c.task.calls) for c in self.contests]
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
    place: Mapping[str, str] | None = None,
) -> TuneResult:
    """Measure `trials` more candidates (500 by default), or search for a `time` such as "20m"."""
    settings, budget = Settings.of(target, threads, math, place), Budget.of(trials, time)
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
    fused = optimize(module, settings)
    tasks = extract_tasks(fused)
    say_what_stays_on_the_cpu(tasks, settings)
    with open_fleet(settings, scheduler) as fleet, Database(db, create=True) as database:
        searched, build = _search(fused, tasks, fleet, budget, database, seed, watch)
        watch(replace(searched, phase="timing the whole model"))
        best = best_records(database, tasks, fleet.settings)
        knobs = {task: record.knobs for task, (record, _) in best.items()}
        timing = partial(_time_model, build, knobs)
        whole = fleet.call(timing)
    if not whole:
        _log.info("The model does not run on made-up inputs, so its times are its kernels' sums.")
    sums = _sums_of_kernels(searched.contests)
    (default, tuned), failed = whole or sums, searched.failed
    return TuneResult(len(tasks), budget.used, failed, budget.elapsed, default, tuned, sums[1])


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
        return _search(fused, tasks, fleet, budget, database, seed, watch)[0]


def _search(
    fused: IRModule,
    tasks: Sequence[Task],
    fleet: Fleet,
    budget: Budget,
    database: Database,
    seed: int | None,
    watch: Callable[[Progress], None],
) -> tuple[Progress, Build]:
    settings, failed = fleet.settings, 0
    groups = by_device(tasks, settings).items()
    entries = {machine_of(own): list(map(entry_of, group)) for own, group in groups}
    with Outbox(database, entries) as outbox, _discreetly():
        _remember_model(database, fused, settings)
        seed = secrets.randbits(32) if seed is None else seed
        contests = open_contests(database, tasks, settings, seed)
        champions = {contest: winner(contest.records) for contest in contests}
        watch(Progress("searching", budget, failed, contests))
        for machine, record in Trials(fleet, contests, budget).run():
            outbox.add(machine, record)
            failed += record.failure is not None
            watch(Progress("searching", budget, failed, contests))
        if not budget.is_spent:
            _say_why_it_stopped(budget, contests)
    watch(progress := Progress("timing the finalists in the model", budget, failed, contests))
    build = _Builder(fused, contests, settings)
    if budget.used:
        # Inside a model, a GPU's kernels could be timed only by the host's clock, which is coarser.
        on_cpu = {c: champion for c, champion in champions.items() if not c.task.on_gpu}
        _settle(on_cpu, build, fleet, database)
    return progress, build


def _settle(
    champions: Mapping[Contest, Record | None], build: Build, fleet: Fleet, database: Database
) -> None:
    fields = {contest: _field(contest, database) for contest in champions}
    entrants = {c.task: finalists(*fields[c], champion) for c, champion in champions.items()}
    revised = fleet.call(partial(hold_finals, entrants, build))
    for contest, (records, _) in fields.items():
        revised += outsiders(records, [r for r in revised if r.task == contest.task.key])
    database.rescore(machine_of(fleet.settings), revised)


def _say_why_it_stopped(budget: Budget, contests: Sequence[Contest]) -> None:
    endings = Counter(contest.ending for contest in contests)
    tally = ", ".join(f"{count} {ending}" for ending, count in endings.items()) or "none"
    _log.info("Stopped after %d trials: nothing is left to gain. Tasks: %s.", budget.used, tally)


class _Builder:
    """Reuses the kernels of the trials. It can be sent to a machine that runs the model."""

    def __init__(self, fused: IRModule, contests: Sequence[Contest], settings: Settings) -> None:
        self._fused, self._settings = fused, settings
        self._defaults = {contest.task: contest.search.default.knobs for contest in contests}
        self._kernels: dict[Hashable, Compiled] = {}
        self._sums: dict[Hashable, np.ndarray] = {}
        self._untuned: Model | None = None  # both the finals and the last timing need it
        for c in contests:
            known = [(r.fingerprint, r.knobs) for r in c.records]
            for fingerprint, knobs in (
                *known,
                (c.search.default.fingerprint, self._defaults[c.task]),
            ):
                if fingerprint in c.kernels:
                    self._kernels[c.task, frozenset(knobs.items())] = c.kernels[fingerprint]

    def __call__(self, knobs: Mapping[Task, Knobs]) -> Model:
        if (wanted := {**self._defaults, **knobs}) != self._defaults:
            return self._assemble(wanted)
        self._untuned = self._untuned or self._assemble(wanted)
        return self._untuned

    def _assemble(self, knobs: Mapping[Task, Knobs]) -> Model:
        kernels = {task: self._kernel(task, own) for task, own in knobs.items()}
        return Model(Assembly(self._fused, kernels, self._settings, sums=self._sums).artifact())

    def _kernel(self, task: Task, knobs: Knobs) -> Compiled:
        if (key := (task, frozenset(knobs.items()))) not in self._kernels:
            self._kernels[key] = compile_task(task, knobs, self._settings)
        return self._kernels[key]


def _time_model(build: Build, knobs: Mapping[Task, Knobs]) -> list[float]:
    """Milliseconds with the default schedules, and with these."""
    models = {"default": build({}), "tuned": build(knobs)}
    if not runs_on_samples(models["default"]):
        return []
    feeds = sample_inputs(models["default"])
    contenders = {name: partial(model.run, feeds) for name, model in models.items()}
    return [1e3 * seconds for seconds in in_lockstep(contenders, 2).values()]


def _sums_of_kernels(contests: Sequence[Contest]) -> list[float]:
    timed = [(1e3 * c.task.calls * (c.best_seconds or 0), c.best_score) for c in contests]
    return [sum(ms / score for ms, score in timed if ms), sum(ms for ms, _ in timed)]


def _remember_model(database: Database, module: IRModule, settings: Settings) -> None:
    if source := module.source:
        options = {"shapes": source.shapes, "dims": source.dims, **settings.options}
        database.remember_model(ModelEntry(source.path, source.digest, options))


def _field(contest: Contest, database: Database) -> tuple[list[Record], Record | None]:
    """The best schedules, and the default. Other tuners may have added to the database."""
    task, default = contest.task, contest.search.default
    where = task.key, contest.machine, task.rule.version
    own = database.find(*where, default.fingerprint)
    distinct: dict[str, Record] = {}
    for record in database.best(*where, contest.bench.settings.strict, limit=96):
        distinct.setdefault(record.fingerprint, record)
    return list(distinct.values()), distinct.get(default.fingerprint, own)


@contextlib.contextmanager
def _discreetly() -> Iterator[None]:
    """Optuna says nothing, and no BLAS thread spins on while a kernel is timed."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with threadpoolctl.threadpool_limits(1, "blas"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
