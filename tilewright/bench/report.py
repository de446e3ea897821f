"""Measures what `bench` prints: a model's latency beside its peers'."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.bench.peers import Feeds, Runner, open_peer, output_error
from tilewright.bench.reading import as_returned
from tilewright.bench.timing import latencies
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
