"""Decides whether the night's build takes the place of the published one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilewright.base.files import file_digest
from tilewright.bench.timing import latencies
from tilewright.database.nights import Outcome
from tilewright.errors import TilewrightError
from tilewright.nightly.budget_check import BudgetCheck
from tilewright.nightly.paired_timing import time_against_published
from tilewright.nightly.reference import Reference as OutputCheck
from tilewright.runtime.model import Model, artifact_of, load, manifest_of, repeatable

Reference = OutputCheck | BudgetCheck
_UNPAIRED_SECONDS = 0.5  # seconds of timing, for a figure that decides nothing


@dataclass(frozen=True)
class Incumbent:
    """Describes the published build, if there is one, and the terms on which it is replaced."""

    path: Path
    history: Sequence[Outcome]
    allowance: float  # a build that is slower by more than this fraction is a regression
    deadline: float  # on the monotonic clock


def judge(outcome: Outcome, draft: Path, reference: Reference, incumbent: Incumbent) -> Outcome:
    """Decide a draft's status. `outcome` has its model's digest. Wrong outputs are an error."""
    new = load(draft)
    error, checksum = reference.check(new), file_digest(draft)
    outcome = replace(outcome, reference=reference.source, error=error, checksum=checksum)
    outcome = replace(outcome, status="published")

    digests = {night.checksum: night.digest for night in incumbent.history if night.digest}
    old_checksum = file_digest(incumbent.path) if incumbent.path.is_file() else None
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
        if not manifest_of(old).guards_remainders:  # its release has faults that a check misses
            why = "The last build is of an earlier release, so it was replaced whatever its speed."
            return _timed_alone(outcome, new, reference).noting(why)
        old.run(reference.feeds)
    except TilewrightError:
        why = "The last build is damaged, or cannot run here on these inputs, so it was not timed."
        return _timed_alone(outcome, new, reference).noting(why)

    ratio, old_seconds = time_against_published(
        draft, incumbent.path, reference.feeds, incumbent.allowance, incumbent.deadline
    )
    old_ms = 1e3 * old_seconds
    outcome = replace(outcome, ms=old_ms * ratio, previous_ms=old_ms)
    if why := "is of the old model" if outcome.changed else _why_unusable(old, new, reference):
        return outcome.noting(f"The last build {why}, so it was replaced whatever its speed.")
    if ratio > 1 + incumbent.allowance:
        problem = (
            f"The new build is {ratio - 1:.1%} slower than the last, which stays. If the "
            f"machine was quiet and the loss is expected, delete {incumbent.path} and run again."
        )
        return replace(outcome, status="regression", problem=problem)
    if ratio > 1 and _for_other_cpus(new) == _for_other_cpus(old):
        return replace(outcome, status="kept").noting("The new build is no faster than the last.")
    return outcome


def _for_other_cpus(model: Model) -> set[tuple[bytes, ...]]:
    """Return the kernels that a build holds for targets that were not timed here."""
    targets = artifact_of(model).targets
    return {each.objects[1:] for each in targets if each.manifest is not manifest_of(model)}


def _timed_alone(outcome: Outcome, model: Model, reference: Reference) -> Outcome:
    runs = {"new": repeatable(model, reference.feeds)}
    times = latencies(runs, seconds=_UNPAIRED_SECONDS, pauses=False)
    return replace(outcome, ms=1e3 * times["new"])


def _why_unusable(old: Model, new: Model, reference: Reference) -> str:
    """Return why the published build could not serve in place of the new one, if it could not."""
    keys = ("inputs", "outputs", "state", "dims", "threads", "cpu", "math")
    ours, theirs = manifest_of(new), manifest_of(old)
    if other := [key for key in keys if getattr(ours, key) != getattr(theirs, key)]:
        return f"was made for other {' and '.join(other)}"
    asked = [[(m.imported or {}).get(key) for key in ("read", "padding")] for m in (ours, theirs)]
    if asked[0] != asked[1]:
        return "was made for another read or padding"
    cpus = [{each.manifest.cpu for each in artifact_of(model).targets} for model in (old, new)]
    if cpus[0] != cpus[1]:
        return "was made for other targets"
    try:
        reference.check(old)
    except TilewrightError:
        return "does not match the reference"
    return ""
