"""Deletes the trials and plans that no build would use."""

from functools import partial

import sqlalchemy as sa

from tilewright.database.plans import prune_plans
from tilewright.database.records import Machine, ties
from tilewright.database.store import Database
from tilewright.database.tables import trials

KEEP = 4  # trials of each task, as many as the in-model validation compares


def best_ids(database: Database, keep: int = KEEP) -> set[str]:
    """Return the ids of the trials that pruning would keep."""
    return {each for search in _searches(database) for each in _best(database, keep, *search)}


def prune(database: Database, keep: int = KEEP) -> int:
    """Prune, and count the deleted trials. One transaction for each task keeps locks short."""
    removed = 0
    for task, machine, version in _searches(database):
        own = sa.select(trials.c.id).filter_by(task=task, target=machine.id, rule_version=version)
        # List the trials before finding the best, so that one that arrives meanwhile is kept.
        listed = {row.id for row in database.rows(own)}
        if pruned := listed - _best(database, keep, task, machine, version):
            database.transact(partial(_delete, pruned), writes=True)
            removed += len(pruned)
    if prune_plans(database) or removed:
        database.compact()
    return removed


def _searches(database: Database) -> list[tuple[str, Machine, int]]:
    """List each task, machine and rule version. Old versions still serve warm starts."""
    query = sa.select(trials.c.task, trials.c.target, trials.c.rule_version).distinct()
    found = database.rows(query)
    machines = {machine.id: machine for machine in database.machines()}
    return [(task, machines[target], version) for task, target, version in found]


def _best(database: Database, keep: int, task: str, machine: Machine, version: int) -> set[str]:
    kept = set()
    for strict in (False, True):
        best = database.best(task, machine, version, strict, limit=keep)[:keep]
        best += ties(database.best(task, machine, version, strict))
        kept |= {record.id for record in best}
    return kept


def _delete(ids: set[str], connection: sa.Connection) -> None:
    statement = trials.delete().where(trials.c.id == sa.bindparam("pruned"))
    connection.execute(statement, [{"pruned": each} for each in sorted(ids)])
