"""Finds the knobs to build each task with, and never falls back in silence."""

import logging
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.compiler.kin import Kin, machine_of, machines_like
from tilewright.database.records import Machine, Record, winner
from tilewright.database.store import Database
from tilewright.errors import TilewrightError, TilewrightWarning, listed
from tilewright.schedule.departures import departing
from tilewright.schedule.knobs import ALGORITHM, Knobs, Space, replaying
from tilewright.schedule.strain import HOPELESS, strain_of
from tilewright.settings import Settings
from tilewright.tasks import Task, by_device

_CLOSE_KIN = 0.75
_REAL_GAIN = 0.97  # of the default's score
_log = logging.getLogger(__name__)


class Choices(NamedTuple):
    knobs: Mapping[Task, Knobs]
    tuned: Collection[Task]  # the others' knobs are borrowed


class NoRecords(TilewrightError):
    """The database knows none of the kernels."""


def best_records(
    database: Database, tasks: Sequence[Task], settings: Settings
) -> dict[Task, tuple[Record, Machine]]:
    """Each task's best record, from the nearest number of threads that has one."""
    found = {}
    for own, group in by_device(tasks, settings).items():
        for machine in machines_like(database, machine_of(own)):
            for task in (task for task in group if task not in found):
                records = database.best(task.key, machine, task.rule.version, own.strict)
                if record := _sound_winner(task, records, replace(own, threads=machine.threads)):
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
) -> Choices:
    found = best_records(database, tasks, settings)
    if tasks and not found:
        others = ", ".join(dict.fromkeys(machine.cpu for machine in database.machines()))
        raise NoRecords(
            f"The database {database.name} has no record for this model at these shapes, on "
            f"{settings.target_name} with {settings.math} math (its targets: {others or 'none'}). "
            "Run `tune` with the same options first."
        )
    missing = [task for task in tasks if task not in found]
    loans: dict[Task, Knobs] = {}
    for own, group in by_device([] if strict else missing, settings).items():
        loans |= _borrow(Kin(database, own), group, own)
    if gpus := {machine.features: None for task, (_, machine) in found.items() if task.on_gpu}:
        _log.info("Using the records of this GPU: %s.", ", ".join(gpus))
    on_cpu = {task: machine for task, (_, machine) in found.items() if not task.on_gpu}
    problems = []
    if missing:
        problems.append(f"There is no record for these kernels: {listed(t.name for t in missing)}.")
        problems[0] += "" if strict else f" {_fallbacks(loans, len(missing))}"
    if counts := {machine.threads for machine in on_cpu.values()} - {settings.threads}:
        others = listed(task.name for task, m in on_cpu.items() if m.threads in counts)
        problems.append(
            f"These kernels were tuned for {' or '.join(map(str, sorted(counts)))} thread(s), "
            f"not {settings.threads}: {others}."
        )
    remedy = f"Run `tune --threads {settings.threads}` to add records."
    if problems and strict:
        raise TilewrightError(" ".join([*problems, remedy]))
    for problem in problems:
        warnings.warn(f"{problem} {remedy}", TilewrightWarning, stacklevel=3)
    return Choices(loans | {task: record.knobs for task, (record, _) in found.items()}, set(found))


def _fallbacks(loans: Collection[Task], missing: int) -> str:
    if not loans:
        return "They get their defaults."
    lent = f"These borrow the knobs of a similar kernel: {listed(task.name for task in loans)}."
    return lent + " The others get their defaults." * (len(loans) < missing)


def _borrow(kin: Kin, tasks: Sequence[Task], settings: Settings) -> dict[Task, Knobs]:
    """From close kin whose winner clearly beat its default, and never another algorithm.

    A borrowed schedule is neither timed nor checked, so it must round as the default does.
    """
    loans: dict[Task, Knobs] = {}
    for task in tasks:
        nearest = next(kin.of(task), None)
        if nearest is None or nearest.distance > _CLOSE_KIN:
            continue
        best, usual = nearest.records[0], Space(settings)
        default = next((r.score for r in nearest.records if not r.departures), None)
        limit = HOPELESS * strain_of(task.rule.apply(task.func, usual), settings).total
        alike = best.knobs.get(ALGORITHM) == usual.chosen.get(ALGORITHM)
        if alike and best.departures and (best.score or 0) <= _REAL_GAIN * (default or math.inf):
            space = Space(settings, departing(best.departures))
            strain = strain_of(task.rule.apply(task.func, space), settings)
            if strain.total <= limit and space.chosen != usual.chosen:
                loans[task] = space.chosen
    return loans
