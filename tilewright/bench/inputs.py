"""Makes up inputs for a built model, to time it on."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.bench.runs import Run, completed
from tilewright.bench.steps import Feed
from tilewright.errors import DeviceFault, TilewrightError
from tilewright.runtime.model import Model, blank_state, manifest_of, shapes_at


def sample_inputs(model: Model, sizes: Mapping[str, int] | None = None) -> Feed:
    """Return normal floats, masks of ones, and other integers as 0, which is a valid index.

    Free dimensions have these `sizes`, or else their most likely ones. A state is all zeros.
    """
    manifest, random = manifest_of(model), np.random.default_rng(0)
    feeds, sizes = {}, manifest.samples[0] if sizes is None else sizes
    for info, shape in zip(model.inputs, shapes_at(model, sizes), strict=False):
        if manifest.merged and info.name == manifest.merged.flag:
            continue
        if "float" in info.dtype:
            feeds[info.name] = np.asarray(random.standard_normal(shape), info.dtype)
        else:
            feeds[info.name] = np.full(shape, "mask" in info.name.lower(), info.dtype)
    # A mask may have any name, and its zeros would leave no rows to compute.
    ones = {name: np.ones_like(x) for name, x in feeds.items() if x.ndim == 2 and not x.any()}
    feeds = completed(model, feeds | blank_state(model, sizes))
    is_named = any("mask" in info.name.lower() for info in model.inputs)
    takes_ones = ones and manifest.found and not is_named and _runs(model, feeds | ones)
    return feeds | ones if takes_ones else feeds


def made_up_runs(model: Model) -> list[Run]:
    """Return a run at each of the likely sizes, the typical one first.

    A model may refuse some or all of them, as it does if data decides its shapes.
    """
    manifest = manifest_of(model)
    points = list(manifest.samples)
    if manifest.merged:  # its first run has kernels of its own
        points.append(points[0] | {name: manifest.dims[name][0] for name in manifest.lengths})
    feeds = (sample_inputs(model, sizes) for sizes in points)
    return [Run(feed) for feed in feeds if _runs(model, feed)]


def typical_runs(model: Model, real: Sequence[Run] = ()) -> list[Run]:
    """Return the runs whose times, weighed by their shares, add up to the whole model's time.

    That is one run, or all that go into a decoder's token. Without real runs it is a made-up one,
    if the model accepts that.
    """
    if not real:
        return [Run(feed)] if _runs(model, feed := sample_inputs(model)) else []
    return [run for run in real if run.share] if manifest_of(model).caches else [Run(real[0].feed)]


def _runs(model: Model, feeds: Feed) -> bool:
    try:
        model.run(feeds)
    except DeviceFault:
        raise
    except TilewrightError:
        return False
    return True
