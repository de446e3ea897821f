"""Moves rows between databases. Importing them again, or in another order, is harmless."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import sqlalchemy as sa

from tilewright.database import tables
from tilewright.database.store import Database, insert_new

Row: TypeAlias = tuple[sa.Table, dict[str, Any]]

# The sort columns of each table. A table comes after the tables that it refers to.
_ORDER = {
    tables.targets: ("id",),
    tables.tasks: ("key",),
    tables.models: ("path",),
    tables.trials: ("task", "target", "rule_version", "measured_at", "id"),
    tables.nights: ("measured_at", "id"),
    tables.plans: ("id",),
    tables.measurements: ("id",),
}
_PAGE = 2000  # rows at a time, so that memory does not grow with the database


def contents(database: Database) -> Iterator[Row]:
    """Yield every row of one snapshot, in an order that depends only on the rows' contents."""
    with database.transaction() as connection:
        for table, order in _ORDER.items():
            query = table.select().order_by(*order).execution_options(yield_per=_PAGE)
            with connection.execute(query) as rows:
                yield from ((table, dict(row)) for row in rows.mappings())


def merge_rows(database: Database, source: Callable[[], Iterable[Row]]) -> dict[str, int]:
    """Insert all the rows in one transaction. Return each table's count of new or revised rows."""

    def work(connection: sa.Connection) -> dict[str, int]:
        changed = {table.name: 0 for table in _ORDER}
        for table, rows in itertools.groupby(source(), key=lambda row: row[0]):
            values = (row for _, row in rows)
            while page := list(itertools.islice(values, _PAGE)):
                changed[table.name] += insert_new(connection, table, *page)
        return changed

    return database.transact(work, writes=True)
