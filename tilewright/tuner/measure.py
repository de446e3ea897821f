"""The jobs that workers run: compile a candidate, or check it and time it against the baseline."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import cachetools
import numpy as np

from tilewright.compiler.single import Compiled, Loaded, compile_kernel
from tilewright.errors import TilewrightError
from tilewright.ir import PrimFunc, structural_hash
from tilewright.runtime.native import allocate
from tilewright.schedule.knobs import Knobs, Space, blended, replaying, sample_points
from tilewright.schedule.rules import rule_for
from tilewright.schedule.weights import Weight
from tilewright.settings import Settings
from tilewright.tuner.conditions import CROWDED, Queueing, a_core_each
from tilewright.tuner.peaks import Gauge, Peaks
from tilewright.tuner.sample import ERROR_BUDGET, Sample
from tilewright.tuner.workers import Failure

# Seconds. A turn begins untimed: some cores stall when wide vectors follow narrow ones, and a
# candidate would score well for slowing its baseline. A long kernel hardly notices.
_SETTLING, _SHORTEST_TURN, _LONG_KERNEL = 3e-4, 6e-4, 1e-2
_SECONDS = 0.04  # of timing for a candidate that may lead
_LOSING = 0.12  # a candidate is dropped once it trails by this, over the root of its turns
_cache: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(1 << 30, lambda v: v.nbytes + 1)


@dataclass(frozen=True)
class Bench:
    """How to measure one task."""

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


def compile_candidate(func: PrimFunc, settings: Settings, knobs: Knobs) -> Compiled:
    schedule = rule_for(func).apply(func, Space(settings, replaying(knobs)))
    return compile_kernel(schedule, settings.target)


def measure(bench: Bench, baseline: Compiled, candidate: Compiled, best: float) -> Timing | Failure:
    """Check a candidate, then time it in turn with the baseline. `best` is the score to beat.

    A kernel with free dimensions is taken through all their sample points.
    """
    kernel, timings = Loaded(candidate, bench.settings.threads), list[Timing]()
    for point in sample_points(bench.func.symbols):
        key = bench.key, *point.values()
        try:
            sample = _cached((key, "sample"), partial(Sample.of, bench.func, point, quick=True))
        except TilewrightError:  # sizes that come from data may be at odds at this point
            if timings:
                continue
            raise
        runner = _Runner(bench, key, sample, candidate, kernel)
        if (error := runner.error()) > ERROR_BUDGET:
            return Failure("wrong", f"its error is {error:.3g}, above {ERROR_BUDGET:g}")
        base = _cached((key, "baseline"), partial(_Runner, bench, key, sample, baseline))
        with a_core_each():
            timings.append(replace(_in_turn(runner, base, best), error=error))
    score, waited = blended([t.score for t in timings]), max(t.waited for t in timings)
    peaks = _gauge(bench.settings.threads).read(2) if score < best and waited < CROWDED else None
    return Timing(score, timings[0].baseline_seconds, max(t.error for t in timings), waited, peaks)


def _in_turn(runner: "_Runner", base: "_Runner", best: float) -> Timing:
    once = min(base.time(1) for _ in range(2))
    settling, repeats = (math.ceil(seconds / once) for seconds in (_SETTLING, _SHORTEST_TURN))

    def turn(whose: _Runner) -> float:
        if once < _LONG_KERNEL:
            whose.time(settling)
        return whose.time(repeats)

    pairs: list[tuple[float, float]] = []
    queueing, start, span = Queueing(), time.perf_counter(), _SECONDS
    while True:
        pairs += [(turn(runner), turn(base)) for _ in range(1 + 2 * (not pairs))]
        score = statistics.median(ours / theirs for ours, theirs in pairs)
        losing = score > best * (1 + _LOSING / len(pairs) ** 0.5) and span == _SECONDS
        if losing or (len(pairs) >= 4 and time.perf_counter() > start + span):
            waited = queueing.share
            if waited < CROWDED or span > _SECONDS:
                break
            span *= 3
    if span > _SECONDS:  # another program had a core for most turns, but not for the quickest
        pairs = sorted(pairs, key=math.prod)[: max(len(pairs) // 4, 3)]
        score = statistics.median(ours / theirs for ours, theirs in pairs)
    return Timing(score, statistics.median(theirs for _, theirs in pairs), 0, waited)


def _cached(key: Hashable, make: Callable[[], Any]) -> Any:
    value = _cache.get(key)
    if value is None:
        value = make()
        if value.nbytes < _cache.maxsize:
            _cache[key] = value
    return value


class _ColdWeights:
    """Plausible floats, more than the cache holds. Each call reads the least recently used."""

    def __init__(self, cache_bytes: int) -> None:
        self.memory = allocate(min(max(3 * cache_bytes, 64 << 20), 512 << 20))
        floats = self.memory.view(np.float32)
        floats[:] = np.resize(
            np.random.default_rng(0).normal(0, 0.03, 4099).astype("f"), floats.size
        )
        self._next = 0

    def take(self, size: int) -> int:
        if self._next + size > self.memory.size:
            self._next = 0
        start, self._next = self._next, self._next + size + -size % 64
        return int(self.memory.ctypes.data) + start


_cold_weights = cache(_ColdWeights)
_gauge = cache(partial(Gauge, spins=1 << 17, caches=2))


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _Runner:
    def __init__(
        self,
        bench: Bench,
        key: Hashable,
        sample: Sample,
        compiled: Compiled,
        kernel: Loaded | None = None,
    ) -> None:
        def argument(need: int | Weight) -> np.ndarray:
            if isinstance(need, int):
                return sample.inputs[need]
            own = key, structural_hash(need.recipe), need.sources
            values = _cached(own, lambda: need.compute([sample.inputs[n] for n in need.sources]))
            return need.layout.arrange(values)

        threads, self._sample = bench.settings.threads, sample
        self._kernel = kernel or Loaded(compiled, threads)
        self._arrays = [_aligned_copy(argument(need)) for need in compiled.arguments]
        # An element that the kernel fails to write must not pass for right.
        self._outputs = [allocate(e.nbytes).view(e.dtype).reshape(e.shape) for e in sample.expected]
        for output in self._outputs:
            output.reshape(-1).view(np.uint8)[:] = 0xFE
        self._scratch = allocate(compiled.scratch.size(threads, sample.dims))
        self._addresses = [int(array.ctypes.data) for array in self._arrays + self._outputs]
        self.nbytes = sum(a.nbytes for a in (*self._arrays, *self._outputs, self._scratch))
        self._cold = _cold_weights(bench.settings.target.l3_bytes) if bench.cold else None
        self._packed = [n for n, need in enumerate(compiled.arguments) if isinstance(need, Weight)]

    def error(self) -> float:
        status = self._call(self._addresses)()
        return float("inf") if status else self._sample.error(self._outputs)

    def time(self, repeats: int) -> float:
        calls = [self._call(self._next_addresses()) for _ in range(repeats)]
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / repeats

    def _call(self, addresses: Sequence[int]) -> Any:
        return self._kernel.bind(addresses, self._sample.dims, self._scratch.ctypes.data)

    def _next_addresses(self) -> list[int]:
        """Timing needs no particular weights, so cold ones can stand in for the real."""
        addresses = list(self._addresses)
        for n in self._packed:
            weight = self._arrays[n]
            if (
                self._cold
                and weight.dtype == np.float32
                and weight.nbytes <= self._cold.memory.size
            ):
                addresses[n] = self._cold.take(weight.nbytes)
        return addresses
