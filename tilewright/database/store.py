"""The queries. Every write is a transaction of its own, so a killed run loses nothing finished."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import Any, Self, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tilewright.database.connection import Connection
from tilewright.database.records import Machine, ModelEntry, Record
from tilewright.database.tables import models, targets, tasks, trials
from tilewright.files import PathLike

T = TypeVar("T")

_RECORD = [trials.c[field.name] for field in fields(Record)]


class Database:
    def __init__(self, location: PathLike, create: bool = False) -> None:
        self._connection = Connection(location, create)
        self.name = self._connection.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def remember_model(self, model: ModelEntry) -> None:
        with self._connection.transaction(writes=True) as connection:
            connection.execute(models.delete().where(models.c.path == model.path))
            connection.execute(models.insert().values(**asdict(model), tuned_at=datetime.now(UTC)))

    def models(self) -> list[ModelEntry]:
        query = sa.select(models.c.path, models.c.digest, models.c.options).order_by(models.c.path)
        return [ModelEntry(*row) for row in self.rows(query)]

    def register(self, machine: Machine, described: Iterable[tuple[str, str, str]]) -> None:
        """Make known a machine, and tasks by key, name and definition, ahead of their trials."""
        with self._connection.transaction(writes=True) as connection:
            if connection.scalar(target_id(machine)) is None:
                connection.execute(targets.insert().values(asdict(machine)))
            for key, name, definition in described:
                if not connection.scalar(sa.select(tasks.c.key).where(tasks.c.key == key)):
                    connection.execute(
                        tasks.insert().values(key=key, name=name, definition=definition)
                    )

    def add(self, machine: Machine, record: Record) -> None:
        place = {"target": target_id(machine).scalar_subquery(), "measured_at": datetime.now(UTC)}
        with self._connection.transaction(writes=True) as connection:
            connection.execute(trials.insert().values(asdict(record) | place))

    def rescore(self, records: Iterable[Record]) -> None:
        with self._connection.transaction(writes=True) as connection:
            for r in records:
                connection.execute(trials.update().where(trials.c.id == r.id).values(score=r.score))

    def best(
        self, task: str, machine: Machine, version: int | None, strict: bool, limit: int = 16
    ) -> list[Record]:
        """The trials that worked, best first. A version of None admits stale ones too."""
        query = _of(task, machine, *_RECORD).where(trials.c.score.is_not(None))
        if version is not None:
            query = query.where(trials.c.rule_version == version)
        if strict:
            query = query.where(trials.c.strict)
        return [Record(*row) for row in self.rows(query.order_by(trials.c.score).limit(limit))]

    def find(self, task: str, machine: Machine, version: int, fingerprint: str) -> Record | None:
        """The trial of one schedule, if it worked."""
        query = _of(task, machine, *_RECORD).where(trials.c.score.is_not(None))
        rows = self.rows(query.filter_by(rule_version=version, fingerprint=fingerprint).limit(1))
        return Record(*rows[0]) if rows else None

    def fingerprints(self, task: str, machine: Machine, version: int) -> set[str]:
        query = _of(task, machine, trials.c.fingerprint).where(trials.c.rule_version == version)
        return {row[0] for row in self.rows(query)}

    def trials_since(
        self, score: float, task: str, machine: Machine, version: int, strict: bool
    ) -> int:
        """How many trials, up to a thousand, came after the first that reached a score."""
        times = _of(task, machine, trials.c.measured_at).where(trials.c.rule_version == version)
        times = times.where(trials.c.strict) if strict else times
        reached = times.where(trials.c.score <= score).subquery()
        first = sa.select(sa.func.min(reached.c.measured_at)).scalar_subquery()
        later = times.where(trials.c.measured_at > first).limit(1000).subquery()
        return int(self.rows(sa.select(sa.func.count()).select_from(later))[0][0])

    def machines(self) -> list[Machine]:
        query = sa.select(targets.c.cpu, targets.c.features, targets.c.threads)
        return [Machine(*row) for row in self.rows(query.order_by(targets.c.id))]

    def stats(self) -> Mapping[str, Any]:
        count = sa.func.count()
        distinct = (sa.func.count(column.distinct()) for column in (trials.c.task, trials.c.target))
        (totals,) = self.rows(sa.select(count, *distinct))
        failed = sa.select(trials.c.failure, count).where(trials.c.failure.is_not(None))
        each = (
            sa.select(targets.c.cpu, targets.c.threads, count).join(trials).group_by(targets.c.id)
        )
        return {
            **dict(zip(("trials", "tasks", "targets"), totals, strict=True)),
            "failures": dict(map(tuple, self.rows(failed.group_by(trials.c.failure)))),
            "by_target": [{"cpu": c, "threads": t, "trials": n} for c, t, n in self.rows(each)],
            "models": [model.path for model in self.models()],
        }

    def rows(self, query: sa.Executable) -> list[Any]:
        return self.transact(lambda connection: list(connection.execute(query)))

    def transact(self, work: Callable[[sa.Connection], T], writes: bool = False) -> T:
        """Do `work` in one transaction. Writers take turns.

        After a lost connection it is done again, though it may have been committed. So it must be
        harmless to repeat: `insert_new` rows under ids that were chosen beforehand.
        """
        with self._connection.transaction(writes) as connection:
            return work(connection)


def insert_new(connection: sa.Connection, table: sa.Table, row: Mapping[str, Any]) -> None:
    """Insert a row, unless the table has one with the same key."""
    insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
    connection.execute(insert(table).values(row).on_conflict_do_nothing())


def target_id(machine: Machine) -> Any:
    return sa.select(targets.c.id).filter_by(**asdict(machine))


def _of(task: str, machine: Machine, *columns: Any) -> Any:
    on_machine = trials.c.target == target_id(machine).scalar_subquery()
    return sa.select(*columns).where(trials.c.task == task, on_machine)
