"""Finds what each variant saves in each layer, from the times of a build's calls."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.bands import bands_of
from tilewright.ir.graph import Value
from tilewright.ir.sizes import typical
from tilewright.ir.traverse import arguments, bindings
from tilewright.transform.quantization.exact_halves import as_half
from tilewright.transform.quantization.layers import Layer


def layer_seconds(compilation: Compilation, calls: np.ndarray) -> dict[Layer, float]:
    """Return each layer's seconds: those of its product and of all calls since the last product.

    The kernels that a variant adds run before its product, and the others are in every build.
    """
    variants, fused = compilation.precision.variants, compilation.fused
    owners: dict[Value, Layer] = {
        layer.prepared[variants[layer]].codes if layer in variants else layer.source: layer
        for layer in compilation.layers
    }
    if compilation.module.state:  # a decoder's float32 weights may be stored in a half type
        owners |= {half: x for x in compilation.layers if (half := as_half(x.source))}
    bands, nodes = bands_of(fused), (binding.node for binding in bindings(fused.main.body))
    launches = (node for node in nodes if (func := fused.kernel(node)) for _ in bands[func])
    seconds, pending = defaultdict[Layer, float](float), 0.0
    for node, own in zip(launches, calls, strict=True):
        pending += own
        if layer := next(filter(None, map(owners.get, arguments(node))), None):
            seconds[layer], pending = seconds[layer] + pending, 0.0
    return seconds


def savings(
    before: Mapping[Layer, float], after: Mapping[Layer, float], layers: Sequence[Layer]
) -> dict[Layer, float]:
    """Return the seconds that each layer saves. Layers of one shape are averaged, against noise."""
    alike = defaultdict(list)
    for layer in layers:
        alike[typical(layer.rows), layer.source.data.shape].append(layer)
    means = (
        (group, statistics.fmean(before[x] - after[x] for x in group)) for group in alike.values()
    )
    return {layer: saved for group, saved in means for layer in group}
