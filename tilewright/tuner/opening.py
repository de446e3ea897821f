"""Opens a contest for each task, with all that the database knows of it and of its like."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice

from tilewright.compiler.kin import Kin, Relative, machine_of
from tilewright.database.records import Record
from tilewright.database.store import Database
from tilewright.schedule.knobs import ALGORITHM, DIRECT
from tilewright.schedule.traits import distance
from tilewright.settings import Settings
from tilewright.tasks import Task, by_device
from tilewright.tuner.candidates import resolve
from tilewright.tuner.contest import Contest
from tilewright.tuner.forecast import Experience, Point, likeness
from tilewright.tuner.measure import Bench
from tilewright.tuner.search import PROGRESS, Search

_RELATIVES = 4  # from the database, and as many again from the model itself
_RECALLED = 96


def is_cold(tasks: Sequence[Task], settings: Settings) -> bool:
    """Whether a model's weights outgrow their part of a CPU's cache."""
    weights = sum(task.constant_bytes * task.calls for task in tasks)
    room = settings.target.l3_bytes / 4  # activations, and other cores, take the rest
    return weights > room and not settings.gpu


def open_contests(
    database: Database, tasks: Sequence[Task], settings: Settings, seed: int
) -> list[Contest]:
    groups = by_device(tasks, settings).items()
    return [c for own, group in groups for c in _on_one_device(database, group, own, seed)]


def _on_one_device(
    database: Database, tasks: Sequence[Task], settings: Settings, seed: int
) -> list[Contest]:
    machine, cold, kin = machine_of(settings), is_cold(tasks, settings), Kin(database, settings)
    # The model's own tasks learn from one another as their trials come in.
    live = {task.key: Experience() for task in tasks}
    heaviest = sorted(tasks, key=lambda task: -task.flops * task.calls)[:200]

    def is_stored(task: Task, relative: Relative) -> bool:
        return relative.machine != machine or relative.task.key not in live.keys() - {task.key}

    def contest(task: Task) -> Contest:
        where = task.key, machine, task.rule.version
        records = database.best(*where, settings.strict, _RECALLED)
        stored = list(islice(filter(partial(is_stored, task), kin.of(task)), _RELATIVES))
        siblings = sorted((distance(task.traits, t.traits), t.key) for t in heaviest if t != task)
        relatives = [(likeness(r.distance), _experience_of(r.records)) for r in stored]
        relatives += [(likeness(d), live[key]) for d, key in siblings[:_RELATIVES] if d < math.inf]
        # Its own winners, under an older rule or for other threads, are tried as they are.
        hints = [r.records[0] for r in stored if r.task.key == task.key]
        hints += database.best(task.key, machine, None, settings.strict, limit=1)
        search = Search(
            partial(resolve, task, settings),
            f"{seed} {task.key}",
            records,
            database.fingerprints(*where),
            [hint.knobs for hint in hints],
            live[task.key],
            relatives,
        )
        live[task.key].outcomes |= _experience_of(records).outcomes
        if records:
            level = (records[0].score or 0) / PROGRESS
            search.since_progress = database.trials_since(level, *where, settings.strict)
        # A cluster's workers cache under this key, and serve other tuners too.
        bench = Bench(f"{task.key} {settings} {cold}", task.func, settings, cold)
        default = database.find(*where, search.default.fingerprint)
        return Contest(task, search, bench, records[:16], default.score if default else None)

    return list(map(contest, tasks))


def _experience_of(records: Sequence[Record]) -> Experience:
    experience = Experience()
    for r in records:
        if r.departures is not None and r.score is not None:
            point = Point(str(r.knobs.get(ALGORITHM, DIRECT)), r.departures)
            experience.add(r.fingerprint, point, r.score)
    return experience
