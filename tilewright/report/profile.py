"""Profiles one build for the report, as plain values that can cross between processes."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.backend.peaks import Peaks
from tilewright.bench.kernels import KernelTime, time_kernels
from tilewright.bench.peers import Feeds
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.plans import stored_curve
from tilewright.compiler.tasks.extraction import Task
from tilewright.database import nights
from tilewright.database.plans import Curve
from tilewright.database.records import Machine, winner
from tilewright.database.store import Database
from tilewright.ir.printer import format_loops
from tilewright.options.config import Options
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs


@dataclass(frozen=True)
class KernelProfile:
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
class LayerProfile:
    name: str
    shape: str  # of its weights
    variant: str
    share: float | None  # of the total squared error, going by each layer's effect alone


@dataclass(frozen=True)
class Profile:
    kernels: list[KernelProfile]  # the slowest first
    peaks: Peaks | None  # None if the build cannot run here
    curve: list[tuple[int, float]]  # a trial count, and the sum of the kernels' best ms by then
    failures: list[nights.Failures]  # with tasks by name
    layers: Sequence[LayerProfile] = ()  # empty unless there are plans or narrowed layers
    plans: Curve | None = None
    error: float | None = None  # of the plan in use

    @property
    def trials(self) -> int:
        return sum(kernel.trials for kernel in self.kernels)


def recipe(options: Options) -> dict[str, Any]:
    """Return the options that decide what is built, with this machine's defaults spelled out."""
    own = options.model_dump(include={"shapes", "dims", "error", "precision"}, exclude_none=True)
    own |= options.model_dump(include={"state", "read", "padding"}, exclude_defaults=True)
    own |= {"measure": options.measure or "l2"} if options.error is not None else {}
    return own | options.settings.options


def scope_of(compilation: Compilation) -> nights.Scope:
    versions: dict[Machine, dict[str, int]] = {}
    for task in compilation.tasks:
        versions.setdefault(task.backend.machine, {})[task.key] = task.rule.version
    return nights.Scope(versions, compilation.settings.is_strict)


def profile_of(
    database: Database,
    compilation: Compilation,
    knobs: Mapping[Task, Knobs],
    running: tuple[Model, Feeds] | None,
) -> Profile:
    """Profile a build. `running` is the model as built from these knobs, and inputs for it."""
    tasks, scope = compilation.tasks, scope_of(compilation)
    gains, counts = nights.gains(database, scope)
    best_trials = {task: database.best(*task.record_key, scope.strict) for task in tasks}
    timed = running and time_kernels(*running)
    times = {row.name: row for row in timed.kernels if row.calls} if timed else {}

    def kernel(task: Task) -> KernelProfile:
        chosen, space = task.replay(knobs.get(task, {}))
        loops = format_loops(task.backend.lower(chosen), task.name)
        time = times.get(task.name)
        identity = task.name, (time or task).signature, (time or task).calls, task.nodes
        schedule = space.chosen, space.defaults, loops
        return KernelProfile(*identity, *schedule, counts[task.key], speedup(task), time)

    def speedup(task: Task) -> float | None:
        default = database.find(*task.record_key, task.schedule()[0].fingerprint())
        best = winner(best_trials[task])
        if default and default.score and best and best.score:
            return default.score / best.score
        return None

    baselines = {
        task.key: 1e3 * task.calls * statistics.median(r.baseline_seconds or 0 for r in records)
        for task, records in best_trials.items()
        if records
    }
    names = {task.key: task.name for task in tasks}
    plans = None if compilation.precision.budget is None else stored_curve(compilation, database)
    plans = plans and plans.in_measure(compilation.precision.measure)
    return Profile(
        sorted(map(kernel, tasks), key=lambda k: -k.time.ms if k.time else 0),
        timed.peaks if timed else None,
        _curve(gains, baselines),
        [replace(each, task=names[each.task]) for each in nights.failures(database, scope)],
        _layers(compilation, plans) if plans or compilation.precision.variants else (),
        plans,
        compilation.precision.error,
    )


def _layers(compilation: Compilation, plans: Curve | None) -> list[LayerProfile]:
    variants = {x: compilation.precision.variants.get(x, "float32") for x in compilation.layers}
    effects = plans.effects if plans else {}
    squares = {x: effects.get(x.key, {}).get(name, 0) ** 2 for x, name in variants.items()}
    total = sum(squares.values())
    shares = {x: square / total if total else None for x, square in squares.items()}
    return [LayerProfile(x.name, x.shape, name, shares[x]) for x, name in variants.items()]


def _curve(gains: Sequence[nights.Gain], baselines: Mapping[str, float]) -> list[tuple[int, float]]:
    """Return the best total time after each gain. An untried task counts with its first score."""
    scores = {gain.task: gain.score for gain in reversed(gains)}

    def total() -> float:
        return sum(score * baselines.get(task, 0) for task, score in scores.items())

    points = [(0, total())] if gains else []
    for gain in gains:
        if gain.score < scores[gain.task]:
            scores[gain.task] = gain.score
            points.append((gain.number, total()))
    return points
