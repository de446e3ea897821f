"""Finds the tasks in a database that are most like a given one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tilewright.database.records import Machine, Record, TaskEntry
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.ir.printer import format_prim_func
from tilewright.runtime.cuda import open_device
from tilewright.schedule.traits import distance
from tilewright.settings import Settings
from tilewright.tasks import Task

_FARTHEST = 2.5
_OTHER_THREADS, _OLDER_RULE = 1.0, 0.3  # what each adds to a distance
_MOST_ASKED, _RECORDS = 12, 48


@dataclass(frozen=True, eq=False)
class Relative:
    task: TaskEntry
    machine: Machine
    distance: float
    records: Sequence[Record]  # best first, and all of one rule version


def machine_of(settings: Settings) -> Machine:
    """A GPU is known by its architecture, and has its name for its features."""
    return Machine(settings.target.cpu, " ".join(settings.target.features), settings.threads)


def machines_like(database: Database, own: Machine) -> list[Machine]:
    """The same CPU, the nearest number of threads first. For an unnamed GPU, this one first."""
    if own.cpu.startswith("sm_") and not own.features:
        gpus = [machine for machine in database.machines() if machine.cpu == own.cpu]
        return sorted(gpus, key=lambda gpu: len(gpus) > 1 and gpu.features != local_gpu(own.cpu))
    alike = [m for m in database.machines() if replace(m, threads=own.threads) == own]
    return sorted(alike, key=lambda m: abs(m.threads - own.threads))


def on_this_machine(settings: Settings) -> Settings:
    """With the GPU that is here, if they are for one. It is an error if there is none."""
    return (
        settings.with_gpu_named(open_device(settings.gpu.cpu).label) if settings.gpu else settings
    )


def local_gpu(target: str) -> str | None:
    try:
        return open_device(target).label
    except TilewrightError:
        return None


def entry_of(task: Task) -> TaskEntry:
    return TaskEntry(task.key, task.name, format_prim_func(task.func, task.name), task.traits)


class Kin:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings, self._own = database, settings, machine_of(settings)
        self._machines = machines_like(database, self._own)[:2]
        self._tasks = database.tasks()
        self._records = cache(self._read)

    def of(self, task: Task) -> Iterator[Relative]:
        """Nearest first. A task is its own relative on other threads, or under an older rule."""
        places = [
            (gap + _OTHER_THREADS * (machine != self._own), entry, machine)
            for entry in self._tasks
            if (gap := distance(task.traits, entry.traits or {})) < math.inf
            for machine in self._machines
        ]
        for gap, entry, machine in sorted(places, key=lambda place: place[0])[:_MOST_ASKED]:
            records = self._records(entry.key, machine)
            is_itself = (entry.key, machine) == (task.key, self._own)
            versions = {r.rule_version for r in records} - {
                task.rule.version if is_itself else None
            }
            if versions and gap <= _FARTHEST:
                gap += _OLDER_RULE * (max(versions) != task.rule.version)
                latest = [record for record in records if record.rule_version == max(versions)]
                yield Relative(entry, machine, gap, latest)

    def _read(self, key: str, machine: Machine) -> list[Record]:
        records = self._database.best(key, machine, None, self._settings.strict, _RECORDS)
        return [record for record in records if record.departures is not None]
