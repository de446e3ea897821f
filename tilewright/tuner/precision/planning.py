"""Tunes a model's precision and its schedules, and stores the curve of error against time."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tilewright.bench.error import Metric
from tilewright.bench.samples import Given
from tilewright.bench.timing import SIGNIFICANT
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.compiler.plans import plan_key
from tilewright.compiler.precision import promising
from tilewright.compiler.tasks.extraction import Task
from tilewright.compiler.tasks.records import recorded_knobs
from tilewright.database.plans import Curve, Point, store_curve
from tilewright.errors import listed
from tilewright.schedule.knobs import ALGORITHM, Knobs
from tilewright.transform.quantization.layers import Layer
from tilewright.transform.quantization.variants import VARIANTS
from tilewright.tuner.budget import Budget
from tilewright.tuner.executors import open_executor
from tilewright.tuner.precision.effects import layer_effects
from tilewright.tuner.precision.knapsack import Moves, Option
from tilewright.tuner.precision.reach import reached_layers
from tilewright.tuner.precision.savings import layer_seconds, savings
from tilewright.tuner.precision.search import PlanSearch, enough_samples, errors_of, halves
from tilewright.tuner.precision.timing import time_builds
from tilewright.tuner.tuning import Progress, TuneResult, Tuning, remote_build

_SCREENING = 0.4  # the largest share of the budget that goes to choosing instructions
_SCREENING_PATIENCE = 2  # trials of one task: its default, and the instruction that may beat it
_WORTHWHILE = 0.03  # of a layer's time; a variant must save so much more than a more accurate one
_LEAST_ERROR = 1e-6  # for a layer that changed no output, times its variant's rank
_log = logging.getLogger(__name__)


@dataclass
class Planner:
    tuning: Tuning
    compilation: Compilation
    error: float
    metric: Metric | None = None

    def run(self, given: Given) -> TuneResult:
        self.compilation = self.compilation.narrowed(Precision({}, budget=self.error))
        self._say("running the strict build on the samples")
        with enough_samples(given, self._here) as self._samples:
            self.tuning = replace(self.tuning, runs=self._samples.representative())
            return self._tune()

    def _tune(self) -> TuneResult:
        self._say("finding the layers that the samples reach")
        self._reached = self._reached_layers()
        uniform = self._uniform_builds()
        failed = self._screen(list(uniform.values()))
        self._say("timing each layer's variants")
        seconds, saved = self._savings(uniform)
        effects = self._effects(saved)
        options = {
            layer: [Option(name, own[name], effects[layer][name]) for name in own]
            for layer, own in saved.items()
        }
        self._say("measuring the error of whole plans")
        moves = Moves(options)
        search = PlanSearch(self._here, moves, self._samples, self.metric, seconds)
        chosen, counts = search.run(self.error)
        builds = {
            n: self.compilation.narrowed(Precision(moves.plan(n), budget=self.error))
            for n in counts
        }
        others = [build for count, build in builds.items() if count != chosen]
        result = self.tuning.run(builds[chosen], others, times_the_model=False)

        self._say("confirming and timing the plans")
        default_ms, points = self._points(list(builds.values()))
        by_key = {layer.key: errors for layer, errors in effects.items()}
        curve = Curve(points, len(self._samples), self.metric is not None, by_key)
        source = self.compilation.module.source
        with self.tuning.database() as database:
            key, machine = plan_key(self.compilation), self.compilation.preferred.machine
            store_curve(database, key, source.path if source else "", machine, curve)
        if not (best := curve.within(self.error)).variants:
            _log.warning(
                "No narrower plan is both faster and within %g, so it stays float32.", self.error
            )
        return replace(
            result,
            failed=failed + result.failed,
            seconds=self.tuning.budget.elapsed,
            default_ms=default_ms,
            tuned_ms=best.ms,
            error=best.error,
            curve=[{"error": point.error, "ms": point.ms} for point in points],
        )

    @cached_property
    def _here(self) -> Compilation:
        return self.tuning.runnable(self.compilation)

    def _say(self, phase: str) -> None:
        self.tuning.watch(Progress(phase, self.tuning.budget, []))

    def _reached_layers(self) -> dict[Layer, set[int]]:
        reached = reached_layers(self._here, self._samples)
        if others := [layer.name for layer in self.compilation.layers if layer not in reached]:
            _log.warning(
                "These layers stay in float32, as too few samples show their effect: %s. To narrow "
                "them, add samples that use them, and shuffle the samples.",
                listed(others),
            )
        return reached

    def _uniform_builds(self) -> dict[str, Compilation]:
        """Return, for each variant, the model with it in all layers where it could be faster."""
        layers = defaultdict[str, list[Layer]](list)
        for layer in self._reached:
            for name in promising(layer, self.compilation.preferred.settings.target):
                layers[name].append(layer)
        plans = {name: dict.fromkeys(layers[name], name) for name in VARIANTS if name in layers}
        return {name: self.compilation.narrowed(Precision(plan)) for name, plan in plans.items()}

    def _screen(self, builds: Sequence[Compilation]) -> int:
        """Try instructions that are never defaults, so that variants are timed at their best."""

        def is_held_back(task: Task) -> bool:
            space = task.schedule()[1]
            default = space.chosen.get(ALGORITHM)
            return default is not None and default != space.options[ALGORITHM][0]

        every = (task for build in (self.compilation, *builds) for task in build.tasks)
        if not (tasks := list(filter(is_held_back, every))):
            return 0
        whole = self.tuning.budget
        trials = math.ceil(min(_SCREENING * whole.trials, 2 * _SCREENING_PATIENCE * len(tasks)))
        part = Budget(
            trials, _SCREENING * whole.seconds, _SCREENING_PATIENCE, counts_earlier_runs=True
        )
        failed = replace(self.tuning, budget=part).search_only(self.compilation, builds, tasks)
        whole.used += part.used
        return failed

    def _knobs(self, build: Compilation) -> dict[Task, Knobs]:
        with self.tuning.database() as database:
            return recorded_knobs(database, build.tasks)

    def _timed(
        self, builds: Sequence[tuple[Compilation, Mapping[Task, Knobs]]]
    ) -> list[np.ndarray]:
        with open_executor(self.compilation, self.tuning.scheduler) as (executor, there):
            makers = [remote_build(build, there.settings, knobs) for build, knobs in builds]
            return executor.call(partial(time_builds, makers, self.tuning.runs))

    def _savings(
        self, uniform: Mapping[str, Compilation]
    ) -> tuple[float, dict[Layer, dict[str, float]]]:
        """Return the float32 build's seconds, and what each worthwhile variant of a layer saves."""
        builds = [self.compilation, *uniform.values()]
        times = self._timed([(build, self._knobs(build)) for build in builds])
        before, *afters = map(layer_seconds, builds, times)
        saved = defaultdict[Layer, dict[str, float]](dict)
        for (name, build), after in zip(uniform.items(), afters, strict=True):
            for layer, seconds in savings(before, after, list(build.precision.variants)).items():
                to_beat = max(saved[layer].values(), default=0)
                if seconds > to_beat + _WORTHWHILE * before[layer]:
                    saved[layer][name] = seconds
        return float(times[0].sum()), saved

    def _effects(self, saved: Mapping[Layer, Mapping[str, float]]) -> dict[Layer, dict[str, float]]:
        effects, choosing = defaultdict[Layer, dict[str, float]](dict), halves(self._samples)[0]
        for rank, name in enumerate(VARIANTS, 1):
            if layers := {x: self._reached[x] for x, own in saved.items() if name in own}:
                self._say(f"measuring each layer's error in {name}")
                errors = layer_effects(self._here, layers, name, self._samples, choosing)
                for layer, error in errors.items():
                    effects[layer][name] = max(error, rank * _LEAST_ERROR)
        return effects

    def _points(self, builds: Sequence[Compilation]) -> tuple[float, list[Point]]:
        """Return the untuned float32 time, and the tuned plans that beat all more accurate ones."""
        tuned = [(build, self._knobs(build)) for build in builds]
        *times, default = (
            1e3 * float(t.sum()) for t in self._timed([*tuned, (self.compilation, {})])
        )
        measured = []
        for (build, knobs), ms in zip(tuned, times, strict=True):
            here = build.retargeted(self._here.settings)
            model = here.build(here.knobs_like(knobs), portable=False)
            error = errors_of(model, self._samples, self.metric).promised
            variants = {layer.key: name for layer, name in build.precision.variants.items()}
            measured.append(Point(error, ms, variants))
        # That of float32 is stored whatever its error, and JSON has no infinity.
        points = [replace(measured[0], error=min(measured[0].error, sys.float_info.max))]
        for point in sorted(measured[1:], key=lambda point: point.error):
            if math.isfinite(point.error) and point.ms * SIGNIFICANT < points[-1].ms:
                points.append(point)
        return default, points
