"""The jobs that workers run: compile a candidate, or check it and time it against a pacer."""

import math
import statistics
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import cachetools
import numpy as np

from tilewright.compiler.single import Compiled, compile_kernel
from tilewright.errors import TilewrightError
from tilewright.ir import PrimFunc, structural_hash
from tilewright.schedule.knobs import Knobs, Space, blended, replaying, sample_points
from tilewright.schedule.rules import rule_for
from tilewright.schedule.weights import Weight
from tilewright.settings import Settings
from tilewright.tuner.conditions import CROWDED, Queueing, a_core_each, stalled
from tilewright.tuner.peaks import Gauge, Peaks
from tilewright.tuner.runners import GpuRunner, HostRunner, Runner
from tilewright.tuner.sample import ERROR_BUDGET, Sample
from tilewright.tuner.workers import Failure

# Seconds. A turn begins untimed: some cores stall when wide vectors follow narrow ones, and a
# candidate would score well for slowing its pacer. A long kernel hardly notices.
_SETTLING, _SHORTEST_TURN, _LONG_KERNEL = 3e-4, 6e-4, 1e-2
_SECONDS = 0.04  # of timing for a candidate that may lead
_LOSING = 0.12  # a candidate is dropped once it trails by this, over the root of its turns
_cache: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(1 << 30, lambda v: v.nbytes + 1)
_gauge = cache(partial(Gauge, spins=1 << 17, caches=2))


@dataclass(frozen=True)
class Bench:
    """How to measure one task. The settings are those of its device."""

    key: str
    func: PrimFunc
    settings: Settings
    cold: bool  # whether the model's weights outgrow the cache


@dataclass(frozen=True)
class Timing:
    score: float
    baseline_seconds: float
    error: float
    waited: float  # the share of the time that its threads had to wait for a core
    peaks: Peaks | None = None  # of the machine just then, if the candidate leads

    def against_baseline(self, pacer_score: float) -> "Timing":
        """As measured, it is against the pacer."""
        seconds = self.baseline_seconds / pacer_score
        return replace(self, score=self.score * pacer_score, baseline_seconds=seconds)


def compile_candidate(func: PrimFunc, settings: Settings, knobs: Knobs) -> Compiled:
    schedule = rule_for(func, bool(settings.gpu)).apply(func, Space(settings, replaying(knobs)))
    return compile_kernel(schedule, settings.target)


def measure(bench: Bench, pacer: Compiled, candidate: Compiled, best: float) -> Timing | Failure:
    """Check a candidate, then time it in turn with the pacer. `best` is the ratio to beat.

    A kernel with free dimensions is taken through all their sample points.
    """
    timings = list[Timing]()
    for point in sample_points(bench.func.symbols):
        key = bench.key, *point.values()
        try:
            sample = _cached((key, "sample"), partial(Sample.of, bench.func, point, quick=True))
        except TilewrightError:  # sizes that come from data may be at odds at this point
            if timings:
                continue
            raise
        runner = runner_of(bench, key, sample, candidate)
        if (error := runner.error()) > ERROR_BUDGET:
            return Failure("wrong", f"its error is {error:.3g}, above {ERROR_BUDGET:g}")
        base = _cached((key, pacer.code), partial(runner_of, bench, key, sample, pacer))
        with a_core_each():
            timings.append(replace(_in_turn(runner, base, best), error=error))
    score, waited = blended([t.score for t in timings]), max(t.waited for t in timings)
    gauged = score < best and waited < CROWDED and not bench.settings.gpu
    peaks = _gauge(bench.settings.threads).read(2) if gauged else None
    return Timing(score, timings[0].baseline_seconds, max(t.error for t in timings), waited, peaks)


def _in_turn(runner: Runner, base: Runner, best: float) -> Timing:
    once = min(base.time(1) for _ in range(2))
    settling, repeats = (math.ceil(seconds / once) for seconds in (_SETTLING, _SHORTEST_TURN))

    def turn(whose: Runner) -> float:
        if once < _LONG_KERNEL:
            whose.time(settling)
        return whose.time(repeats)

    pairs: list[tuple[float, float]] = []
    queueing, start = Queueing(), time.perf_counter()

    def has_lasted(seconds: float) -> bool:
        return len(pairs) >= 4 and time.perf_counter() > start + seconds

    while True:
        pairs += [(turn(runner), turn(base)) for _ in range(1 + 2 * (not pairs))]
        score = statistics.median(ours / theirs for ours, theirs in pairs)
        if has_lasted(_SECONDS) or score > best * (1 + _LOSING / len(pairs) ** 0.5):
            break
    if (waited := max(queueing.share, stalled(pairs))) < CROWDED:
        return Timing(score, statistics.median(theirs for _, theirs in pairs), 0, waited)

    def brief_turns(whose: Runner) -> list[float]:
        return [whose.time(settling) for _ in range(3)][1:]

    # Another program has a core for most turns. Only short ones escape it, and seldom a whole pair.
    while True:
        pairs += zip(brief_turns(runner), brief_turns(base), strict=True)
        ours, theirs = map(min, zip(*pairs, strict=True))
        is_losing = len(pairs) > 8 and ours / theirs > best * (1 + _LOSING)
        if is_losing or has_lasted(3 * _SECONDS):
            return Timing(ours / theirs, theirs, 0, waited)


def _cached(key: Hashable, make: Callable[[], Any]) -> Any:
    value = _cache.get(key)
    if value is None:
        value = make()
        if value.nbytes < _cache.maxsize:
            _cache[key] = value
    return value


def runner_of(bench: Bench, key: Hashable, sample: Sample, compiled: Compiled) -> Runner:
    def argument(need: int | Weight) -> np.ndarray:
        if isinstance(need, int):
            return sample.inputs[need]
        own = key, structural_hash(need.recipe), need.sources
        values = _cached(own, lambda: need.compute([sample.inputs[n] for n in need.sources]))
        return need.layout.arrange(values)

    given = compiled, list(map(argument, compiled.arguments)), sample, bench.settings
    return GpuRunner(*given) if bench.settings.gpu else HostRunner(*given, bench.cold)
