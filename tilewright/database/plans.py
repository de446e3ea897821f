"""Stores precision plans, as one curve of time against error for each model and machine."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime

import pydantic
import sqlalchemy as sa

from tilewright.database.records import Machine
from tilewright.database.store import Database, insert_new
from tilewright.database.tables import plans, targets
from tilewright.options.config import OWN_METRIC

# A curve of another version is kept, but not used. Version 1 stored no version number, measured
# errors by the plain L2 norm with no margin, and could narrow layers that were never measured.
VERSION = 2
INFINITE = sys.float_info.max  # stands for an infinite or unknown error, since JSON has no infinity


@dataclass(frozen=True)
class Point:
    """Holds one choice of variants, with its time and the least error budget that it meets."""

    error: float
    ms: float
    variants: Mapping[str, str] = field(default_factory=dict)  # by layer; the rest are float32
    values: Mapping[str, float] = field(default_factory=dict)  # by measure, on the samples
    bounds: Mapping[str, float] = field(default_factory=dict)  # by measure, as `error` is


@dataclass(frozen=True)
class Curve:
    points: Sequence[Point]  # from float32 to the fastest
    samples: int
    has_own_metric: bool = False
    # By layer and variant, the error at the outputs when only that layer is narrowed.
    effects: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    measure: str = "l2"  # of the points' errors, unless those are by the user's own metric
    budget: float | None = None  # that it was tuned for
    is_complete: bool = True  # if not, time ran out, and there may be faster plans

    @property
    def measured_by(self) -> str:
        return OWN_METRIC if self.has_own_metric else self.measure

    def in_measure(self, measure: str | None) -> "Curve | None":
        """Return the same plans with their errors in another measure, if that was measured."""
        if measure is None or measure == self.measured_by:
            return self
        return self.remeasured(measure) if measure in self.points[0].bounds else None

    def remeasured(self, measure: str) -> "Curve":
        """Return the same plans with their errors in a measure. An unknown one is infinite."""
        if measure == self.measured_by != OWN_METRIC:  # two metrics may differ
            return self
        points = [
            replace(point, error=point.bounds.get(measure, INFINITE if point.variants else 0))
            for point in self.points
        ]
        is_own = measure == OWN_METRIC
        named = "l2" if is_own else measure
        return replace(self, points=points, has_own_metric=is_own, measure=named, budget=None)

    def next_faster(self, budget: float) -> Point | None:
        """Return the most accurate point that is faster than the one for a budget."""
        faster = (p for p in self.points if p.ms < self.within(budget).ms and p.error < INFINITE)
        return min(faster, key=lambda point: point.error, default=None)

    def within(self, budget: float) -> Point:
        """Return the fastest point within a budget, or else that of float32."""
        meeting = (point for point in self.points if point.error <= budget)
        return min(meeting, key=lambda point: point.ms, default=self.points[0])


CURVE = pydantic.TypeAdapter(Curve)


@dataclass(frozen=True)
class PlanKey:
    """Identifies the weights and the signature that a plan was measured for, and is limited to."""

    weights: str
    signature: str  # a hash of the inputs, outputs and state, the math and the placement

    def id_on(self, machine: Machine) -> str:
        return hashlib.sha256(f"{self.weights} {self.signature} {machine.id}".encode()).hexdigest()


def store_curve(
    database: Database, key: PlanKey, path: str, machine: Machine, curve: Curve
) -> None:
    row = asdict(key) | {"id": key.id_on(machine), "path": path}
    replace_row(database, plans, machine, row | {"curve": asdict(curve) | {"version": VERSION}})


def replace_row(
    database: Database, table: sa.Table, machine: Machine, fields: Mapping[str, object]
) -> None:
    """Store a machine's row in place of any with its id, whatever the time of that one."""
    row = {**fields, "target": machine.id, "tuned_at": datetime.now(UTC)}

    def work(connection: sa.Connection) -> None:
        insert_new(connection, targets, asdict(machine) | {"id": machine.id})
        connection.execute(table.delete().where(table.c.id == row["id"]))
        insert_new(connection, table, row)

    database.transact(work, writes=True)


def find_curve(database: Database, key: PlanKey, machines: Sequence[Machine]) -> Curve | None:
    """Return the curve of the first of these machines that has one."""
    rows = database.rows(sa.select(plans.c.id, plans.c.curve).filter_by(**asdict(key)))
    found = {row.id: row.curve for row in rows if row.curve.get("version") == VERSION}
    curves = (found[own] for machine in machines if (own := key.id_on(machine)) in found)
    return next(map(CURVE.validate_python, curves), None)


def has_outdated_plan(database: Database, key: PlanKey, path: str) -> bool:
    """Return whether these weights lack a usable plan, but they or their file have an old one."""
    own = (plans.c.weights == key.weights) | (plans.c.path == path)
    rows = database.rows(sa.select(plans.c.weights, plans.c.curve).where(own))
    usable = {row.weights for row in rows if row.curve.get("version") == VERSION}
    return key.weights not in usable and any(r.curve.get("version") != VERSION for r in rows)


def planned_weights(database: Database, path: str) -> set[str]:
    """Return the hashes of the weights that a model's file has had plans for."""
    return {row.weights for row in database.rows(sa.select(plans.c.weights).filter_by(path=path))}
