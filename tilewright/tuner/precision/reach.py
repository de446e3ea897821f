"""Finds the layers whose error the samples can show. Only those may be narrowed.

A layer that is not run, or whose result is dropped, gated off or zero, seems free of error in any
variant. So each use of a layer is disturbed alone, to see whether the outputs notice.
"""

from collections.abc import Iterable, Sequence

from tilewright.bench.error import PooledError
from tilewright.bench.samples import Samples
from tilewright.compiler.compilation import Compilation
from tilewright.runtime.model import Model
from tilewright.transform.quantization.layers import Layer
from tilewright.tuner.precision.effects import Probe
from tilewright.tuner.precision.search import halves

_FEWEST_HELD_OUT = 2  # samples that must reach a layer, since the margin comes from their spread


def reached_layers(compilation: Compilation, samples: Samples) -> dict[Layer, set[int]]:
    """Return the layers whose every use affects the outputs in both halves of the samples.

    Each comes with the numbers of samples in the choosing half that show this.
    """
    if not (uses := [use for layer in compilation.layers for use in layer.uses]):
        return {}
    model, (choosing, held_out) = compilation.disturbed(uses).build({}), halves(samples)
    chosen = _witnesses(model, range(len(uses)), samples, choosing, 1)
    confirmed = _witnesses(model, chosen, samples, held_out, _FEWEST_HELD_OUT)
    first = {uses[position]: chosen[position][0] for position in confirmed}
    whole = (layer for layer in compilation.layers if all(use in first for use in layer.uses))
    return {layer: {first[use] for use in layer.uses} for layer in whole}


def _witnesses(
    model: Model, positions: Iterable[int], samples: Samples, numbers: Sequence[int], count: int
) -> dict[int, list[int]]:
    """Map each position that affects at least `count` samples to the first `count` of them."""
    found = {position: list[int]() for position in positions}
    for number in numbers:
        if not (pending := [position for position, own in found.items() if len(own) < count]):
            break
        probe = Probe(model, samples, number)
        for position in pending:
            if probe.error(position, PooledError()) > 0:
                found[position].append(number)
    return {position: own for position, own in found.items() if len(own) == count}
