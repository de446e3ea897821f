"""One model's turn. It works in another process, so that a crash or a hang ends only this turn."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from tilewright.compiler.kin import machine_of
from tilewright.database.nights import Outcome, Scope, history, recent_trials
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.nightly.folder import Folder
from tilewright.nightly.plan import Entry
from tilewright.nightly.verdict import Incumbent
from tilewright.nightly.workshop import Rehearsal, Workshop, perform
from tilewright.report.portrait import Portrait, recipe
from tilewright.tuner.budget import DEFAULT_TRIALS, Budget
from tilewright.tuner.workers import Failure, Workers
from tilewright.units import format_duration

T = TypeVar("T")
PATIENCE = 64  # trials of one task without a gain, after which it has converged
_log = logging.getLogger(__name__)


class _OutOfTime(TilewrightError):
    pass


class Turn:
    """`outcome` and `portrait` say how far it came, however it ends."""

    def __init__(self, entry: Entry, database: Database, folder: Folder, allowance: float) -> None:
        self.entry, self.database, self.allowance = entry, database, allowance
        self.folder, self.draft = folder, folder.draft(entry.name)
        machine = machine_of(entry.settings)
        self.outcome = Outcome(entry.name, entry.path, machine, "skipped", recipe(entry))
        self.portrait: Portrait | None = None
        self.history = history(database, entry.name, machine)

    def take(self, dusk: datetime, end: float, limit: float) -> None:
        """Aim to finish by `end`, and stop at `limit`. `dusk` is when the night began."""
        start = time.monotonic()
        try:
            with Workers(1) as self._workers:
                rehearsal = self._step("check", limit, Workshop.rehearse)
                # After a search that had to be cut off, the judging starts in a new process.
                judging = time.monotonic() - start + rehearsal.seconds + 2
                self._tune(rehearsal, dusk, end - judging, limit - judging)
                self._deliver(limit)
        except TilewrightError as error:
            self.outcome = replace(self.outcome, status="failed", problem=str(error))
        finally:
            spent = time.monotonic() - start
            self.outcome = replace(self.outcome, seconds=spent, measured_at=datetime.now(UTC))

    def _tune(self, rehearsal: Rehearsal, dusk: datetime, end: float, limit: float) -> None:
        trials = self._trials_due(rehearsal.scope, dusk)
        left = end - time.monotonic()
        # The finals make and time five builds, and the report needs the time of about one.
        seconds = min(max(left - 6 * rehearsal.seconds - 11, left / 2), self.entry.time or math.inf)
        if not trials:
            return self._note("Other models have had its trials tonight: it shares their kernels.")
        if seconds <= 0:
            return self._note("No time was left to search. Raise the night's `time`.")
        _log.info("%s: up to %d trials in %s.", self.entry.name, trials, format_duration(seconds))
        began, budget = datetime.now(UTC), Budget(trials, seconds, PATIENCE, remembers=True)
        try:
            self._count([self._step("search", limit, Workshop.tune, budget)])
        except BaseException as error:
            self._count(recent_trials(self.database, rehearsal.scope, began))
            if not isinstance(error, _OutOfTime):
                raise
            self._note("The search was cut off. Its finished trials are kept.")

    def _count(self, counts: Sequence[tuple[int, int]]) -> None:
        measured, failed = (sum(count[n] for count in counts) for n in (0, 1))
        self.outcome = replace(self.outcome, trials=measured, failed=failed)

    def _trials_due(self, scope: Scope, dusk: datetime) -> int:
        """Tonight's trials of a task count for every model with it. Other tasks keep a share."""
        wanted = self.entry.trials or DEFAULT_TRIALS
        shared = [count for count, _ in recent_trials(self.database, scope, dusk)]
        own = 1 - len(shared) / max(scope.tasks, 1)
        return max(wanted - sum(shared), math.ceil(wanted * own))

    def _deliver(self, limit: float) -> None:
        name, build = self.entry.name, self.draft
        incumbent = Incumbent(self.folder.build(name), self.history, self.allowance, limit - 1)
        verdict = self._step("build", limit, Workshop.challenge, self.outcome, incumbent)
        if verdict.status == "published":
            build = self.folder.publish(name)
        self.outcome = verdict.noting(*self.outcome.notes)
        try:
            self.portrait = self._step("profile", limit, Workshop.portray, build)
        except TilewrightError as error:
            self._note(str(error))

    def _step(self, name: str, limit: float, step: Callable[..., T], *args: Any) -> T:
        job = partial(perform, self.entry, self.draft, step, *args)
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
