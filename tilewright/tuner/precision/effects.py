"""Measures the error that each layer alone causes at the outputs, when it is narrowed."""

import math
import time
from collections.abc import Callable, Collection, Mapping

import numpy as np

from tilewright.bench.error import PooledError, only_read
from tilewright.bench.measures import halves
from tilewright.bench.runs import results
from tilewright.bench.samples import Samples
from tilewright.compiler.compilation import Compilation
from tilewright.errors import TilewrightError
from tilewright.runtime.model import Model
from tilewright.transform.quantization.layers import Layer
from tilewright.transform.quantization.narrow import SELECTOR

# Each sample takes a run for each layer. These only rank the layers, so a few samples will do.
_SECONDS, _FEWEST_SAMPLES, _SHARE_OF_LIMIT = 10.0, 2, 0.02
BROKEN = 10.0  # stands for an infinite error, which can be neither added up nor stored


class Probe:
    """Runs one sample through a model with an extra input, which selects the layer to change."""

    def __init__(self, model: Model, samples: Samples, number: int) -> None:
        self._model, self._feeds = model, samples[number][0]
        self._expected, self._read = self._run(-1), samples.positions_read(self._feeds)

    def error(self, position: int, pooled: PooledError) -> float:
        """Return the error of changing one layer, and pool it. A failed run gives infinity."""
        try:
            return pooled.add(*only_read(self._run(position), self._expected, self._read))
        except TilewrightError:
            return math.inf

    def _run(self, position: int) -> list[np.ndarray]:
        return results(self._model, [{SELECTOR: np.array(position), **x} for x in self._feeds])


def layer_effects(
    compilation: Compilation,
    witnesses: Mapping[Layer, Collection[int]],
    variant: str,
    samples: Samples,
    time_limit: float,
    show: Callable[[str], None],
) -> dict[Layer, float]:
    """Return each layer's error in one variant. One build serves all the layers.

    Even when time is up, a layer is measured on its `witnesses`, the samples that reach it.
    """
    layers, numbers = list(witnesses), samples.lightest_first(halves(len(samples))[0])
    model = compilation.probe(layers, variant).build({}, portable=False)
    errors = [PooledError() for _ in layers]
    broken, end = set[int](), time.monotonic() + min(_SECONDS, _SHARE_OF_LIMIT * time_limit)
    for count, number in enumerate(numbers):
        has_time = count < _FEWEST_SAMPLES or time.monotonic() < end
        if positions := [n for n, x in enumerate(layers) if has_time or number in witnesses[x]]:
            show(f"{variant}, sample {count + 1}")
            probe = Probe(model, samples, number)
            broken |= {n for n in positions if math.isinf(probe.error(n, errors[n]))}
    values = (BROKEN if n in broken else min(error.value, BROKEN) for n, error in enumerate(errors))
    return dict(zip(layers, values, strict=True))
