"""Measures what `bench` prints: a model's latency beside its peers', and each kernel's time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilewright.backend.peaks import Peaks
from tilewright.bench.peers import Feeds, Runner, open_peer, output_error
from tilewright.bench.reading import as_returned
from tilewright.bench.runs import Run
from tilewright.bench.timing import latencies, time_in_turn
from tilewright.errors import TilewrightError
from tilewright.ir.graph import Reading
from tilewright.runtime.model import Model, manifest_of, repeatable

OURS = "tilewright"


@dataclass(frozen=True)
class Latency:
    runtime: str
    ms: float
    ratio: float  # this runtime's time over ours
    error: float | None  # between our outputs and the peer's, unless all are random


@dataclass(frozen=True)
class KernelTime:
    name: str
    signature: str
    calls: int
    ms: float  # of all its calls in one run
    share: float
    gflops: float  # of the definition's arithmetic, so a fast algorithm can pass the peak
    gbytes: float
    of_peak_flops: float | None = None  # the peaks are the CPU's, so not for a kernel on a GPU
    of_peak_bytes: float | None = None
    node: str = ""
    instruction: str = ""  # the one whose peak applies, if that is not float32 FMA


def compare(
    model: Model, feeds: Feeds, peers: Sequence[str], reading: Reading | None = None
) -> list[Latency]:
    """Time a model and its peers. They compute whole outputs, which are cut only to compare."""
    source = manifest_of(model).source
    if peers and source is None:
        raise TilewrightError("This model was not built from an ONNX file, so no peer can run it.")
    names, reading = [info.name for info in model.outputs], reading or Reading()
    some = names if manifest_of(model).state or reading.cuts else None
    runners = {name: open_peer(name, str(source), feeds, model.threads, some) for name in peers}

    def like_ours(run: Runner) -> Runner:
        return lambda: as_returned(reading, feeds, dict(zip(names, run(), strict=True)))

    ours = partial(model.run, feeds)
    errors = {name: _error(ours, like_ours(run)) for name, run in runners.items()}
    times = latencies({OURS: repeatable(model, feeds), **runners})
    return [Latency(name, 1e3 * t, t / times[OURS], errors.get(name)) for name, t in times.items()]


def _error(ours: Runner, theirs: Runner) -> float | None:
    """Return the error of the outputs that are not random, since no peer draws our numbers."""
    runs = ([x.copy() for x in run()] for run in (ours, ours, theirs, theirs))
    errors = [
        output_error([a], [c]) if a.shape == c.shape else math.inf
        for a, b, c, d in zip(*runs, strict=True)
        if a.tobytes() == b.tobytes() and c.tobytes() == d.tobytes()
    ]
    return float(np.max(errors)) if errors else None


def instructions_of(model: Model) -> set[str]:
    return {kernel.instruction for kernel in manifest_of(model).kernels if kernel.instruction}


def per_kernel(model: Model, feeds: Feeds, peaks: Peaks, runs: int = 15) -> list[KernelTime]:
    """Return each kernel's time inside the running model, the slowest first."""
    manifest = manifest_of(model)
    times = time_in_turn([Run(dict(feeds)).profiler(model)], rounds=runs)
    each_call = np.median(times[:, 0], axis=0)
    rows = []
    for number, kernel in enumerate(manifest.kernels):
        own = each_call[np.equal(manifest.calls, number)]
        seconds = max(float(own.sum()), 1e-9)
        flops, moved = (amount * own.size / seconds for amount in (kernel.flops, kernel.bytes))
        time = 1e3 * seconds, seconds / max(float(each_call.sum()), 1e-9)
        row = KernelTime(kernel.name, kernel.signature, own.size, *time, flops / 1e9, moved / 1e9)
        row = replace(row, node=kernel.node)
        if not kernel.on_gpu:
            peak = peaks.instructions.get(kernel.instruction)
            row = replace(row, instruction=kernel.instruction if peak else "")
            shares = flops / (peak or peaks.flops), moved / peaks.bytes
            row = replace(row, of_peak_flops=shares[0], of_peak_bytes=shares[1])
        rows.append(row)
    return sorted(rows, key=lambda row: -row.ms)
