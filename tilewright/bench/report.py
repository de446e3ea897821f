"""What `bench` measures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilewright.bench.peers import Feeds, open_peer, output_error
from tilewright.errors import TilewrightError
from tilewright.runtime.model import Model, manifest_of, profile
from tilewright.timing import race
from tilewright.tuner.peaks import Peaks

OURS = "tilewright"


@dataclass(frozen=True)
class Latency:
    runtime: str
    ms: float
    ratio: float  # its time over ours
    error: float | None  # of our outputs against its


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


def compare(model: Model, feeds: Feeds, peers: Sequence[str], rounds: int = 7) -> list[Latency]:
    source = manifest_of(model).source
    if peers and source is None:
        raise TilewrightError("This model was not built from an ONNX file, so no peer can run it.")
    runners = {name: open_peer(name, str(source), feeds, model.threads) for name in peers}
    ours = model.run(feeds)
    errors = {name: output_error(ours, run()) for name, run in runners.items()}
    times = race({OURS: partial(model.run, feeds), **runners}, rounds, model.threads)
    return [Latency(name, 1e3 * t, t / times[OURS], errors.get(name)) for name, t in times.items()]


def per_kernel(model: Model, feeds: Feeds, peaks: Peaks, runs: int = 15) -> list[KernelTime]:
    """Each kernel's time inside the running model, the slowest first."""
    manifest = manifest_of(model)
    inputs = [feeds[info.name] for info in model.inputs]
    each_call = np.median([profile(model, inputs) for _ in range(runs)], axis=0)
    rows = []
    for number, kernel in enumerate(manifest.kernels):
        own = each_call[np.equal(manifest.calls, number)]
        seconds = max(float(own.sum()), 1e-9)
        flops, moved = (amount * own.size / seconds for amount in (kernel.flops, kernel.bytes))
        time = 1e3 * seconds, seconds / max(float(each_call.sum()), 1e-9)
        row = KernelTime(kernel.name, kernel.signature, own.size, *time, flops / 1e9, moved / 1e9)
        if not kernel.on_gpu:
            row = replace(row, of_peak_flops=flops / peaks.flops, of_peak_bytes=moved / peaks.bytes)
        rows.append(row)
    return sorted(rows, key=lambda row: -row.ms)
