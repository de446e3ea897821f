"""Stores what has been measured of a model's layers and plans, so that no run measures it again.

Of the samples, it holds only a hash.
"""

import hashlib
from dataclasses import asdict, dataclass, field
from typing import Annotated

import pydantic
import sqlalchemy as sa

from tilewright.database.plans import PlanKey, replace_row
from tilewright.database.records import Machine
from tilewright.database.store import Database
from tilewright.database.tables import measurements

VERSION = 1
Amount = Annotated[float, pydantic.Field(ge=0)]
Time = Annotated[float, pydantic.Field(gt=0)]


@dataclass(frozen=True)
class Reach:
    """Says how the outputs respond when a layer is disturbed."""

    witnesses: list[int]  # the samples that show it; none if too few do
    error: Amount


@dataclass(frozen=True)
class MeasuredPlan:
    variants: dict[str, str]  # by layer; the rest are float32
    errors: dict[str, tuple[Amount, Amount, Amount]]  # by measure: its value, bound and limit
    schedules: str  # a hash of those that were not defaults, or empty
    time: Time
    untuned_time: Time | None


@dataclass
class Measurements:
    """Holds the measurements. Layers go by their keys, and times are over `default_ms`."""

    default_ms: Amount = 0  # of the untuned float32 build
    plan_seconds: Amount = 0  # that measuring the latest plan took
    reach: dict[str, Reach] = field(default_factory=dict)
    # By variant and layer: its time, and the `l2` error when it alone is narrowed.
    times: dict[str, dict[str, Amount]] = field(default_factory=dict)
    effects: dict[str, dict[str, Amount]] = field(default_factory=dict)
    plans: list[MeasuredPlan] = field(default_factory=list)
    searched: list[str] = field(default_factory=list)  # the searches that are complete


MEASUREMENTS = pydantic.TypeAdapter(Measurements)


@dataclass(frozen=True)
class Subject:
    """Identifies all that measurements depend on."""

    key: PlanKey
    machine: Machine
    samples: str  # a hash
    release: str

    @property
    def id(self) -> str:
        parts = self.key.id_on(self.machine), self.samples, self.release, VERSION
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def find_measurements(database: Database, subject: Subject) -> Measurements:
    rows = database.rows(sa.select(measurements.c.figures).filter_by(id=subject.id))
    return MEASUREMENTS.validate_python(rows[0].figures) if rows else Measurements()


def store_measurements(
    database: Database, subject: Subject, path: str, figures: Measurements
) -> None:
    row = asdict(subject.key) | {"id": subject.id, "path": path}
    row["figures"] = asdict(figures) | {"version": VERSION}
    replace_row(database, measurements, subject.machine, row)
