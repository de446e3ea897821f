"""Validates the rows of exports and other databases, which are untrusted input.

A knob's options depend on its kernel, so only its form is checked here, and its value by a build.
"""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

import pydantic
import sqlalchemy as sa
from pydantic import AfterValidator, Field, StrictBool, StrictInt, StrictStr

from tilewright.database import tables
from tilewright.database.measurements import MEASUREMENTS
from tilewright.database.plans import CURVE
from tilewright.database.records import Machine, Verdict
from tilewright.database.store import Database
from tilewright.database.transfer import Row, contents
from tilewright.errors import TilewrightError, listed
from tilewright.options.config import Options


def _matching(pattern: str) -> Any:
    return Field(strict=True, pattern=f"^{pattern}$")


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC)
    except OverflowError as error:
        raise ValueError("the date is out of range") from error


def _storable(value: dict[str, Any]) -> dict[str, Any]:
    json.dumps(value, allow_nan=False)  # PostgreSQL refuses NaN
    return value


def _model_options(options: dict[str, Any]) -> dict[str, Any]:
    """Admit only options that describe the model, so that no row points a build at a server."""
    known = {"shapes", "dims", "state", "read", "padding"}
    known |= {"threads", "target", "math", "place", "error", "measure", "precision"}
    if others := options.keys() - known:
        raise ValueError(f"there is no option {listed(sorted(others))}")
    return Options.model_validate(options).model_dump(exclude_unset=True)


Text = Annotated[StrictStr, _matching(r"[^\x00]*")]
Word = Annotated[StrictStr, _matching(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,127}")]
Hash = Annotated[StrictStr, _matching("[0-9a-f]{32,64}")]
Whole = Annotated[StrictInt, Field(ge=0, lt=1 << 31)]
Positive = Annotated[float, Field(strict=True, gt=0)]
Timestamp = Annotated[pydantic.AwareDatetime, AfterValidator(_in_utc)]


class _Fields(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    pass


class _Target(_Fields):
    id: Word
    cpu: Word
    features: Annotated[StrictStr, _matching("[a-z0-9. -]{0,2000}")]
    threads: Annotated[Whole, Field(gt=0)]

    @pydantic.model_validator(mode="after")
    def _is_its_own_id(self) -> Self:
        if self.id != Machine(self.cpu, self.features, self.threads).id:
            raise ValueError("the id is not that of this CPU, features and threads")
        return self


class _Task(_Fields):
    key: Hash
    name: Text
    definition: Text
    traits: dict[Word, Word | Annotated[StrictInt, Field(gt=0)]] | None = None


class _Model(_Fields):
    path: Text
    digest: Hash
    options: Annotated[dict[str, Any], AfterValidator(_model_options)]
    tuned_at: Timestamp


class _Trial(_Fields):
    id: Word
    task: Hash
    target: Word
    rule: Word
    rule_version: Whole
    knobs: dict[Word, Word | Whole | StrictBool]
    fingerprint: Hash
    strict: StrictBool
    weight_bytes: Annotated[StrictInt, Field(ge=0, lt=1 << 63)]
    seconds: Positive | None
    baseline_seconds: Positive | None
    score: Positive | None
    error: Annotated[float, Field(strict=True, ge=0)] | None
    failure: Literal["compile", "crash", "timeout", "wrong", "error"] | None
    detail: StrictStr | None  # an older SQLite file may have NUL here, which is escaped on storing
    measured_at: Timestamp
    scored_at: Timestamp
    departures: (
        dict[Word, Word | StrictBool | Annotated[Positive, Field(ge=1e-9, le=1e9)]] | None
    ) = None
    verdict: Verdict | None = None

    @pydantic.model_validator(mode="after")
    def _worked_or_failed(self) -> Self:
        times = self.score, self.seconds, self.baseline_seconds
        if any(times) if self.failure else not all(times):
            raise ValueError("a trial has either a failure, or a score and both times")
        return self


class _Night(_Fields):
    id: Word
    name: Text
    path: Text
    target: Word
    status: Word
    ms: Positive | None
    previous_ms: Positive | None
    details: Annotated[dict[str, Any], AfterValidator(_storable)]
    measured_at: Timestamp


def _curve(value: dict[str, Any]) -> dict[str, Any]:
    points = CURVE.validate_json(json.dumps(value, allow_nan=False), strict=True).points
    if not points or points[0].variants or any(p.error < 0 or p.ms <= 0 for p in points):
        raise ValueError("a curve starts at float32, and has no negative error or time")
    return value


def _figures(value: dict[str, Any]) -> dict[str, Any]:
    MEASUREMENTS.validate_json(json.dumps(value, allow_nan=False), strict=True)
    return value


class _OfWeights(_Fields):
    id: Hash
    path: Text
    weights: Hash
    signature: Hash
    target: Word
    tuned_at: Timestamp


class _Plan(_OfWeights):
    curve: Annotated[dict[str, Any], AfterValidator(_curve)]


class _Measurements(_OfWeights):
    figures: Annotated[dict[str, Any], AfterValidator(_figures)]


_FIELDS: dict[sa.Table, type[_Fields]] = {
    tables.targets: _Target,
    tables.tasks: _Task,
    tables.models: _Model,
    tables.trials: _Trial,
    tables.nights: _Night,
    tables.plans: _Plan,
    tables.measurements: _Measurements,
}


class RowValidator:
    """Checks the rows of one source, in their order."""

    def __init__(self) -> None:
        self._known: dict[str, set[str]] = {"task": set(), "target": set()}

    def check(self, table: sa.Table, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row as it should be stored. A `ValueError` says what is wrong with it."""
        try:
            row = vars(_FIELDS[table].model_validate(fields))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(str(part)[:40] for part in problem["loc"][:2])
            text = problem["msg"].removeprefix("Value error, ")
            raise ValueError(f"{place}: {text}" if place else text) from None
        for column, known in self._known.items():
            if column in row and row[column] not in known:
                raise ValueError(f"{column}: {row[column]} is not among the {column}s before it")
        if table is tables.tasks:
            self._known["task"].add(row["key"])
        elif table is tables.targets:
            self._known["target"].add(row["id"])
        return row


def checked_contents(database: Database) -> Iterator[Row]:
    validator, what = RowValidator(), "row"
    try:
        for table, row in contents(database):
            what = f"row {next(iter(row.values()))!r} in {table.name}"
            yield table, validator.check(table, row)
            what = f"row after {next(iter(row.values()))!r} in {table.name}"
    except ValueError as error:  # also from a cell that holds no JSON, or no date
        raise TilewrightError(
            f"{database.name} has a damaged {what}: {error}. Nothing was merged. "
            "Mend or delete that row."
        ) from error
