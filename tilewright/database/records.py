"""Defines what the database holds, as plain values."""

import uuid
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tilewright.base.target import target_name

# Scores this close are a tie, which goes to the record whose weights are clearly smaller.
TIE, _CLEARLY_SMALLER = 1.01, 0.9
Verdict = Literal["confirmed", "rejected"]


@dataclass(frozen=True)
class Machine:
    cpu: str
    features: str
    threads: int

    @property
    def id(self) -> str:
        return f"{self.cpu}-{self.threads}-{zlib.crc32(self.features.encode()):08x}"

    @property
    def target(self) -> str:
        """Return the name that `--target` takes."""
        return target_name(self.cpu, self.features)


@dataclass(frozen=True)
class ModelEntry:
    path: str
    digest: str
    options: Mapping[str, Any]


@dataclass(frozen=True)
class TaskEntry:
    key: str
    name: str
    definition: str
    traits: Mapping[str, Any] | None = None  # the sizes by which similar tasks are found


@dataclass(frozen=True)
class Record:
    """Describes one trial.

    `score` is the trial's time over the baseline's, which is the default schedule under strict
    math. The two are timed in turn, so a score holds as the machine's speed drifts. It is None for
    a failure, and never changes. `verdict` says how the schedule did inside a model.
    """

    task: str
    rule: str
    rule_version: int
    knobs: Mapping[str, Any]
    fingerprint: str
    strict: bool
    weight_bytes: int = 0
    seconds: float | None = None
    baseline_seconds: float | None = None
    score: float | None = None
    error: float | None = None
    failure: str | None = None  # "compile", "crash", "timeout", "wrong" or "error"
    detail: str | None = None
    departures: Mapping[str, Any] | None = None  # the knobs' deltas from their defaults
    verdict: Verdict | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def ties(records: Sequence[Record]) -> list[Record]:
    """Return the best record that no model rejected, then all that are too close to tell apart."""
    timed = sorted((r for r in records if r.score is not None), key=lambda r: r.score or 0)
    timed = [r for r in timed if r.verdict != "rejected"] or timed
    return [r for r in timed if (r.score or 0) <= (timed[0].score or 0) * TIE]


def winner(records: Sequence[Record]) -> Record | None:
    """Return the record to build from."""
    best = None
    for record in ties(records):
        if best is None or record.weight_bytes < best.weight_bytes * _CLEARLY_SMALLER:
            best = record
    return best
