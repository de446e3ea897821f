"""Deletes the trials, plans and measurements that no build or later tuning would use."""

from functools import partial

import sqlalchemy as sa

from tilewright.database.records import Machine, ties
from tilewright.database.store import Database
from tilewright.database.tables import measurements, models, plans, trials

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
    if database.transact(_prune_plans, writes=True) or removed:
        database.compact()
    return removed


def _prune_plans(connection: sa.Connection) -> int:
    """Delete what belongs to weights that have been replaced, and measurements of older samples."""
    files, weights = sa.select(models.c.path), sa.select(models.c.digest)
    stale = [
        table.delete().where(table.c.path.in_(files), table.c.weights.not_in(weights))
        for table in (plans, measurements)
    ]
    later = measurements.alias()
    is_alike = (later.c[key] == measurements.c[key] for key in ("weights", "signature", "target"))
    is_outdated = sa.exists().where(*is_alike, later.c.tuned_at > measurements.c.tuned_at)
    stale.append(measurements.delete().where(is_outdated))
    return sum(connection.execute(statement).rowcount for statement in stale)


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
