"""Finds the knobs to build each task with, and never falls back in silence."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from tilewright.database.records import Machine, Record, winner
from tilewright.database.store import Database
from tilewright.errors import TilewrightError, TilewrightWarning, listed
from tilewright.schedule.knobs import Knobs, Space, replaying
from tilewright.settings import Settings
from tilewright.tasks import Task


class NoRecords(TilewrightError):
    """The database knows none of the kernels."""


def machine_of(settings: Settings) -> Machine:
    return Machine(settings.target.cpu, " ".join(settings.target.features), settings.threads)


def best_records(
    database: Database, tasks: Sequence[Task], settings: Settings
) -> dict[Task, tuple[Record, Machine]]:
    """Each task's best record, from the nearest number of threads that has one."""
    own = machine_of(settings)
    alike = [m for m in database.machines() if replace(m, threads=own.threads) == own]
    found = {}
    for machine in sorted(alike, key=lambda m: abs(m.threads - own.threads)):
        for task in (task for task in tasks if task not in found):
            records = database.best(task.key, machine, task.rule.version, settings.strict)
            if record := _sound_winner(task, records, replace(settings, threads=machine.threads)):
                found[task] = record, machine
    return found


def _sound_winner(task: Task, records: list[Record], settings: Settings) -> Record | None:
    """A record may have come from outside, and only its rule knows what the knobs may be."""
    while record := winner(records):
        space = Space(settings, replaying(record.knobs))
        task.rule.apply(task.func, space)
        refused = [f"{k}={v}" for k, v in record.knobs.items() if space.chosen.get(k) != v]
        if not refused:
            break
        warnings.warn(
            f"The record {record.id} of {task.name!r} is passed over: this kernel offers no "
            f"{listed(refused)}. Delete it from the database or export that it came from.",
            TilewrightWarning,
            stacklevel=2,
        )
        records = [other for other in records if other is not record]
    return record


def best_knobs(
    database: Database, tasks: Sequence[Task], settings: Settings, strict: bool
) -> dict[Task, Knobs]:
    found = best_records(database, tasks, settings)
    if tasks and not found:
        others = ", ".join(dict.fromkeys(machine.cpu for machine in database.machines()))
        raise NoRecords(
            f"The database {database.name} has no record for this model at these shapes, on "
            f"{settings.target.cpu} with {settings.math} math (its CPUs: {others or 'none'}). "
            "Run `tune` with the same options first."
        )
    problems = []
    if missing := [task.name for task in tasks if task not in found]:
        problems.append(f"There is no record for these kernels: {listed(missing)}.")
    if counts := {machine.threads for _, machine in found.values()} - {settings.threads}:
        borrowed = [task.name for task, (_, m) in found.items() if m.threads in counts]
        problems.append(
            f"These kernels were tuned for {' or '.join(map(str, sorted(counts)))} thread(s), "
            f"not {settings.threads}: {listed(borrowed)}."
        )
    remedy = f"Run `tune --threads {settings.threads}` to add records."
    if problems and strict:
        raise TilewrightError(" ".join([*problems, remedy]))
    for problem in problems:
        fallback = "They get their defaults. " * (problem is problems[0] and bool(missing))
        warnings.warn(f"{problem} {fallback}{remedy}", TilewrightWarning, stacklevel=3)
    return {task: record.knobs for task, (record, _) in found.items()}
