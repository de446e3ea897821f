"""Measures how far a model's outputs are from the reference's, over many samples."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from tilewright.bench.samples import Samples
from tilewright.errors import TilewrightError
from tilewright.runtime.model import Model

Outputs = Sequence[np.ndarray]
Metric = Callable[[Outputs, Outputs], float]
_ROUNDING = 1e-3  # a metric such as 1 - cosine may come out a little below zero


class Estimate(NamedTuple):
    value: float
    standard_error: float = 0.0  # by how much it would differ on as many other samples


class PooledError:
    """Pools samples into the error of the worst output.

    That of floats is the relative L2 distance. That of others is the share of elements that differ.
    """

    def __init__(self) -> None:
        self._sums: np.ndarray | float = 0.0  # for each output, what differs and the whole
        self._are_floats: list[bool] = []

    def add(self, found: Outputs, expected: Outputs) -> float:
        """Add a sample, and return its own error."""
        self._are_floats = ["float" in array.dtype.name for array in expected]
        self._sums = self._sums + (own := np.array(list(map(_gap, found, expected))))
        return self._worst(own)

    @property
    def value(self) -> float:
        return self._worst(np.reshape(self._sums, (-1, 2)))

    def _worst(self, sums: np.ndarray) -> float:
        ratios = [float(gap / whole) if whole else math.inf if gap else 0 for gap, whole in sums]
        pairs = zip(ratios, self._are_floats, strict=True)
        return max(math.sqrt(ratio) if is_float else ratio for ratio, is_float in pairs)


def _gap(found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    if found.shape != expected.shape:
        return math.inf, 1
    if "float" not in expected.dtype.name:
        return int(np.count_nonzero(found != expected)), expected.size
    wide = np.promote_types(expected.dtype, np.float32)
    found, expected = found.astype(wide, copy=False), expected.astype(wide, copy=False)
    if not (finite := np.isfinite(expected)).all():
        if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
            return math.inf, 1
        found, expected = found[finite], expected[finite]
    gap, whole = (np.square(x, dtype=np.float64).sum() for x in (found - expected, expected))
    return float(gap) if np.isfinite(gap) else math.inf, float(whole)


def error_on(
    model: Model, samples: Samples, numbers: Iterable[int], metric: Metric | None = None
) -> Estimate:
    """Return a model's error on some of the samples: pooled, or the mean of a user's metric."""
    pooled, values = PooledError(), list[float]()
    for number in numbers:
        feed, expected = samples[number]
        try:
            found = model.run(feed)
        except TilewrightError:  # as when a narrower layer leads to an index out of range
            return Estimate(math.inf)
        values.append(_as_error(metric(found, expected)) if metric else pooled.add(found, expected))
    finite = list(filter(math.isfinite, values))
    spread = statistics.stdev(finite) / math.sqrt(len(finite)) if len(finite) > 1 else 0.0
    return Estimate(statistics.fmean(values) if metric else pooled.value, spread)


def _as_error(value: object) -> float:
    number = np.asarray(value)
    if number.size != 1 or not isinstance(number.item(), Real) or number.item() < -_ROUNDING:
        raise TilewrightError(
            f"The metric gave {value!r:.60}. It must give one number, which is 0 for equal outputs "
            "and grows with their difference."
        )
    return math.inf if math.isnan(number.item()) else max(float(number.item()), 0)
