"""The night: gives each model its turn, then writes the summary and the report."""

import json
import logging
import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tilewright.database.nights import Outcome, add_outcome
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.files import replacing
from tilewright.nightly.folder import Folder
from tilewright.nightly.plan import Plan
from tilewright.nightly.turn import Turn
from tilewright.report.page import Section, write_page

SUMMARY_VERSION = 1
# The gravest first.
EXIT_STATUS = {"interrupted": 130, "failed": 1, "regression": 3, "ok": 0}
_log = logging.getLogger(__name__)


def run_night(plan: Plan, start: float) -> dict[str, Any]:
    """Gives the summary. The time limit counts from `start`, on the monotonic clock."""
    folder = Folder(Path(plan.output))
    writing = min(1 + 0.1 * len(plan.model) + plan.time / 100, 60)
    with folder.held(patience=plan.time / 2), Database(str(plan.db), create=True) as database:
        dusk = datetime.now(UTC)
        turns = [Turn(entry, database, folder, plan.regression) for entry in plan.model]
        interrupted = True
        try:
            _take_turns(turns, database, dusk, start + plan.time - writing)
            interrupted = False
        finally:
            outcomes = [turn.outcome for turn in turns]
            status = "interrupted" if interrupted else _status(outcomes)
            summary = {
                "version": SUMMARY_VERSION,
                "status": status,
                "exit_status": EXIT_STATUS[status],
                "started": dusk.isoformat(timespec="seconds"),
                "seconds": time.monotonic() - start,
                "database": database.name,
                "models": [_summarised(outcome, folder) for outcome in outcomes],
            }
            with replacing(folder.path / "summary.json") as file:
                file.write(json.dumps(summary, indent=2).encode() + b"\n")
            sections = [Section.of([*t.history, t.outcome], t.portrait) for t in turns]
            write_page(folder.path / "report.html", "Nightly report", database.name, sections)
    return summary


def share(now: float, dawn: float, models: int, least: float) -> tuple[float, float]:
    """When the next of so many turns should end, and when it must.

    It gets an equal share of what is left. Rather than fail, it may take up to as much again, so
    long as each of the others keeps the `least` seconds.
    """
    equal = (dawn - now) / models
    return now + equal, max(now + equal, min(now + 2 * equal, dawn - (models - 1) * least))


def _take_turns(turns: Sequence[Turn], database: Database, dusk: datetime, dawn: float) -> None:
    # Those that were quick last time go first, so that the time they leave serves the slow.
    ordered = sorted(turns, key=lambda t: t.history[-1].seconds if t.history else math.inf)
    least = (dawn - time.monotonic()) / len(turns) / 2
    for number, turn in enumerate(ordered):
        _log.info("%s: model %d of %d.", turn.entry.name, number + 1, len(turns))
        try:
            turn.take(dusk, *share(time.monotonic(), dawn, len(turns) - number, least))
        finally:  # it may have published before an interrupt
            _record(turn, database)
        for note in turn.outcome.notes:
            _log.info("%s: %s", turn.entry.name, note)
        _log.info("%s: %s.", turn.entry.name, turn.outcome.status)


def _record(turn: Turn, database: Database) -> None:
    try:
        add_outcome(database, turn.outcome)
    except TilewrightError as error:
        turn.outcome = turn.outcome.noting(f"This night is not in the history. {error}")


def _status(outcomes: Sequence[Outcome]) -> str:
    found = {outcome.status for outcome in outcomes}
    return next((status for status in EXIT_STATUS if status in found), "ok")


def _summarised(outcome: Outcome, folder: Folder) -> dict[str, Any]:
    keys = ("name", "path", "status", "ms", "previous_ms", "trials", "failed", "seconds")
    keys_of_checks = ("changed", "digest", "reference", "error", "problem", "notes")
    build = folder.build(outcome.name)
    return {
        **{key: getattr(outcome, key) for key in keys + keys_of_checks},
        "target": outcome.machine.cpu,
        "threads": outcome.machine.threads,
        "output": str(build) if build.is_file() else None,
    }
