"""Stores precision plans: for one model's weights and sizes, on one machine, a curve of points."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

import pydantic
import sqlalchemy as sa

from tilewright.database.records import Machine
from tilewright.database.store import Database, insert_new
from tilewright.database.tables import models, plans, targets

# A curve of another version is kept, but not used. Those of version 1, which lack the number, have
# errors by the plain L2 norm and with no margin, and may narrow layers that were never measured.
VERSION = 2


@dataclass(frozen=True)
class Point:
    """A point is one choice of variants, with its time and the least budget that it serves."""

    error: float
    ms: float
    variants: Mapping[str, str] = field(default_factory=dict)  # by layer; the rest are float32


@dataclass(frozen=True)
class Curve:
    points: Sequence[Point]  # from float32 to the fastest
    samples: int
    has_own_metric: bool = False
    # For each layer, the error that each variant of it alone causes at the outputs.
    effects: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def within(self, budget: float) -> Point:
        """Return the fastest point within a budget, or else that of float32."""
        meeting = (point for point in self.points if point.error <= budget)
        return min(meeting, key=lambda point: point.ms, default=self.points[0])


CURVE = pydantic.TypeAdapter(Curve)


@dataclass(frozen=True)
class PlanKey:
    """A plan was confirmed for these weights and this signature, and serves no others."""

    weights: str
    signature: str  # a hash of the inputs, outputs and state, the math and the placement

    def id_on(self, machine: Machine) -> str:
        return hashlib.sha256(f"{self.weights} {self.signature} {machine.id}".encode()).hexdigest()


def store_curve(
    database: Database, key: PlanKey, path: str, machine: Machine, curve: Curve
) -> None:
    row = asdict(key) | {"id": key.id_on(machine), "path": path, "target": machine.id}
    row |= {"curve": asdict(curve) | {"version": VERSION}, "tuned_at": datetime.now(UTC)}

    def work(connection: sa.Connection) -> None:
        insert_new(connection, targets, asdict(machine) | {"id": machine.id})
        connection.execute(plans.delete().where(plans.c.id == row["id"]))
        insert_new(connection, plans, row)

    database.transact(work, writes=True)


def find_curve(database: Database, key: PlanKey, machines: Sequence[Machine]) -> Curve | None:
    """Return the curve of the first of these machines that has one."""
    rows = database.rows(sa.select(plans.c.id, plans.c.curve).filter_by(**asdict(key)))
    found = {row.id: row.curve for row in rows if row.curve.get("version") == VERSION}
    curves = (found[own] for machine in machines if (own := key.id_on(machine)) in found)
    return next(map(CURVE.validate_python, curves), None)


def has_outdated_plan(database: Database, key: PlanKey, path: str) -> bool:
    """Return whether a model or its file has a plan of another version, and none of this one."""
    own = (plans.c.weights == key.weights) | (plans.c.path == path)
    rows = database.rows(sa.select(plans.c.weights, plans.c.curve).where(own))
    usable = {row.weights for row in rows if row.curve.get("version") == VERSION}
    return key.weights not in usable and any(r.curve.get("version") != VERSION for r in rows)


def planned_weights(database: Database, path: str) -> set[str]:
    """Return the hashes of the weights that a model's file has had plans for."""
    return {row.weights for row in database.rows(sa.select(plans.c.weights).filter_by(path=path))}


def prune_plans(database: Database) -> int:
    """Delete the plans of files that have since been tuned with other weights, and count them."""
    is_retrained = plans.c.path.in_(sa.select(models.c.path))
    stale = plans.delete().where(is_retrained, plans.c.weights.not_in(sa.select(models.c.digest)))
    return database.transact(lambda connection: connection.execute(stale).rowcount, writes=True)
