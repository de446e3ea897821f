"""Runs each model of a night, then writes the summary and the report."""

import json
import logging
import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tilewright.base.files import replacing
from tilewright.database.nights import Outcome, add_outcome
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.nightly.folder import Folder
from tilewright.nightly.model_run import ModelRun
from tilewright.nightly.plan import Plan
from tilewright.report.page import Section, write_page

SUMMARY_VERSION = 1
# The gravest first.
EXIT_STATUS = {"interrupted": 130, "failed": 1, "regression": 3, "ok": 0}
# The seconds, and the share of the night, that are kept back for the summary and the report.
_WRITING_PER_MODEL, _MOST_WRITING, _SLACK = 0.1, 60, 0.01
_log = logging.getLogger(__name__)


def run_night(plan: Plan, start: float) -> dict[str, Any]:
    """Return the night's summary. Its time limit counts from `start`, on the monotonic clock."""
    folder = Folder(Path(plan.output))
    writing = min(1 + _WRITING_PER_MODEL * len(plan.model) + plan.time * _SLACK, _MOST_WRITING)
    with folder.held(timeout=plan.time / 2), Database(str(plan.db), create=True) as database:
        began_at = datetime.now(UTC)
        runs = [ModelRun(entry, database, folder, plan.regression) for entry in plan.model]
        interrupted = True
        try:
            _run_models(runs, database, began_at, start + plan.time - writing)
            interrupted = False
        finally:
            outcomes = [run.outcome for run in runs]
            status = "interrupted" if interrupted else _status(outcomes)
            summary = {
                "version": SUMMARY_VERSION,
                "status": status,
                "exit_status": EXIT_STATUS[status],
                "started": began_at.isoformat(timespec="seconds"),
                "seconds": time.monotonic() - start,
                "database": database.name,
                "models": [_summarised(outcome, folder) for outcome in outcomes],
            }
            with replacing(folder.path / "summary.json") as file:
                file.write(json.dumps(summary, indent=2).encode() + b"\n")
            sections = [Section.of([*t.history, t.outcome], t.profile) for t in runs]
            write_page(folder.path / "report.html", "Nightly report", database.name, sections)
    return summary


def share(now: float, deadline: float, models: int, least: float) -> tuple[float, float]:
    """Return the time by which the next model should end, and the time at which it is stopped.

    It gets an equal share of what is left for the remaining `models`. It may take twice that,
    so long as each of the others keeps `least` seconds.
    """
    equal = (deadline - now) / models
    return now + equal, max(now + equal, min(now + 2 * equal, deadline - (models - 1) * least))


def _run_models(
    runs: Sequence[ModelRun], database: Database, began_at: datetime, deadline: float
) -> None:
    # Those that were quick last time go first, so that the time they leave serves the slow.
    ordered = sorted(runs, key=lambda t: t.history[-1].seconds if t.history else math.inf)
    least = (deadline - time.monotonic()) / len(runs) / 2
    for number, run in enumerate(ordered):
        _log.info("%s: model %d of %d.", run.entry.name, number + 1, len(runs))
        try:
            run.take(began_at, *share(time.monotonic(), deadline, len(runs) - number, least))
        finally:  # it may have published before an interrupt
            _record(run, database)
        for note in run.outcome.notes:
            _log.info("%s: %s", run.entry.name, note)
        _log.info("%s: %s.", run.entry.name, run.outcome.status)


def _record(run: ModelRun, database: Database) -> None:
    try:
        add_outcome(database, run.outcome)
    except TilewrightError as error:
        run.outcome = run.outcome.noting(f"This night is not in the history. {error}")


def _status(outcomes: Sequence[Outcome]) -> str:
    found = {outcome.status for outcome in outcomes}
    return next((status for status in EXIT_STATUS if status in found), "ok")


def _summarised(outcome: Outcome, folder: Folder) -> dict[str, Any]:
    keys = ("name", "path", "status", "ms", "previous_ms", "trials", "failed", "seconds")
    keys_of_checks = ("changed", "digest", "reference", "error", "problem", "notes")
    build = folder.build(outcome.name)
    return {
        **{key: getattr(outcome, key) for key in keys + keys_of_checks},
        "measure": outcome.options.get("measure"),
        "target": outcome.machine.cpu,
        "threads": outcome.machine.threads,
        "output": str(build) if build.is_file() else None,
    }
