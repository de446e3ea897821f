"""Compares only what a model's caller reads, as `read` and `padding` have said."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.ir.graph import Reading


def as_returned(
    reading: Reading, feed: Mapping[str, np.ndarray], whole: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """Cut and zero the outputs of a model's own file, as a build of it does."""
    parts = {
        name: reading.cuts[name].of(x) if name in reading.cuts else x for name, x in whole.items()
    }
    read = reading.positions(feed)
    return [np.where(read[n], x, x.dtype.type(0)) if n in read else x for n, x in parts.items()]


def without_padding(
    outputs: Sequence[np.ndarray], read: Sequence[np.ndarray | None]
) -> list[np.ndarray]:
    """Return the outputs in a form whose padded positions count in no error.

    Floats keep their rows, and get NaN there. Other types lose those elements.
    """

    def kept(x: np.ndarray, is_read: np.ndarray | None) -> np.ndarray:
        if is_read is None:
            return x
        if "float" in x.dtype.name:
            return np.where(is_read, x, x.dtype.type(np.nan))
        return np.asarray(x[np.broadcast_to(is_read, x.shape)])

    return [kept(*pair) for pair in zip(outputs, read, strict=True)]
