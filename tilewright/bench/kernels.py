"""Times each kernel inside a running model, and relates its work to the machine's peaks.

A share of a peak is given only where that peak bounds the kernel, so it never exceeds 1.
"""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.backend.peaks import Peaks, Probes
from tilewright.base.target import host, resolve_target, target_name
from tilewright.bench.formulas import evaluate, with_sizes
from tilewright.bench.noise import BUSY, RunQueueWait, stalled
from tilewright.bench.peers import Feeds
from tilewright.bench.runs import Run
from tilewright.bench.timing import time_in_turn
from tilewright.runtime.artifact import KernelInfo, Kind, Manifest, Work
from tilewright.runtime.model import Model, Tally, manifest_of

_SECONDS, _ROUNDS = 2, 5  # the least time and the fewest rounds of a profile
_UNCACHED = 2  # data of so many times the last-level cache must come from memory
MULTIPLYING = Kind.PRODUCT, Kind.CONVOLUTION, Kind.ATTENTION
# Files of formats 1 to 5 hold no kinds, but their kernels are named after their reductions.
_KINDS_BY_NAME = {
    r"attention|(peak|max)\w*_matmul": Kind.ATTENTION,
    r"^(depthwise_)?conv(?!ert)": Kind.CONVOLUTION,
    r"matmul|einsum": Kind.PRODUCT,
    r"norm|softmax|pool|mean|^(sum|min_max|row_scales|peak)": Kind.REDUCTION,
}


class Remark(enum.StrEnum):
    """A remark says how to read a kernel's share of a peak, or why it has none."""

    NONE = ""
    AT_MOST = "at most"  # the kernel may skip some of the work that is counted
    SKIPS = "skips"  # it skips so much that the count is no guide
    CACHE = "cache"  # its data may come from a cache
    VARIES = "varies"  # its sizes may change from one turn of a loop to the next
    OLD_FILE = "old file"  # the file does not say what it does in this run
    NO_PEAK = "no peak"  # no peak that was measured bounds it
    GPU = "GPU"


@dataclass(frozen=True)
class KernelTime:
    name: str
    kind: str
    signature: str  # the shapes in its slowest call
    node: str
    calls: int
    ms: float  # of all its calls in one run
    share: float
    gflops: float | None = None
    gbytes: float | None = None
    of_peak_flops: float | None = None
    of_peak_bytes: float | None = None  # counts only the bytes that must come from memory
    instruction: str = ""  # the one whose peak applies, if that is not float32 FMA
    is_fast_algorithm: bool = False
    remark: Remark = Remark.NONE


@dataclass(frozen=True)
class KindTime:
    kind: str
    kernels: int
    calls: int
    ms: float
    share: float


@dataclass(frozen=True)
class KernelTimes:
    kernels: list[KernelTime]  # the slowest first
    peaks: Peaks
    is_busy: bool = False  # other programs took the cores for some of the time

    @property
    def kinds(self) -> list[KindTime]:
        """Return the totals of the kinds that the run called, the slowest first."""

        def total(kind: str) -> KindTime:
            own = [k for k in self.kernels if k.kind == kind and k.calls]
            calls, ms = sum(k.calls for k in own), sum(k.ms for k in own)
            return KindTime(kind, len(own), calls, ms, sum(k.share for k in own))

        totals = (each for each in map(total, Kind) if each.calls)
        return sorted(totals, key=lambda each: -each.ms)


def time_kernels(model: Model, feeds: Feeds) -> KernelTimes:
    """Time a run's kernels in turn with the peaks. A peak counts with its best time.

    A call counts with its median, or on a busy machine with its best time too.
    """
    manifest, run = manifest_of(model), Run(dict(feeds))
    target = resolve_target(target_name(manifest.cpu, " ".join(manifest.features)))
    tally, profiler = run.tally(model), run.profiler(model)
    called = (manifest.kernels[n] for n in np.compress(tally.counts, manifest.calls))
    probes = Probes(model.threads, {kernel.instruction for kernel in called}, target)

    def turn() -> np.ndarray:
        probes.take_turn()
        profiler()  # this run fills the caches again
        return profiler()

    waiting = RunQueueWait()
    times = time_in_turn([turn], _SECONDS, _ROUNDS)[:, 0]
    probes.take_turn()
    is_busy = max(waiting.share, stalled(times.sum(axis=1) + 1e-9)) > BUSY
    seconds = times.min(axis=0) if is_busy else np.median(times, axis=0)
    return KernelTimes(kernel_rows(manifest, tally, seconds, probes.peaks), probes.peaks, is_busy)


class _Call(NamedTuple):
    """Holds one call in the model's program. A loop makes it many times, and a branch never."""

    times: int
    seconds: float  # of all those times
    signature: str
    amounts: tuple[int, ...] | Remark  # the flops, bytes and weights' bytes of one time, if known


