"""Measures a candidate, which is checked and then timed in turn with a reference kernel."""

import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import cachetools
import numpy as np

from tilewright.backend import Backend
from tilewright.backend.interface import Call, Runner
from tilewright.backend.kernel import Kernel
from tilewright.base.workers import Failure
from tilewright.bench.timing import Timer, paired_ratio, time_undisturbed
from tilewright.errors import TilewrightError
from tilewright.ir import PrimFunc, structural_hash
from tilewright.ir.sizes import weighted_mean
from tilewright.schedule.cpu.opaque import AS_WRITTEN, has_points
from tilewright.schedule.weights import Weight
from tilewright.tuner.measure.case import Case, likely_cases
from tilewright.tuner.measure.reference import Piece
from tilewright.tuner.measure.sample import ERROR_BUDGET, Sample

# In seconds. Each turn begins with a warm-up: some cores stall when wide vectors follow narrow
# ones, so a candidate could score well by slowing its reference. A long kernel needs none.
_WARM_UP, _SHORTEST_TURN, _LONG_KERNEL = 3e-4, 6e-4, 1e-2
_SECONDS = 0.04  # of timing for a candidate that is not pruned
_PRUNING_MARGIN = 0.12  # a candidate is pruned once it trails the best by this / sqrt(rounds)
_SMALL = 0.25  # of the first case's operations
_CACHE_BYTES = 1 << 30  # bounds each of the two caches of a worker
_Cache: TypeAlias = cachetools.LRUCache[Hashable, Any]
_OUTLIER = 16  # activations are clipped to this for timing; their spread is about 1
# Samples are slow to make, so they have their own cache, where no large runner can evict them.
_samples, _prepared = (_Cache(_CACHE_BYTES, lambda value: value.nbytes + 1) for _ in range(2))


@dataclass(frozen=True)
class Workload:
    """Holds what a worker needs to measure the candidates of one task."""

    key: str  # the task's, which names what the worker caches, for other tuners too
    func: PrimFunc
    backend: Backend
    model_weight_bytes: int = 0
    cases: Sequence[Case] = ()  # without any, it is timed at its likely sizes

    @property
    def timed(self) -> Sequence[Case]:
        return self.cases or likely_cases(self.func)

    @property
    def only_checked(self) -> list[Case]:
        """Return the likely sizes that are small beside the cases, and may show other faults."""
        most = _SMALL * self.cases[0].operations(self.func) if self.cases else 0
        return [case for case in likely_cases(self.func) if case.operations(self.func) < most]


@dataclass(frozen=True)
class Timing:
    ratio: float  # the candidate's time over the reference kernel's
    reference_seconds: float
    error: float = 0
    lost: float = 0  # the share of the time that other programs took


def measure(work: Workload, reference: Kernel, candidate: Kernel, best: float) -> Timing | Failure:
    """Check and time a candidate at each of its sizes. `best` is the ratio that it has to beat."""
    timings = list[Timing]()
    for number, case in enumerate([*work.timed, *work.only_checked]):
        key = work.key, *case.key
        try:
            sample = _cached(_samples, key, partial(_sample, work, case, key))
        except TilewrightError:  # sizes that come from data may contradict each other here
            if timings:
                continue
            raise
        runner = runner_of(work, key, sample, candidate)
        if (error := worst_error(runner, key, sample, candidate)) > ERROR_BUDGET:
            return Failure("wrong", f"its error is {error:.3g}, above {ERROR_BUDGET:g}")
        if number >= len(work.timed):
            continue
        _clip_outliers(runner, work, sample, candidate)
        make_base = partial(_for_timing, work, key, sample, reference)
        base_key = key, work.backend, work.model_weight_bytes, reference.code
        base = _cached(_prepared, base_key, make_base)
        timings.append(time_against(runner, base, best, error))
    ratio, seconds = weighted_mean([t.ratio for t in timings]), timings[0].reference_seconds
    return Timing(ratio, seconds, max(t.error for t in timings), max(t.lost for t in timings))


