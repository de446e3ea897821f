"""Decides whether the night's build takes the place of the published one."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tilewright.database.nights import Outcome
from tilewright.errors import TilewrightError
from tilewright.nightly.duel import hold_duel
from tilewright.nightly.reference import Reference
from tilewright.runtime.model import Model, load, manifest_of
from tilewright.timing import race


@dataclass(frozen=True)
class Incumbent:
    """The published build, if there is one, and how it is defended."""

    path: Path
    history: Sequence[Outcome]
    allowance: float  # a build that is slower by more than this fraction is a regression
    deadline: float  # on the monotonic clock


def judge(outcome: Outcome, draft: Path, reference: Reference, incumbent: Incumbent) -> Outcome:
    """`outcome` has the digest of the draft's model. A draft with wrong outputs is an error."""
    new = load(draft)
    error, checksum = reference.check(new), _checksum(draft)
    outcome = replace(outcome, reference=reference.source, error=error, checksum=checksum)
    outcome = replace(outcome, status="published")

    digests = {night.checksum: night.digest for night in incumbent.history if night.digest}
    old_checksum = _checksum(incumbent.path) if incumbent.path.is_file() else None
    latest = next((night.digest for night in reversed(incumbent.history) if night.digest), None)
    if digests.get(old_checksum, latest) not in (None, outcome.digest):
        outcome = replace(outcome, changed=True).noting("The model file has changed.")

    if old_checksum is None:
        return _timed_alone(outcome, new, reference)
    if old_checksum == checksum:
        same = _timed_alone(outcome, new, reference).noting("The build is the same as the last.")
        return replace(same, status="kept", previous_ms=same.ms)
    try:
        old = load(incumbent.path)
        old.run(reference.feeds)
    except TilewrightError:
        why = "The last build is damaged, or cannot run here on these inputs, so it was not timed."
        return _timed_alone(outcome, new, reference).noting(why)

    duel = hold_duel(
        draft, incumbent.path, reference.feeds, incumbent.allowance, incumbent.deadline
    )
    old_ms = 1e3 * duel.old_seconds
    outcome = replace(outcome, ms=old_ms * duel.ratio, previous_ms=old_ms)
    if why := "is of the old model" if outcome.changed else _unfitness(old, new, reference):
        return outcome.noting(f"The last build {why}, so it was replaced whatever its speed.")
    if duel.ratio > 1 + incumbent.allowance:
        problem = (
            f"The new build is {duel.ratio - 1:.1%} slower than the last, which stays. If the "
            f"machine was quiet and the loss is expected, delete {incumbent.path} and run again."
        )
        return replace(outcome, status="regression", problem=problem)
    if duel.ratio > 1:
        return replace(outcome, status="kept").noting("The new build is no faster than the last.")
    return outcome


def _timed_alone(outcome: Outcome, model: Model, reference: Reference) -> Outcome:
    times = race({"new": partial(model.run, reference.feeds)}, 3, model.threads)
    return replace(outcome, ms=1e3 * times["new"])


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise TilewrightError(
            f"Cannot read {path}: {error.strerror}. Make it readable, or delete it."
        ) from error


def _unfitness(old: Model, new: Model, reference: Reference) -> str:
    """Why the published build could not serve in place of the new one, if it could not."""
    keys = ("inputs", "outputs", "dims", "threads", "cpu", "math")
    ours, theirs = manifest_of(new), manifest_of(old)
    if other := [key for key in keys if getattr(ours, key) != getattr(theirs, key)]:
        return f"was made for other {' and '.join(other)}"
    try:
        reference.check(old)
    except TilewrightError:
        return "does not match the reference"
    return ""
