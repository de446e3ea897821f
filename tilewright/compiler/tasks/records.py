"""Finds the knobs to build each task with, and warns of any that were not timed for this build."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

from tilewright.compiler.tasks.extraction import Task
from tilewright.database.records import Machine, Record, winner
from tilewright.errors import TilewrightError, TilewrightWarning, listed
from tilewright.ir.index import Symbol
from tilewright.ir.prim import Stage
from tilewright.ir.printer import Ranges, hashes_at_ranges, ranges_in
from tilewright.ir.sizes import likely_sizes, nearest
from tilewright.options.settings import Settings
from tilewright.schedule.knobs import TIMED_AT, Knobs

if TYPE_CHECKING:
    from tilewright.database.store import Database

_MOST_COMPLETIONS = 64  # schedules tried for the knobs that a record lacks; a knob has up to 24
_UNSEARCHED = 2  # a task with so few records has timed only its baseline and its default
_MOST_NAMED = 8  # kernels in a warning
_log = logging.getLogger(__name__)


class NoRecords(TilewrightError):
    """The database knows none of the kernels."""


def best_records(database: "Database", tasks: Sequence[Task]) -> dict[Task, tuple[Record, Machine]]:
    """Return each task's best record with all its knobs, from the nearest machine that has one."""
    found, machines = {}, database.machines()
    serving = cache(lambda backend: backend.serving(machines))
    ranges = cache(lambda: sorted(set(map(ranges_in, database.definitions_with_ranges()))))
    keys = cache(lambda: {entry.key for entry in database.tasks()})

    def stored(task: Task, machine: Machine) -> Iterator[list[Record]]:
        """Yield a task's records for each range that serves it, in order of preference."""
        rest = machine, task.rule.version, task.backend.settings.is_strict
        own = database.best(task.key, *rest)
        if len(own) > _UNSEARCHED:
            yield own
        for key, sizes in _other_ranges(task, ranges()) if task.func.symbols else ():
            records = database.best(key, *rest) if key in keys() and key != task.key else ()
            yield [replace(each, knobs={**each.knobs, TIMED_AT: sizes}) for each in records]
        yield own if len(own) <= _UNSEARCHED else []

    for task in tasks:
        for machine in serving(task.backend):
            settings = replace(task.backend.settings, threads=machine.threads)
            as_tuned = replace(task, backend=replace(task.backend, settings=settings))
            winners = (_usable_winner(as_tuned, records) for records in stored(task, machine))
            if record := next(filter(None, winners), None):
                found[task] = record, machine
                break
    return found


def _other_ranges(task: Task, stored: Sequence[Ranges]) -> Iterator[tuple[str, str]]:
    """Yield a task's key under each stored range that serves it, with the sizes that were timed.

    A stored range serves if the task's range holds all the sizes that were timed, and the task's
    likely sizes, clipped to the stored range, are those same sizes.
    """

    def serves(old: Symbol, own: Symbol) -> bool:
        same = Symbol(own.name, old.low, old.high, nearest(own.likely, old))
        return likely_sizes(old) == likely_sizes(same) == nearest(likely_sizes(old), own)

    symbols = task.func.symbols
    alike = (each for each in reversed(stored) if len(each) == len(symbols))
    others = ([Symbol("stored", *bounds) for bounds in each] for each in alike)
    serving = [each for each in others if all(map(serves, each, symbols))]
    for each, key in zip(serving, hashes_at_ranges(task.func, serving), strict=True):
        yield key, json.dumps(list(map(likely_sizes, each)))


def recorded_knobs(database: "Database", tasks: Sequence[Task]) -> dict[Task, Knobs]:
    return {task: record.knobs for task, (record, _) in best_records(database, tasks).items()}


def _usable_winner(task: Task, records: list[Record]) -> Record | None:
    """Return the best record whose knobs the rule offers. A later release may have others."""
    while record := winner(records):
        knobs = measured_knobs(task, record)
        if not (unknown := [f"{k}={v}" for k, v in record.knobs.items() if knobs.get(k) != v]):
            return replace(record, knobs=knobs)
        _log.warning(
            "A record of %r is skipped: this kernel offers no %s. It may be from a later release.",
            *(task.name, listed(unknown)),
        )
        records = [other for other in records if other is not record]
    return None


def measured_knobs(task: Task, record: Record) -> Knobs:
    """Return a record's knobs. Missing knobs get the values that reproduce its fingerprint."""

    def completions(knobs: Knobs) -> Iterator[Knobs]:
        schedule, space = task.replay(knobs)
        yield space.chosen if schedule.fingerprint() == record.fingerprint else {}
        if name := next((name for name in space.chosen if name not in knobs), None):
            for value in space.options[name]:
                yield from completions({**knobs, name: value})

    usual = task.replay(record.knobs)[1].chosen
    if usual.keys() <= record.knobs.keys():
        return usual
    return next(filter(None, islice(completions(record.knobs), _MOST_COMPLETIONS)), usual)


def _needs_no_record(task: Task) -> bool:
    """Return whether every stage is a single number, or opaque, whose default is near its best."""
    stages = (stage for stage in task.func.stages if isinstance(stage, Stage))
    return not any(stage.axes or stage.reduce_axes for stage in stages)


def best_knobs(
    database: "Database", tasks: Sequence[Task], settings: Settings, needs_records: bool
) -> dict[Task, Knobs]:
    """Return the knobs of the tuned tasks. A missing record is a warning, or an error."""
    found = best_records(database, tasks)
    unrecorded = [task for task in tasks if task not in found]
    knobs: dict[Task, Knobs] = {task: {} for task in unrecorded if _needs_no_record(task)}
    if not found and len(knobs) < len(tasks):
        others = ", ".join(dict.fromkeys(machine.target for machine in database.machines()))
        raise NoRecords(
            f"The database {database.name} has no record for this model at these shapes, on "
            f"{settings.target_name} with {settings.math} math (its targets: {others or 'none'}). "
            "Run `tune` with the same options first."
        )
    knobs |= {task: record.knobs for task, (record, _) in found.items()}
    used = {task: machine for task, (_, machine) in found.items()}
    if named := {m.features for task, m in used.items() if not task.backend.machine.features}:
        _log.info("Using the records of: %s.", ", ".join(sorted(named)))
    problems = []
    if missing := [task.name for task in tasks if task not in knobs]:
        fallback = "" if needs_records else " They get their defaults."
        names = listed(missing, _MOST_NAMED)
        problems.append(f"There is no record for these kernels: {names}.{fallback}")
    if other := {t: m.threads for t, m in used.items() if m.threads != t.backend.settings.threads}:
        problems.append(
            f"These kernels were tuned for {' or '.join(map(str, sorted({*other.values()})))} "
            f"thread(s), not {settings.threads}: {listed((t.name for t in other), _MOST_NAMED)}."
        )
    remedy = f"Run `tune --threads {settings.threads}` to add records."
    if problems and needs_records:
        raise TilewrightError(" ".join([*problems, remedy]))
    for problem in problems:
        warnings.warn(f"{problem} {remedy}", TilewrightWarning, stacklevel=5)
    return knobs
