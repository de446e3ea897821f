"""Times builds in turn with the float32 one, and finds what each variant saves in each layer."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewright.bench.inputs import typical_runs
from tilewright.bench.runs import Run
from tilewright.bench.timing import time_in_turn, time_undisturbed
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.bands import bands_of
from tilewright.ir.graph import Value
from tilewright.ir.sizes import typical
from tilewright.ir.traverse import arguments, bindings
from tilewright.runtime.model import Model, manifest_of
from tilewright.transform.quantization.exact_halves import as_half
from tilewright.transform.quantization.layers import Layer

_SECONDS, _FEWEST_ROUNDS = 1.0, 5  # for each build


def time_builds(builds: Sequence[Callable[[], Model]], real: Sequence[Run]) -> list[np.ndarray]:
    """Return the seconds of each call in each build, corrected for drift in the machine's speed.

    Each build is timed in turn with the first, so only two are in memory at a time.
    """
    base = builds[0]()
    runs, ours = typical_runs(base, real), len(manifest_of(base).calls)

    def timer(model: Model, first: int, count: int) -> Callable[[], np.ndarray]:
        profilers = [run.profiler(model) for run in runs]

        def turn() -> np.ndarray:
            profilers[0]()  # it may find its weights in the cache when it runs alone
            seconds = [run.share * each() for run, each in zip(runs, profilers, strict=True)]
            return np.pad(np.sum(seconds, axis=0), (first, count))

        turn()  # the first runs take memory
        return turn

    own, others = list[np.ndarray](), list[np.ndarray]()
    for build in builds[1:]:
        other = build()
        timers = [timer(base, 0, len(manifest_of(other).calls)), timer(other, ours, 0)]
        rounds = time_undisturbed(timers, _SECONDS, _FEWEST_ROUNDS)[0].sum(axis=1)
        own += list(rounds[:, :ours])
        others.append(np.median(rounds[:, ours:] / rounds[:, :ours].sum(1, keepdims=True), axis=0))
    usual = np.median(own or time_in_turn([timer(base, 0, 0)], rounds=_FEWEST_ROUNDS)[:, 0], axis=0)
    return [usual, *(shares * usual.sum() for shares in others)]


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
