"""Defines the phases of one model's night: check, tune, build and profile.

The worker that runs them may be replaced between any two, so each recomputes what it finds missing.
"""

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TypeVar

from tilewright.base.target import missing_on_host
from tilewright.base.workers import Failure
from tilewright.bench.runs import played, runs_of
from tilewright.bench.samples import checked, first_sample, shapes_in
from tilewright.compiler.building import load_fleet
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.plans import at_point, stored_curve
from tilewright.compiler.tasks.extraction import Task
from tilewright.compiler.tasks.records import recorded_knobs
from tilewright.database.nights import Outcome, Scope
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.nightly.budget_check import BudgetCheck
from tilewright.nightly.plan import Entry
from tilewright.nightly.reference import Reference
from tilewright.nightly.verdict import Incumbent, judge
from tilewright.report.profile import Profile, profile_of, scope_of
from tilewright.runtime.model import Model, load
from tilewright.schedule.knobs import Knobs
from tilewright.tuner.budget import Budget
from tilewright.tuner.precision.planning import enough_samples
from tilewright.tuner.tune import tune_model
from tilewright.tuner.tuning import Tuning

T = TypeVar("T")
_RUNS_TO_TIME = 12  # the fewest runs that timing a slow model takes
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DryRun:
    scope: Scope
    seconds: float  # to make one build and time it


class Phases:
    def __init__(self, entry: Entry, draft: Path) -> None:
        self.entry, self.draft = entry, draft
        first, *others = load_fleet(entry.path, entry, None, shapes_in(entry.inputs))
        self.compilation, self._others = first.attached(), [each.settings for each in others]
        self._reference: Reference | None = None

    def check(self) -> DryRun:
        """Find a broken model before any trial is spent on it, and learn what a build costs."""
        self.compilation.warn_of_limits()
        start = time.monotonic()
        model = self.compilation.build({})
        building = time.monotonic() - start
        reference = self._reference_for(model)
        start = time.monotonic()
        reference.check(model)
        running = time.monotonic() - start
        return DryRun(scope_of(self.compilation), building + _RUNS_TO_TIME * running)

    def tune(self, budget: Budget) -> tuple[int, int]:
        """Return how many trials were measured, and how many of them failed."""
        entry = self.entry
        here = [s for s in self._others if not missing_on_host(s.target.arch, s.target.features)]
        fleet = [s.target_name for s in (self.compilation.settings, *self._others) if self._others]

        runs = []
        if entry.inputs:
            model = self.compilation.build({})
            with contextlib.suppress(TilewrightError):  # the check also takes NaN, and defaults
                sample = checked(first_sample(Path(entry.inputs), model), model)
                runs = runs_of(model, played(model, sample)[0])

        def tuning(done: int) -> Tuning:
            share = budget.part(1 + len(here) - done, math.ceil(budget.trials / (1 + len(here))))
            return Tuning(share, entry.db, entry.seed, entry.scheduler, fleet=fleet, runs=runs)

        if entry.budget is None:
            results = [tuning(0).run(self.compilation, times_the_model=False)]
        else:
            asked = entry.inputs, entry.budget, entry.measure
            results = [tune_model(tuning(0), self.compilation, *asked)]
        for done, settings in enumerate(here, 1):
            planned = self._planned.retargeted(settings)
            results.append(tuning(done).run(planned, times_the_model=False))
        return sum(result.trials for result in results), sum(result.failed for result in results)

    def build(self, outcome: Outcome, incumbent: Incumbent) -> Outcome:
        """Write the best build as the draft, and return the verdict on publishing it."""
        others = list(map(self._planned.retargeted, self._others))
        knobs = {t: k for each in (self._planned, *others) for t, k in self._knobs(each).items()}
        self._planned.build(knobs, others).save(self.draft)
        count, source = len(self._planned.tasks) * (1 + len(others)), self.compilation.module.source
        if untuned := count - len(knobs):
            outcome = outcome.noting(f"{untuned} of {count} kernels are not tuned yet.")
        assert source is not None
        outcome = replace(outcome, digest=source.digest)
        reference = self._budget_check or self._reference_for(load(self.draft))
        return judge(outcome, self.draft, reference, incumbent)

    def profile(self, build: Path) -> Profile:
        # The build in place may be of another plan than tonight's, and so have other kernels.
        knobs = self._knobs(self._planned)
        model = self._planned.build(knobs) if self._budget_check else load(build)
        running = model, self._reference_for(model).feeds
        with Database(str(self.entry.db)) as database:
            return profile_of(database, self._planned, knobs, running)

    def _knobs(self, compilation: Compilation) -> dict[Task, Knobs]:
        with Database(str(self.entry.db)) as database:
            return recorded_knobs(database, compilation.tasks)

    @cached_property
    def _budget_check(self) -> BudgetCheck | None:
        entry = self.entry
        if entry.budget is None or entry.inputs is None:
            return None
        samples = enough_samples(entry.inputs, self.compilation)
        return BudgetCheck(samples, entry.budget, entry.measure or "l2", entry.tolerance)

    @cached_property
    def _planned(self) -> Compilation:
        """Return the model at the fastest stored plan that meets its budget tonight."""
        if not (check := self._budget_check) or (budget := self.entry.budget) is None:
            return self.compilation
        with Database(str(self.entry.db)) as database:
            stored = stored_curve(self.compilation, database)
        curve = stored and stored.in_measure(check.measure)
        for point in reversed(curve.points if curve else []):
            if curve and point.variants and point.error <= budget:
                planned = at_point(self.compilation, curve, point, budget)
                try:
                    check.check(planned.build(self._knobs(planned)))
                    return planned
                except TilewrightError as error:
                    _log.info("A stored plan no longer holds on the samples. %s", error)
        _log.info("No narrower plan is confirmed within %g, so the build is float32.", budget)
        return self.compilation

    def _reference_for(self, model: Model) -> Reference:
        if self._reference is None:
            self._reference = Reference.of(self.entry, self.compilation.module, model)
        return self._reference


_phases: dict[Path, Phases] = {}


def perform(
    entry: Entry, draft: Path, phase: Callable[..., T], *args: Any
) -> tuple[T | Failure, list[str]]:
    """Run a phase in a worker. Return its result, and the notes and warnings that it made."""
    log, notes = logging.getLogger("tilewright"), BufferingHandler(capacity=1000)
    log.setLevel(logging.INFO)
    log.handlers = [notes]
    warnings.showwarning = lambda message, *_, **__: log.info("%s", message)
    result: T | Failure
    try:
        if draft not in _phases:
            _phases[draft] = Phases(entry, draft)
        result = phase(_phases[draft], *args)
    except TilewrightError as error:
        result = Failure("refused", str(error))
    return result, [record.getMessage() for record in notes.buffer]
