"""Makes up inputs for a built model, to time it on."""

from collections.abc import Sequence

import numpy as np

from tilewright.bench.samples import Feed
from tilewright.errors import DeviceFault, TilewrightError
from tilewright.runtime.model import Model, blank_state, manifest_of, shapes_at


def sample_inputs(model: Model, point: int = 0) -> dict[str, np.ndarray]:
    """Return normal floats, masks of ones, and other integers as 0, which is a valid index.

    `point` picks one of the manifest's samples of the free dimensions. A state comes last.
    """
    manifest, random = manifest_of(model), np.random.default_rng(0)
    feeds, sizes = {}, manifest.samples[point]
    for info, shape in zip(model.inputs, shapes_at(model, sizes), strict=False):
        if "float" in info.dtype:
            feeds[info.name] = np.asarray(random.standard_normal(shape), info.dtype)
        else:
            feeds[info.name] = np.full(shape, "mask" in info.name.lower(), info.dtype)
    # A mask may have any name, and its zeros would leave no rows to compute.
    ones = {name: np.ones_like(x) for name, x in feeds.items() if x.ndim == 2 and not x.any()}
    feeds |= blank_state(model, sizes)
    is_named = any("mask" in info.name.lower() for info in model.inputs)
    takes_ones = ones and manifest.found and not is_named and _runs(model, feeds | ones)
    return feeds | ones if takes_ones else feeds


def feeds_to_time(model: Model, real: Sequence[Feed] = ()) -> list[Feed]:
    """Return the feeds to time a model on, the typical one first: real ones, or else made-up ones.

    A decoder's samples are prompts, but most of its time goes to single tokens. So with a cache,
    the first made-up feed leads the real ones.
    """
    manifest = manifest_of(model)
    count = len(manifest.samples) if not real else 1 if manifest.caches else 0
    return [*(sample_inputs(model, n) for n in range(count) if runs_on_samples(model, n)), *real]


def runs_on_samples(model: Model, point: int = 0) -> bool:
    """Return whether a model accepts made-up inputs, which it may not if data decides shapes."""
    return _runs(model, sample_inputs(model, point))


def _runs(model: Model, feeds: Feed) -> bool:
    try:
        model.run(feeds)
    except DeviceFault:
        raise
    except TilewrightError:
        return False
    return True
