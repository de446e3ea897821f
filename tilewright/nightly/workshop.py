"""The steps of one model's night. They run in a worker process, which may be lost between any two.

So each step makes again whatever it needs and does not find.
"""

import logging
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TypeVar

from tilewright.compiler.building import assemble, say_what_stays_on_the_cpu
from tilewright.compiler.choices import best_records
from tilewright.compiler.kin import on_this_machine
from tilewright.database.nights import Outcome, Scope
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.frontend.loading import import_model
from tilewright.nightly.plan import Entry
from tilewright.nightly.reference import Reference
from tilewright.nightly.verdict import Incumbent, judge
from tilewright.report.portrait import Portrait, portray, scope_of
from tilewright.runtime.model import Model, load
from tilewright.schedule.knobs import Knobs
from tilewright.target import missing_on_host
from tilewright.tasks import Task, extract_tasks
from tilewright.transform.pipeline import optimize
from tilewright.tuner.budget import Budget
from tilewright.tuner.tuning import run_search
from tilewright.tuner.workers import Failure

T = TypeVar("T")
_RUNS_TO_TIME = 12  # of a model that is too slow for more


@dataclass(frozen=True)
class Rehearsal:
    scope: Scope
    seconds: float  # to make one build and time it


class Workshop:
    def __init__(self, entry: Entry, draft: Path) -> None:
        self.entry, self.draft, self.settings = entry, draft, on_this_machine(entry.settings)
        target = self.settings.target
        if missing := missing_on_host(target.arch, target.features):
            raise TilewrightError(
                f"A build for {target.cpu} cannot be checked or timed on this CPU, which lacks "
                f"{', '.join(missing)}. Run this model's night on a machine of that kind."
            )
        self.module = import_model(entry.path, entry)
        self.fused = optimize(self.module, self.settings)
        self.tasks = extract_tasks(self.fused)
        say_what_stays_on_the_cpu(self.tasks, self.settings)
        self._reference: Reference | None = None

    def rehearse(self) -> Rehearsal:
        """Find a broken model before any trial is spent on it, and learn what a build costs."""
        start = time.monotonic()
        model = self._build({})
        building = time.monotonic() - start
        reference = self._reference_for(model)
        start = time.monotonic()
        reference.check(model)
        running = time.monotonic() - start
        return Rehearsal(scope_of(self.tasks, self.settings), building + _RUNS_TO_TIME * running)

    def tune(self, budget: Budget) -> tuple[int, int]:
        """How many trials were measured, and how many of them failed."""
        entry = self.entry
        work = self.fused, self.tasks, self.settings
        progress = run_search(*work, budget, str(entry.db), entry.seed, scheduler=entry.scheduler)
        return budget.used, progress.failed

    def challenge(self, outcome: Outcome, incumbent: Incumbent) -> Outcome:
        """Write the best build as the draft, and say whether to publish it."""
        self._build(self._knobs).save(self.draft)
        if untuned := len(self.tasks) - len(self._knobs):
            outcome = outcome.noting(f"{untuned} of {len(self.tasks)} kernels are not tuned yet.")
        assert self.module.source is not None
        outcome = replace(outcome, digest=self.module.source.digest)
        return judge(outcome, self.draft, self._reference_for(load(self.draft)), incumbent)

    def portray(self, build: Path) -> Portrait:
        model = load(build)
        running = model, self._reference_for(model).feeds
        with Database(str(self.entry.db)) as database:
            return portray(database, self.tasks, self._knobs, self.settings, running)

    @cached_property
    def _knobs(self) -> dict[Task, Knobs]:
        with Database(str(self.entry.db)) as database:
            found = best_records(database, self.tasks, self.settings)
        return {task: record.knobs for task, (record, _) in found.items()}

    def _build(self, knobs: Mapping[Task, Knobs]) -> Model:
        return Model(assemble(self.fused, self.tasks, knobs, self.settings).artifact())

    def _reference_for(self, model: Model) -> Reference:
        self._reference = self._reference or Reference.of(self.entry, self.module, model)
        return self._reference


_workshops: dict[Path, Workshop] = {}


def perform(
    entry: Entry, draft: Path, step: Callable[..., T], *args: Any
) -> tuple[T | Failure, list[str]]:
    """What a worker is sent. Gives the step's result, and the notes and warnings that it made."""
    log, notes = logging.getLogger("tilewright"), BufferingHandler(capacity=1000)
    log.setLevel(logging.INFO)
    log.handlers = [notes]
    warnings.showwarning = lambda message, *_, **__: log.info("%s", message)
    result: T | Failure
    try:
        if draft not in _workshops:
            _workshops[draft] = Workshop(entry, draft)
        result = step(_workshops[draft], *args)
    except TilewrightError as error:
        result = Failure("refused", str(error))
    return result, [record.getMessage() for record in notes.buffer]