def kernel_rows(
    manifest: Manifest, tally: Tally, seconds: np.ndarray, peaks: Peaks
) -> list[KernelTime]:
    """Return a row for each kernel, the slowest first, given the seconds of each call."""
    calls: list[list[_Call]] = [[] for _ in manifest.kernels]
    weights = 0
    for n in np.flatnonzero(tally.counts):
        call = _call(manifest, tally, int(n), float(seconds[n]))
        calls[manifest.calls[n]].append(call)
        weights += 0 if isinstance(call.amounts, Remark) else call.amounts[-1]
    are_weights_cold = min(weights, manifest.weight_bytes) > _UNCACHED * host().l3_bytes
    rows = []
    for kernel, own in zip(manifest.kernels, calls, strict=True):
        time = sum(call.seconds for call in own)
        signature = max(own, key=lambda call: call.seconds).signature if own else kernel.signature
        figures = sum(call.times for call in own), 1e3 * time, time / (float(seconds.sum()) or 1)
        row = KernelTime(kernel.name, _kind(kernel), signature, kernel.node, *figures)
        rows.append(_rated(row, kernel, own, peaks, are_weights_cold) if time > 0 else row)
    return sorted(rows, key=lambda row: -row.ms)


def _kind(kernel: KernelInfo) -> Kind:
    named = (kind for name, kind in _KINDS_BY_NAME.items() if re.search(name, kernel.name))
    kind = next(named, Kind.ELEMENTWISE if kernel.flops else Kind.MOVEMENT)
    # A convolution whose windows do not overlap has the structure of a product.
    if kernel.work and (kernel.work.kind, kind) != (Kind.PRODUCT, Kind.CONVOLUTION):
        return Kind(kernel.work.kind)
    return kind


def _call(manifest: Manifest, tally: Tally, number: int, seconds: float) -> _Call:
    kernel, times = manifest.kernels[manifest.calls[number]], int(tally.counts[number])
    if (work := kernel.work) is None:
        steps = manifest.steps
        names = (f"{name}/{steps[name]}" if name in steps else name for name in manifest.dims)
        signature = with_sizes(kernel.signature, dict(zip(names, tally.sizes, strict=False)))
        # Such a file counts work at the likely sizes, and does not count the turns of a loop.
        is_fixed = not (
            manifest.found or re.search(r"[^\dx, >-]", kernel.signature.replace("scalar", ""))
        )
        counted = kernel.flops, kernel.bytes, 0
        return _Call(times, seconds, signature, counted if is_fixed else Remark.OLD_FILE)
    positions = manifest.call_sizes[number]
    sizes = {f"s{n}": tally.sizes[position] for n, position in enumerate(positions)}
    signature = _signature(work, sizes)
    if times > 1 and any(position >= len(manifest.dims) for position in positions):
        return _Call(times, seconds, signature, Remark.VARIES)
    formulas = work.flops, work.bytes, work.weight_bytes
    return _Call(times, seconds, signature, tuple(evaluate(each, sizes) for each in formulas))


def _signature(work: Work, sizes: Mapping[str, int]) -> str:
    shapes = ("x".join(str(evaluate(size, sizes)) for size in shape) for shape in work.shapes)
    *inputs, output = (shape or "scalar" for shape in shapes)
    return f"{', '.join(inputs)} -> {output}"


def _rated(
    row: KernelTime, kernel: KernelInfo, calls: Sequence[_Call], peaks: Peaks, is_cold: bool
) -> KernelTime:
    """Add a kernel's rates to its row. `is_cold` says that weights must come from memory."""
    totals = np.zeros(3)
    for call in calls:
        if isinstance(call.amounts, Remark):
            return replace(row, remark=call.amounts)
        flops, moved, weights = call.amounts
        cold = moved if moved > _UNCACHED * host().l3_bytes else weights * is_cold
        totals += np.multiply(call.times, (flops, moved, cold), dtype=float)
    flop_rate, byte_rate, cold_rate = (1e3 * totals / row.ms).tolist()
    row = replace(row, gflops=flop_rate / 1e9, gbytes=byte_rate / 1e9)
    if kernel.on_gpu:
        return replace(row, remark=Remark.GPU)
    work = kernel.work
    may_skip = work is None or work.may_skip  # an earlier file may also hide a fast algorithm
    is_streamed = cold_rate > byte_rate / 2 and not may_skip
    if is_streamed and cold_rate <= peaks.bytes:
        row = replace(row, of_peak_bytes=cold_rate / peaks.bytes)
    elif is_streamed or row.kind not in MULTIPLYING:
        row = replace(row, remark=Remark.CACHE)
    if row.kind not in MULTIPLYING:
        return row
    peak = peaks.instructions.get(kernel.instruction) if kernel.instruction else peaks.flops
    if not peak or (work and not (kernel.instruction or work.is_float32)):
        return replace(row, remark=Remark.NO_PEAK)
    row = replace(row, instruction=kernel.instruction)
    row = replace(row, is_fast_algorithm=bool(work and work.is_fast_algorithm))
    if flop_rate > peak:
        remark = Remark.OLD_FILE if work is None else Remark.SKIPS if may_skip else Remark.NO_PEAK
        return replace(row, gflops=None, remark=remark)
    remark = Remark.AT_MOST if may_skip else row.remark
    return replace(row, of_peak_flops=flop_rate / peak, remark=remark)
