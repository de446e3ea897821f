"""Times builds in turn with the untuned float32 one, so that all times share one unit."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from tilewright.bench.inputs import typical_runs
from tilewright.bench.runs import Run
from tilewright.bench.timing import time_in_turn, time_undisturbed
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import Task
from tilewright.runtime.model import Model, manifest_of
from tilewright.schedule.knobs import Knobs
from tilewright.transform.quantization.layers import Layer
from tilewright.tuner.executors import open_executor
from tilewright.tuner.executors.interface import Executor
from tilewright.tuner.finishing import remote_build
from tilewright.tuner.precision.savings import layer_seconds
from tilewright.tuner.tuning import Tuning

_SECONDS, _FEWEST_ROUNDS = 1.0, 5  # for each build


class Times(NamedTuple):
    """Holds a build's times, over that of the untuned float32 build."""

    whole: float
    layers: Mapping[Layer, float]
    default_seconds: float


class Timer:
    def __init__(self, tuning: Tuning, float32: Compilation, stack: ExitStack) -> None:
        """A connection to a cluster lasts as long as the `stack`."""
        self._tuning, self._float32, self._stack = tuning, float32, stack
        self._here = tuning.runnable(float32)

    def built(self, build: Compilation, knobs: Mapping[Task, Knobs]) -> Model:
        """Return a build that runs on this machine."""
        if not (knobs or build.precision.variants):
            return self._default
        here = build.retargeted(self._here.settings)
        return here.build(here.knobs_like(knobs), portable=False)

    def time(self, build: Compilation, knobs: Mapping[Task, Knobs], model: Model) -> Times:
        """Time a build on the measuring machine. `model` is what `built` gave for it."""
        runs, count = self._tuning.runs, 1 if model is self._default else 2
        if self._tuning.scheduler:
            executor, there = self._cluster
            pairs = zip((self._float32, build)[:count], ({}, knobs), strict=False)
            makers = [remote_build(each, there.settings, own) for each, own in pairs]
            calls = executor.call(partial(time_builds, makers, runs))
        else:
            calls = time_builds([lambda: self._default, lambda: model][:count], runs)
        unit = float(calls[0].sum()) or 1e-9  # a model may have no kernel
        layers = {x: float(own) for x, own in layer_seconds(build, calls[-1] / unit).items()}
        return Times(float(calls[-1].sum()) / unit or 1, layers, unit)

    @cached_property
    def _cluster(self) -> tuple[Executor, Compilation]:
        return self._stack.enter_context(open_executor(self._float32, self._tuning.scheduler))

    @cached_property
    def _default(self) -> Model:
        return self._here.build({}, portable=False)


def time_builds(builds: Sequence[Callable[[], Model]], real: Sequence[Run]) -> list[np.ndarray]:
    """Return the seconds of each call in each build, corrected for drift in the machine's speed.

    Each build is timed in turn with the first, so only two are in memory at a time.
    """
    base = builds[0]()
    runs, ours = typical_runs(base, real), len(manifest_of(base).calls)

    def timer(model: Model, first: int, count: int) -> Callable[[], np.ndarray]:
        profilers = [run.profiler(model) for run in runs]

        def turn() -> np.ndarray:
            profilers[0]()  # it may find its weights in the cache when it runs alone
            seconds = [run.share * each() for run, each in zip(runs, profilers, strict=True)]
            return np.pad(np.sum(seconds, axis=0), (first, count))

        turn()  # the first runs take memory
        return turn

    own, others = list[np.ndarray](), list[np.ndarray]()
    for build in builds[1:]:
        other = build()
        timers = [timer(base, 0, len(manifest_of(other).calls)), timer(other, ours, 0)]
        rounds = time_undisturbed(timers, _SECONDS, _FEWEST_ROUNDS)[0].sum(axis=1)
        own += list(rounds[:, :ours])
        others.append(np.median(rounds[:, ours:] / rounds[:, :ours].sum(1, keepdims=True), axis=0))
    usual = np.median(
        own or time_in_turn([timer(base, 0, 0)], _SECONDS, _FEWEST_ROUNDS)[:, 0], axis=0
    )
    return [usual, *(shares * usual.sum() for shares in others)]
