"""Runs one model's part of a night in another process, so a crash or a hang ends only that."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from tilewright.backend import backends_for
from tilewright.base.units import format_duration
from tilewright.base.workers import Failure, Workers
from tilewright.database.nights import Outcome, Scope, history, recent_trials
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.nightly.folder import Folder
from tilewright.nightly.phases import DryRun, Phases, perform
from tilewright.nightly.plan import Entry
from tilewright.nightly.verdict import Incumbent
from tilewright.report.profile import Profile, recipe
from tilewright.tuner.budget import DEFAULT_TRIALS, Budget

T = TypeVar("T")
PATIENCE = 64  # trials of one task without a gain, after which it has converged
_LATER_BUILDS = 2  # after the tuning: the night's own, and the report's
_WITH_PLANS = 3  # multiplies that time, if the model has an error budget
_NEW_PROCESS = 2  # seconds kept back for starting a worker
_log = logging.getLogger(__name__)


class _OutOfTime(TilewrightError):
    """A phase did not end within its time limit."""


class ModelRun:
    """Runs one model. `outcome` and `profile` say how far it came, however it ends."""

    def __init__(self, entry: Entry, database: Database, folder: Folder, allowance: float) -> None:
        self.entry, self.database, self.allowance = entry, database, allowance
        self.folder, self.draft = folder, folder.draft(entry.name)
        machine = backends_for(entry.settings)[entry.settings.target.device].machine
        self.outcome = Outcome(entry.name, entry.path, machine, "skipped", recipe(entry))
        self.profile: Profile | None = None
        self.history = history(database, entry.name, machine)

    def take(self, began_at: datetime, end: float, limit: float) -> None:
        """Aim to finish by `end`, and stop at `limit`. `began_at` is when the night began."""
        start = time.monotonic()
        try:
            with Workers(1) as self._workers:
                dry_run = self._phase("check", limit, Phases.check)
                # After a search that had to be cut off, the judging starts in a new process.
                judging = time.monotonic() - start + dry_run.seconds + _NEW_PROCESS
                self._tune(dry_run, began_at, end - judging, limit - judging)
                self._publish(limit)
        except TilewrightError as error:
            self.outcome = replace(self.outcome, status="failed", problem=str(error))
        finally:
            spent = time.monotonic() - start
            self.outcome = replace(self.outcome, seconds=spent, measured_at=datetime.now(UTC))

    def _tune(self, dry_run: DryRun, began_at: datetime, end: float, limit: float) -> None:
        trials = self._trials_due(dry_run.scope, began_at)
        left = end - time.monotonic()
        afterwards = _LATER_BUILDS * dry_run.seconds
        if self.entry.budget is not None:  # no other model's trials give this one a plan
            trials, afterwards = max(trials, 1), afterwards * _WITH_PLANS
        seconds = min(max(left - afterwards, left / 2), self.entry.time or math.inf)
        if not trials:
            return self._note("Other models have had its trials tonight: it shares their kernels.")
        if seconds <= 0:
            return self._note("No time was left to search. Raise the night's `time`.")
        _log.info("%s: up to %d trials in %s.", self.entry.name, trials, format_duration(seconds))
        began = datetime.now(UTC)
        budget = Budget(trials, seconds, PATIENCE, counts_earlier_runs=True)
        try:
            self._count([self._phase("search", limit, Phases.tune, budget)])
        except BaseException as error:
            self._count(recent_trials(self.database, dry_run.scope, began))
            if not isinstance(error, _OutOfTime):
                raise
            self._note("The search was cut off. Its finished trials are kept.")

    def _count(self, counts: Sequence[tuple[int, int]]) -> None:
        measured, failed = (sum(count[n] for count in counts) for n in (0, 1))
        self.outcome = replace(self.outcome, trials=measured, failed=failed)

    def _trials_due(self, scope: Scope, began_at: datetime) -> int:
        """Return the trials to make. Those made tonight on a shared task count for each model."""
        wanted = self.entry.trials or DEFAULT_TRIALS
        shared = [count for count, _ in recent_trials(self.database, scope, began_at)]
        own = 1 - len(shared) / max(scope.tasks, 1)
        return max(wanted - sum(shared), math.ceil(wanted * own))

    def _publish(self, limit: float) -> None:
        name, build = self.entry.name, self.draft
        incumbent = Incumbent(self.folder.build(name), self.history, self.allowance, limit - 1)
        verdict = self._phase("build", limit, Phases.build, self.outcome, incumbent)
        if verdict.status == "published":
            build = self.folder.publish(name)
        self.outcome = verdict.noting(*self.outcome.notes)
        try:
            self.profile = self._phase("profile", limit, Phases.profile, build)
        except TilewrightError as error:
            self._note(str(error))

    def _phase(self, name: str, limit: float, phase: Callable[..., T], *args: Any) -> T:
        job = partial(perform, self.entry, self.draft, phase, *args)
        seconds = limit - time.monotonic()
        answer = self._workers.map([job], seconds)[0] if seconds > 0 else Failure("timeout", "")
        result, notes = (answer, []) if isinstance(answer, Failure) else answer
        self._note(*notes)
        if not isinstance(result, Failure):
            return result
        if result.reason == "refused":
            raise TilewrightError(result.detail)
        if result.reason == "timeout":
            raise _OutOfTime(f"The {name} did not end in time. Raise the night's `time`.")
        raise TilewrightError(
            f"The {name} crashed: {result.detail}. "
            "Unless memory ran out, this is a fault in Tilewright; please report it."
        )

    def _note(self, *notes: str) -> None:
        self.outcome = self.outcome.noting(*notes)
