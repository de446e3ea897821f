"""Finds what each variant saves in each layer, from the times of a build's calls."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.bands import bands_of
from tilewright.ir.graph import Value
from tilewright.ir.traverse import arguments, bindings
from tilewright.transform.quantization.attention import AttentionLayer
from tilewright.transform.quantization.layers import Layer, WeightLayer


def layer_seconds(compilation: Compilation, calls: np.ndarray) -> dict[Layer, float]:
    """Return each layer's seconds: those of its kernel and of all calls since the last layer's.

    The kernels that a variant adds run before the layer's own, and the others are in every build.
    """
    variants, fused = compilation.precision.variants, compilation.fused
    # A layer's call is known by its weights, or else by its result.
    readers, writers = dict[Value, Layer](), dict[Value | None, Layer]()
    for layer in compilation.layers:
        if isinstance(layer, AttentionLayer):
            writers[layer.call_in(fused)] = layer
        elif isinstance(layer, WeightLayer):
            is_narrow = layer in variants
            readers[layer.prepared[variants[layer]].codes if is_narrow else layer.source] = layer
            if layer.half:
                readers[layer.half] = layer
    bands, kernels = bands_of(fused), ((b, fused.kernel(b.node)) for b in bindings(fused.main.body))
    launches = (binding for binding, func in kernels if func for _ in bands[func])
    seconds, pending = defaultdict[Layer, float](float), 0.0
    for binding, own in zip(launches, calls, strict=True):
        pending += own
        owners = writers.get(binding.var), *map(readers.get, arguments(binding.node))
        if owner := next(filter(None, owners), None):
            seconds[owner], pending = seconds[owner] + pending, 0.0
    return seconds


def savings(
    before: Mapping[Layer, float], after: Mapping[Layer, float], layers: Sequence[Layer]
) -> dict[Layer, float]:
    """Return the seconds that each layer saves. Layers of one shape are averaged, against noise."""
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.workload].append(layer)
    means = (
        (group, statistics.fmean(before[x] - after[x] for x in group)) for group in alike.values()
    )
    return {layer: saved for group, saved in means for layer in group}