def _sample(work: Workload, case: Case, key: Hashable) -> Sample:
    """Draw a sample. An opaque kernel is expected to give what its body gives as it is written."""
    sample = Sample.of(work.func, case.dims(work.func), quick=True, tables=case.tables)
    if not (work.func.is_opaque and has_points(work.func)):
        return sample
    outputs = runner_of(work, key, sample, work.backend.compile(work.func, AS_WRITTEN)).run()
    pieces = ((Piece(n, (slice(None),) * x.ndim), x.copy()) for n, x in enumerate(outputs or ()))
    return replace(sample, expected=list(pieces))


def time_against(runner: Runner, reference: Runner, best: float, error: float = 0) -> Timing:
    once = min(reference.time(1) for _ in range(2))

    def timer(whose: Runner) -> Timer:
        def turn() -> float:
            if once < _LONG_KERNEL:
                whose.time(math.ceil(_WARM_UP / once))
            return whose.time(math.ceil(_SHORTEST_TURN / once))

        return turn

    def is_losing(times: np.ndarray) -> bool:
        return bool(paired_ratio(*times.T) > best * (1 + _PRUNING_MARGIN / len(times) ** 0.5))

    timers = [timer(runner), timer(reference)]
    times, lost = time_undisturbed(timers, _SECONDS, is_settled=is_losing)
    return Timing(paired_ratio(*times.T), float(statistics.median(times[:, 1])), error, lost)


def runner_of(work: Workload, key: Hashable, sample: Sample, kernel: Kernel) -> Runner:
    arrays = [_argument(need, key, sample) for need in kernel.arguments]
    outputs = sample.unwritten_outputs()
    return work.backend.runner(kernel, Call(arrays, outputs, sample.dims, work.model_weight_bytes))


def _for_timing(work: Workload, key: Hashable, sample: Sample, kernel: Kernel) -> Runner:
    _clip_outliers(runner := runner_of(work, key, sample, kernel), work, sample, kernel)
    return runner


def _clip_outliers(runner: Runner, work: Workload, sample: Sample, kernel: Kernel) -> None:
    """Clip the activations for timing, since a tile with an outlier takes a slow path."""
    floats = {n for n, b in enumerate(work.func.inputs) if b.dtype == "float32" and not b.constant}
    for position, need in enumerate(kernel.arguments):
        if isinstance(need, int) and need in floats:
            runner.write(position, np.clip(sample.inputs[need], -_OUTLIER, _OUTLIER))


def worst_error(runner: Runner, key: Hashable, sample: Sample, kernel: Kernel) -> float:
    """Return a kernel's worst error on a sample and its harder ones, and restore the runner."""

    def switch(old: Sample, new: Sample, key: Hashable) -> None:
        for position, need in enumerate(kernel.arguments):
            sources = [need] if isinstance(need, int) else need.sources
            if any(old.inputs[n] is not new.inputs[n] for n in sources):
                runner.write(position, _argument(need, key, new))

    errors = [sample.error(runner.run())]
    for number, harder in enumerate(sample.harder):
        switch(sample, harder, (key, "harder", number))
        errors.append(harder.error(runner.run()))
        switch(harder, sample, key)
    return max(errors)


def _argument(need: int | Weight, key: Hashable, sample: Sample) -> np.ndarray:
    if isinstance(need, int):
        return sample.inputs[need]
    own = key, structural_hash(need.recipe), need.sources
    compute = partial(need.compute, [sample.inputs[n] for n in need.sources])
    return need.layout.arrange(_cached(_prepared, own, compute))


def _cached(store: _Cache, key: Hashable, make: Callable[[], Any]) -> Any:
    value = store.get(key)
    if value is None:
        value = make()
        if value.nbytes < store.maxsize:
            store[key] = value
    return value
