"""Measures the error that each layer alone causes at the outputs, when it is narrowed."""

import time
from collections.abc import Sequence

import numpy as np

from tilewright.bench.error import PooledError
from tilewright.bench.samples import Samples
from tilewright.compiler.compilation import Compilation
from tilewright.errors import TilewrightError
from tilewright.transform.layers import Layer

# Each sample takes a run for each layer. These only rank the layers, so a few samples will do.
_SECONDS, _FEWEST_SAMPLES = 10.0, 2
_BROKEN = 10.0  # stands for an infinite error, which can be neither added up nor stored


def layer_effects(
    compilation: Compilation,
    layers: Sequence[Layer],
    variant: str,
    samples: Samples,
    numbers: Sequence[int],
) -> dict[Layer, float]:
    """Return each layer's error in one variant. One build serves them all, by a further input."""
    probe, errors = compilation.probe(layers, variant).build({}), [PooledError() for _ in layers]
    broken, end = set[int](), time.monotonic() + _SECONDS
    for count, number in enumerate(numbers):
        if count >= _FEWEST_SAMPLES and time.monotonic() > end:
            break
        inputs = samples[number][0].values()
        expected = probe(np.array(-1), *inputs)
        for position, error in enumerate(errors):
            try:
                error.add(probe(np.array(position), *inputs), expected)
            except TilewrightError:
                broken.add(position)
    values = (
        _BROKEN if n in broken else min(error.value, _BROKEN) for n, error in enumerate(errors)
    )
    return dict(zip(layers, values, strict=True))
