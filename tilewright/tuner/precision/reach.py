"""Finds the layers whose error the samples can show. Only those may be narrowed.

A layer that is not run, or whose result is dropped, gated off or zero, seems free of error in any
variant. So each use of a layer is disturbed alone, to see whether the outputs notice.
"""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice

from tilewright.bench.error import PooledError
from tilewright.bench.measures import halves
from tilewright.bench.samples import Samples
from tilewright.compiler.compilation import Compilation
from tilewright.database.measurements import Reach
from tilewright.transform.quantization.layers import Layer
from tilewright.tuner.precision.effects import BROKEN, Probe

_WITNESSES = 1, 2  # in each half; the margin comes from the spread of the held-out ones
_PROBES_KEPT = 4  # most layers are reached by the same few samples


class Disturbances:
    def __init__(self, compilation: Compilation, layers: Sequence[Layer], samples: Samples) -> None:
        uses = [use for layer in layers for use in layer.uses]
        model = compilation.disturbed(uses).build({}, portable=False)
        self._positions = {use: n for n, use in enumerate(uses)}
        self._probe = functools.lru_cache(_PROBES_KEPT)(functools.partial(Probe, model, samples))
        self._halves = [samples.lightest_first(half) for half in halves(len(samples))]

    def reach(self, layer: Layer) -> Reach:
        """Return a layer's reach, which is empty unless each use shows in both halves."""
        witnesses, errors = set[int](), list[float]()
        for use in layer.uses:
            found = list[tuple[int, float]]()
            for half, count in zip(self._halves, _WITNESSES, strict=True):
                own = list(islice(self._changes(self._positions[use], half), count))
                if len(own) < count:
                    return Reach([], 0)
                found += own
            witnesses.add(found[0][0])
            errors.append(statistics.fmean(min(error, BROKEN) for _, error in found))
        return Reach(sorted(witnesses), math.hypot(*errors))

    def _changes(self, position: int, numbers: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Yield each sample whose outputs change when one use is disturbed, and by how much."""
        errors = ((n, self._probe(n).error(position, PooledError())) for n in numbers)
        return (pair for pair in errors if pair[1] > 0)
