"""Holds the queries. Each write is its own transaction, so a killed run loses nothing finished."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tilewright.base.target import target_name
from tilewright.database.connection import Connection
from tilewright.database.records import TIE, Machine, ModelEntry, Record, TaskEntry, winner
from tilewright.database.tables import REVISED_AT, models, targets, tasks, trials

_RECORD = [trials.c[field.name] for field in fields(Record)]
_RANK = trials.c.score, trials.c.id  # equal scores are ranked alike in every copy
_HEADING = 2000  # characters read of a definition, whose first line has its free sizes
_MOST_COUNTED = 1000  # trials without progress; this is beyond any budget's patience


class Database(Connection):
    def remember_model(self, model: ModelEntry) -> None:
        def work(connection: sa.Connection) -> None:
            # Delete the old row, whose time may look later if the clock has been set back.
            connection.execute(models.delete().where(models.c.path == model.path))
            insert_new(connection, models, asdict(model) | {"tuned_at": datetime.now(UTC)})

        self.transact(work, writes=True)

    def models(self) -> list[ModelEntry]:
        query = sa.select(models.c.path, models.c.digest, models.c.options).order_by(models.c.path)
        return [ModelEntry(*row) for row in self.rows(query)]

    def register(self, machine: Machine, entries: Iterable[TaskEntry]) -> None:
        """Store a machine and tasks, which their trials will refer to."""
        rows = [asdict(entry) for entry in entries]

        def work(connection: sa.Connection) -> None:
            insert_new(connection, targets, asdict(machine) | {"id": machine.id})
            insert_new(connection, tasks, *rows)

        self.transact(work, writes=True)

    def tasks(self) -> list[TaskEntry]:
        """Return the tasks without their definitions, which are long."""
        query = sa.select(tasks.c.key, tasks.c.name, sa.literal(""), tasks.c.traits)
        return [TaskEntry(*row) for row in self.rows(query.order_by(tasks.c.key))]

    def definitions_with_ranges(self) -> list[str]:
        """Return the start of the definition of each task that has a free size."""
        start = sa.func.substr(tasks.c.definition, 1, _HEADING)
        return [row[0] for row in self.rows(sa.select(start).where(start.like("% in %..%")))]

    def add(self, machine: Machine, record: Record) -> None:
        self.transact(lambda connection: insert_trial(connection, machine, record), writes=True)

    def confirm(self, machine: Machine, record: Record, strict: bool) -> None:
        """Confirm a schedule, and reject all others whose scores alone would beat or tie it."""
        is_same = trials.c.fingerprint == record.fingerprint
        competes = (trials.c.score <= (record.score or 0) * TIE) | (trials.c.verdict == "confirmed")
        own = {"task": record.task, "target": machine.id, "rule_version": record.rule_version}
        revise = trials.update().filter_by(**own).where(trials.c.score.is_not(None))
        revise = revise.where(is_same | competes, trials.c.strict if strict else sa.true()).values(
            verdict=sa.case((is_same, "confirmed"), else_="rejected"), scored_at=datetime.now(UTC)
        )
        self.transact(lambda connection: connection.execute(revise), writes=True)

    def best(
        self, task: str, machine: Machine, version: int | None, strict: bool, limit: int = 16
    ) -> list[Record]:
        """Return the `limit` best trials that worked, and the `limit` best that were not rejected.

        A version of None admits trials of every version of the rule.
        """
        query = _of(task, machine, *_RECORD).where(trials.c.score.is_not(None))
        if version is not None:
            query = query.where(trials.c.rule_version == version)
        if strict:
            query = query.where(trials.c.strict)
        query = query.order_by(*_RANK).limit(limit)
        rows = self.rows(query)
        if len(rows) == limit and any(row.verdict == "rejected" for row in rows):
            rows += self.rows(query.where(trials.c.verdict.is_distinct_from("rejected")))
        return list({row.id: Record(*row) for row in rows}.values())

    def find(self, task: str, machine: Machine, version: int, fingerprint: str) -> Record | None:
        """Return the trial of one schedule, if it worked."""
        query = _of(task, machine, *_RECORD)
        rows = self.rows(query.filter_by(rule_version=version, fingerprint=fingerprint))
        return winner([Record(*row) for row in rows])

    def fingerprints(self, task: str, machine: Machine, version: int) -> set[str]:
        query = _of(task, machine, trials.c.fingerprint).where(trials.c.rule_version == version)
        return {row[0] for row in self.rows(query)}

    def trials_since(
        self, score: float, task: str, machine: Machine, version: int, strict: bool
    ) -> int:
        """Return how many trials, up to a limit, came after the first that reached a score."""
        times = _of(task, machine, trials.c.measured_at).where(trials.c.rule_version == version)
        times = times.where(trials.c.strict) if strict else times
        reached = times.where(trials.c.score <= score).subquery()
        first = sa.select(sa.func.min(reached.c.measured_at)).scalar_subquery()
        later = times.where(trials.c.measured_at > first).limit(_MOST_COUNTED).subquery()
        return int(self.rows(sa.select(sa.func.count()).select_from(later))[0][0])

    def machines(self) -> list[Machine]:
        query = sa.select(targets.c.cpu, targets.c.features, targets.c.threads)
        return [Machine(*row) for row in self.rows(query.order_by(targets.c.threads, targets.c.id))]

    def stats(self) -> Mapping[str, Any]:
        count = sa.func.count()
        distinct = (sa.func.count(column.distinct()) for column in (trials.c.task, trials.c.target))
        (totals,) = self.rows(sa.select(count, *distinct))
        failed = sa.select(trials.c.failure, count).where(trials.c.failure.is_not(None))
        kinds = sa.select(targets.c.cpu, targets.c.features, targets.c.threads, count)
        each = [
            {"cpu": cpu, "target": target_name(cpu, features), "threads": threads, "trials": n}
            for cpu, features, threads, n in self.rows(kinds.join(trials).group_by(targets.c.id))
        ]
        return {
            **dict(zip(("trials", "tasks", "targets"), totals, strict=True)),
            "failures": dict(map(tuple, self.rows(failed.group_by(trials.c.failure)))),
            "by_target": each,
            "models": [model.path for model in self.models()],
        }

    def rows(self, query: sa.Executable) -> list[Any]:
        return self.transact(lambda connection: list(connection.execute(query)))


def insert_new(connection: sa.Connection, table: sa.Table, *rows: Mapping[str, Any]) -> int:
    """Insert the rows that are new, or later than the table's copy, and return their number."""
    if not rows:
        return 0
    insert = (sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert)(table)
    if stamp := REVISED_AT.get(table):
        values = {c.name: insert.excluded[c.name] for c in table.c if not c.primary_key}
        insert = insert.on_conflict_do_update(
            index_elements=list(table.primary_key),
            set_=values,
            where=values[stamp] > table.c[stamp],
        )
    elif table is tasks:  # a row from before there were traits gains them
        insert = insert.on_conflict_do_update(
            index_elements=[tasks.c.key],
            set_={"traits": insert.excluded.traits},
            where=tasks.c.traits.is_(None) & insert.excluded.traits.is_not(None),
        )
    else:
        insert = insert.on_conflict_do_nothing()
    return connection.execute(insert.execution_options(preserve_rowcount=True), rows).rowcount


def insert_trial(connection: sa.Connection, machine: Machine, record: Record) -> None:
    now = datetime.now(UTC)
    place = {"target": machine.id, "measured_at": now, "scored_at": now}
    insert_new(connection, trials, asdict(record) | place)


def _of(task: str, machine: Machine, *columns: Any) -> Any:
    return sa.select(*columns).where(trials.c.task == task, trials.c.target == machine.id)
