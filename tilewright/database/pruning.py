"""Deletes the trials that no build would use."""

from functools import partial

import sqlalchemy as sa

from tilewright.database.records import Machine, ties
from tilewright.database.store import Database
from tilewright.database.tables import trials

KEEP = 4


def best_ids(database: Database, keep: int = KEEP) -> set[str]:
    """The trials that pruning would keep."""
    return {each for contest in _contests(database) for each in _best(database, keep, *contest)}


def prune(database: Database, keep: int = KEEP) -> int:
    """Returns how many trials went. Each task is a transaction, so tuners are not held up."""
    removed = 0
    for task, machine, version in _contests(database):
        own = sa.select(trials.c.id).filter_by(task=task, target=machine.id, rule_version=version)
        # Listed before the best are, so that a trial which arrives meanwhile is left alone.
        listed = {row.id for row in database.rows(own)}
        if losers := listed - _best(database, keep, task, machine, version):
            database.transact(partial(_delete, losers), writes=True)
            removed += len(losers)
    if removed:
        database.compact()
    return removed


def _contests(database: Database) -> list[tuple[str, Machine, int]]:
    """Older rule versions count too: their winners seed searches, and teammates may use them."""
    found = database.rows(
        sa.select(trials.c.task, trials.c.target, trials.c.rule_version).distinct()
    )
    machines = {machine.id: machine for machine in database.machines()}
    return [(task, machines[target], version) for task, target, version in found]


def _best(database: Database, keep: int, task: str, machine: Machine, version: int) -> set[str]:
    kept = set()
    for strict in (False, True):
        leaders = database.best(task, machine, version, strict, limit=keep)
        leaders += ties(database.best(task, machine, version, strict))
        kept |= {record.id for record in leaders}
    return kept


def _delete(ids: set[str], connection: sa.Connection) -> None:
    statement = trials.delete().where(trials.c.id == sa.bindparam("loser"))
    connection.execute(statement, [{"loser": each} for each in sorted(ids)])
