"""All that the report says of one build, as plain values that can cross between processes."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.bench.peers import Feeds
from tilewright.bench.report import KernelTime, per_kernel
from tilewright.compiler.building import schedule_task
from tilewright.compiler.kin import machine_of
from tilewright.config import Options
from tilewright.database import nights
from tilewright.database.records import winner
from tilewright.database.store import Database
from tilewright.ir.printer import format_loops
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs, Space, replaying
from tilewright.schedule.lower import lower
from tilewright.settings import Settings
from tilewright.tasks import Task, by_device
from tilewright.tuner.peaks import Peaks, measure_peaks

_peaks = functools.cache(measure_peaks)


@dataclass(frozen=True)
class Kernel:
    name: str
    signature: str
    calls: int
    nodes: list[str]
    knobs: Knobs
    defaults: Knobs
    loops: str
    trials: int
    speedup: float | None  # of its best trial over the default schedule's
    time: KernelTime | None


@dataclass(frozen=True)
class Portrait:
    kernels: list[Kernel]  # the slowest first
    peaks: Peaks | None  # None if the build cannot run here
    curve: list[tuple[int, float]]  # after so many trials, the sum of the kernels' best ms
    failures: list[nights.Failures]  # with tasks by name

    @property
    def trials(self) -> int:
        return sum(kernel.trials for kernel in self.kernels)


def recipe(options: Options) -> dict[str, Any]:
    """The options that decide what is built, said so that they mean the same on any machine."""
    return options.model_dump(include={"shapes", "dims"}) | options.settings.options


def scope_of(tasks: Sequence[Task], settings: Settings) -> nights.Scope:
    groups = by_device(tasks, settings).items()
    versions = {machine_of(own): {t.key: t.rule.version for t in group} for own, group in groups}
    return nights.Scope(versions, settings.strict)


def portray(
    database: Database,
    tasks: Sequence[Task],
    knobs: Mapping[Task, Knobs],
    settings: Settings,
    running: tuple[Model, Feeds] | None,
) -> Portrait:
    """`running` is the model as built from these knobs, and inputs for it."""
    scope = scope_of(tasks, settings)
    gains, counts = nights.gains(database, scope)
    homes = {t: (t.key, machine_of(t.own(settings)), t.rule.version) for t in tasks}
    leaders = {task: database.best(*home, scope.strict) for task, home in homes.items()}
    peaks, times = None, {}
    if running:
        peaks = _peaks(settings.threads)
        times = {row.name: row for row in per_kernel(*running, peaks)}

    def kernel(task: Task) -> Kernel:
        space = Space(task.own(settings), replaying(knobs.get(task, {})))
        loops = format_loops(lower(task.rule.apply(task.func, space)), task.name)
        identity = task.name, task.signature, task.calls, task.nodes
        schedule = space.chosen, space.defaults, loops
        return Kernel(*identity, *schedule, counts[task.key], speedup(task), times.get(task.name))

    def speedup(task: Task) -> float | None:
        fingerprint = schedule_task(task, {}, settings).fingerprint()
        default = database.find(*homes[task], fingerprint)
        best = winner(leaders[task])
        return (
            default.score / best.score
            if default and default.score and best and best.score
            else None
        )

    baselines = {
        task.key: 1e3 * task.calls * statistics.median(r.baseline_seconds or 0 for r in records)
        for task, records in leaders.items()
        if records
    }
    names = {task.key: task.name for task in tasks}
    return Portrait(
        sorted(map(kernel, tasks), key=lambda k: -k.time.ms if k.time else 0),
        peaks,
        _curve(gains, baselines),
        [replace(each, task=names[each.task]) for each in nights.failures(database, scope)],
    )


def _curve(gains: Sequence[nights.Gain], baselines: Mapping[str, float]) -> list[tuple[int, float]]:
    """Until its first trial, a task counts with what that trial went on to measure."""
    scores = {gain.task: gain.score for gain in reversed(gains)}

    def total() -> float:
        return sum(score * baselines.get(task, 0) for task, score in scores.items())

    points = [(0, total())] if gains else []
    for gain in gains:
        if gain.score < scores[gain.task]:
            scores[gain.task] = gain.score
            points.append((gain.number, total()))
    return points
