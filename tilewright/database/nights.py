"""Stores each model's nightly outcomes, and queries the trials for a report."""

import contextlib
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, Self

import pydantic
import sqlalchemy as sa

from tilewright.database.records import Machine
from tilewright.database.store import Database, insert_new
from tilewright.database.tables import nights, targets, trials

Status = Literal["published", "kept", "regression", "failed", "skipped"]
_NIGHTS_READ = 120  # about four months, which one chart can show


@dataclass(frozen=True)
class Outcome:
    """Describes one model's night. Fields that have no column are stored in `details`."""

    name: str
    path: str
    machine: Machine
    status: Status
    options: Mapping[str, Any] = field(default_factory=dict)
    ms: float | None = None  # of the night's build
    previous_ms: float | None = None  # of the last published build, timed in turn with the new one
    trials: int = 0
    failed: int = 0
    seconds: float = 0
    changed: bool = False  # whether the model has changed since the last build
    digest: str | None = None  # of the model
    checksum: str | None = None  # of the night's build
    reference: str | None = None
    error: float | None = None  # against the reference
    problem: str | None = None
    notes: Sequence[str] = ()
    measured_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def served_ms(self) -> float | None:
        """Return the time of the build that is published after this night, new or old."""
        return self.ms if self.status == "published" else self.previous_ms

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))


_OUTCOME = pydantic.TypeAdapter(Outcome)


@dataclass(frozen=True)
class Scope:
    """Selects the trials that a model can be built from."""

    versions: Mapping[Machine, Mapping[str, int]]  # for each task's key, the version of its rule
    strict: bool

    @property
    def tasks(self) -> int:
        return len({key for versions in self.versions.values() for key in versions})

    def select(self, *columns: Any) -> Any:
        each = (
            trials.c.task.in_(versions)
            & (trials.c.target == machine.id)
            & (trials.c.rule_version == sa.case(versions, value=trials.c.task))
            for machine, versions in self.versions.items()
        )
        query = sa.select(*columns).where(sa.or_(sa.false(), *each))
        return query.where(trials.c.strict) if self.strict else query


@dataclass(frozen=True)
class Gain:
    """Marks a trial that beat all the earlier trials of its task."""

    number: int  # among all trials in the scope, from 1
    task: str
    score: float


@dataclass(frozen=True)
class Failures:
    task: str
    reason: str
    trials: int
    example: str


def add_outcome(database: Database, outcome: Outcome) -> None:
    database.register(outcome.machine, ())
    details = asdict(outcome)
    del details["machine"]
    row = {name: details.pop(name) for name in list(details) if name in nights.c}
    row |= {"id": uuid.uuid4().hex, "target": outcome.machine.id, "details": details}
    database.transact(lambda connection: insert_new(connection, nights, row), writes=True)


def history(database: Database, name: str, machine: Machine) -> list[Outcome]:
    """Return a model's recent nights, the oldest first."""
    own = nights.c.name == name, nights.c.target == machine.id
    query = sa.select(nights).where(*own).order_by(nights.c.measured_at.desc())
    found = []
    for row in reversed(database.rows(query.limit(_NIGHTS_READ))):
        # Skip an invalid row, which an import may have brought, or it would fail every night.
        with contextlib.suppress(pydantic.ValidationError):
            stored = {**row.details, **row._mapping, "machine": machine}
            found.append(_OUTCOME.validate_python(stored))
    return found


def histories(database: Database) -> list[list[Outcome]]:
    """Return the history of every model that has had a night, on every machine."""
    columns = nights.c.name, targets.c.cpu, targets.c.features, targets.c.threads
    query = sa.select(*columns).select_from(nights.join(targets)).distinct().order_by(*columns)
    found = (history(database, name, Machine(*rest)) for name, *rest in database.rows(query))
    return list(filter(None, found))


def recent_trials(database: Database, scope: Scope, since: datetime) -> list[tuple[int, int]]:
    """Return the counts of all trials and of failed ones since a time, for each task with any."""
    query = scope.select(sa.func.count(), sa.func.count(trials.c.failure))
    rows = database.rows(query.where(trials.c.measured_at >= since).group_by(trials.c.task))
    return [(count, failed) for count, failed in rows]


def gains(database: Database, scope: Scope) -> tuple[list[Gain], Counter[str]]:
    """Return the gains in the order of their trials, and each task's number of trials."""
    query = scope.select(trials.c.task, trials.c.score).order_by(trials.c.measured_at)

    def follow(connection: sa.Connection) -> tuple[list[Gain], Counter[str]]:
        found, counts = [], Counter[str]()
        best: dict[str, float] = {}
        rows = connection.execute(query.execution_options(yield_per=10_000))
        for number, (task, score) in enumerate(rows, 1):
            counts[task] += 1
            if score is not None and (task not in best or score < best[task]):
                best[task] = score
                found.append(Gain(number, task, score))
        return found, counts

    return database.transact(follow)


def failures(database: Database, scope: Scope) -> list[Failures]:
    groups = trials.c.task, trials.c.failure
    query = scope.select(*groups, sa.func.count(), sa.func.max(trials.c.detail))
    rows = database.rows(query.where(trials.c.score.is_(None)).group_by(*groups))
    return [Failures(task, reason, count, detail or "") for task, reason, count, detail in rows]
