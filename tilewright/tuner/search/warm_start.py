"""Starts each task's search from the stored records of that task and of similar ones."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, product

from tilewright.bench.timing import SIGNIFICANT
from tilewright.compiler.tasks.extraction import Task
from tilewright.compiler.tasks.features import distance
from tilewright.database.records import TaskEntry, winner
from tilewright.database.store import Database
from tilewright.schedule.knobs import Chooser, replaying
from tilewright.tuner.search.candidates import resolve
from tilewright.tuner.search.deltas import applying
from tilewright.tuner.search.descent import Search
from tilewright.tuner.search.state import TaskState

_MOST_RECORDS = 96  # records of earlier runs, as many as a study keeps
_HINTS = 3  # each costs a trial, and a task gets few
_FARTHEST = 2.5  # beyond this distance, a winner is no better a guess than the default
_MOST_SIMILAR = 12  # similar tasks to look up, since many have no winner but their default
_MOST_MACHINES = 2  # as a rule this one, and the same CPU with the nearest number of threads


def start_tasks(database: Database, tasks: Sequence[Task], seed: int) -> list[TaskState]:
    stored = database.tasks()

    def start(task: Task) -> TaskState:
        is_strict = task.backend.settings.is_strict
        records = database.best(*task.record_key, is_strict, _MOST_RECORDS)
        hints = list(islice(_hints(database, task, stored), _HINTS))
        seen = database.fingerprints(*task.record_key)
        search = Search(partial(resolve, task), f"{seed} {task.key}", records, seen, hints)
        if records:
            level = (records[0].score or 0) * SIGNIFICANT
            search.since_progress = database.trials_since(level, *task.record_key, is_strict)
        default = database.find(*task.record_key, search.default.fingerprint)
        return TaskState(task, search, records, default.score if default else None)

    return list(map(start, tasks))


def _hints(database: Database, task: Task, stored: Sequence[TaskEntry]) -> Iterator[Chooser]:
    """Yield the task's own winners for other threads or an older rule, then similar tasks'."""
    gaps = sorted((distance(task.features, each.traits or {}), each.key) for each in stored)
    similar = [key for gap, key in gaps[:_MOST_SIMILAR] if gap <= _FARTHEST and key != task.key]
    machines, is_strict = task.backend.serving(database.machines()), task.backend.settings.is_strict
    for key, machine in product([task.key, *similar], machines[:_MOST_MACHINES]):
        best = winner(database.best(key, machine, None, is_strict))
        if best is None or (key, machine, best.rule_version) == task.record_key:
            continue
        if key == task.key:
            yield replaying(best.knobs)
        elif best.departures:
            yield applying(best.departures)
