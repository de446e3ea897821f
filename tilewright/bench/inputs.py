"""Makes up inputs for a built model, to time it on."""

import numpy as np

from tilewright.errors import DeviceFault, TilewrightError
from tilewright.runtime.model import Model, blank_state, manifest_of, shapes_at


def sample_inputs(model: Model, point: int = 0) -> dict[str, np.ndarray]:
    """Return normal floats, masks of ones, and other integers as 0, which is a valid index.

    `point` picks one of the manifest's samples of the free dimensions. A state comes last.
    """
    random, sizes = np.random.default_rng(0), manifest_of(model).samples[point]
    feeds = {}
    for info, shape in zip(model.inputs, shapes_at(model, sizes), strict=False):
        if "float" in info.dtype:
            feeds[info.name] = np.asarray(random.standard_normal(shape), info.dtype)
        else:
            feeds[info.name] = np.full(shape, "mask" in info.name.lower(), info.dtype)
    return feeds | blank_state(model, sizes)


def runs_on_samples(model: Model, point: int = 0) -> bool:
    """Return whether a model accepts made-up inputs, which it may not if data decides shapes."""
    try:
        model.run(sample_inputs(model, point))
    except DeviceFault:
        raise
    except TilewrightError:
        return False
    return True
