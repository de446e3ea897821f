"""Measures how far a model's outputs are from the reference's, over many samples."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from tilewright.bench.reading import without_padding
from tilewright.bench.runs import results
from tilewright.bench.samples import Samples
from tilewright.errors import TilewrightError
from tilewright.runtime.model import Model

Outputs = Sequence[np.ndarray]
Metric = Callable[[Outputs, Outputs], float]
_ROUNDING = 1e-3  # a metric such as 1 - cosine may come out a little below zero
# Masked elements lie below the floor, and below the others by this many times the others' range.
_MASK_FLOOR, _MASK_GAP = -500.0, 10
_LOWEST_OFFSET = -1e8  # an output that lies wholly below this is all masked
_STAYS_MASKED = 0.75  # of the limit, which leaves room for an element that lies right at it
_MARGIN = 2  # standard errors
_MISMATCH = (math.inf, 1.0, 0.0, 0.0)


class Estimate(NamedTuple):
    value: float
    bound: float  # the error on other samples of the same kind is unlikely to exceed this


class PooledError:
    """Pools samples into the `l2` error of the worst output.

    For floats it is the relative L2 distance, ignoring masked elements. It is computed with and
    without subtracting each row's mean, and the larger counts. For other types it is the share of
    the elements that differ.
    """

    def __init__(self) -> None:
        # What `_sums` gives, by each output's position and whether it has floats.
        self._sums: dict[tuple[int, bool], np.ndarray] = {}

    def add(
        self, found: Outputs, expected: Outputs, read: Sequence[np.ndarray | None] = ()
    ) -> float:
        """Add a sample, and return its own error. `read` marks the positions that count."""
        if read and [x.shape for x in found] == [x.shape for x in expected]:
            found, expected = without_padding(found, read), without_padding(expected, read)
        with np.errstate(all="ignore"):
            pairs = enumerate(zip(found, expected, strict=True))
            own = {(n, "float" in y.dtype.name): np.array(_sums(x, y)) for n, (x, y) in pairs}
        self._sums |= {key: self._sums.get(key, 0) + sums for key, sums in own.items()}
        return _worst(own)

    @property
    def value(self) -> float:
        return _worst(self._sums)


def _worst(sums: Mapping[tuple[int, bool], np.ndarray]) -> float:
    ratios = ((_ratio(*each), is_float) for (_, is_float), each in sums.items())
    return max((math.sqrt(x) if is_float else x for x, is_float in ratios), default=0.0)


def _ratio(gap: float, whole: float, centred_gap: float, centred_whole: float) -> float:
    plain = gap / whole if whole else math.inf if gap else 0
    # Rows of one element, or of one value, have nothing for an offset to hide.
    return float(max(plain, centred_gap / centred_whole if centred_whole else 0))


def _sums(found: np.ndarray, expected: np.ndarray) -> tuple[float, float, float, float]:
    """Return the squared norms of the difference and of the reference, plain and then centred."""
    if found.shape != expected.shape:
        return _MISMATCH
    if "float" not in expected.dtype.name:
        return int(np.count_nonzero(found != expected)), expected.size, 0, 0
    if not expected.size:
        return 0, 0, 0, 0
    rows = -1, expected.shape[-1] if expected.ndim else 1
    found, expected = (x.astype(np.float64, order="C").reshape(rows) for x in (found, expected))
    kept = None
    if not (expected.min() > _MASK_FLOOR and expected.max() < math.inf):
        limit = _mask_limit(expected)
        is_masked, kept = expected < limit, (expected >= limit) & (expected < math.inf)
        stays = np.where(is_masked, found < _STAYS_MASKED * limit, _is_same(found, expected))
        if not (kept | stays).all():
            return _MISMATCH
        found[~kept] = expected[~kept] = 0
    found -= expected
    (gap, centred_gap), (whole, centred_whole) = _norms(found, kept), _norms(expected, kept)
    return (gap, whole, centred_gap, centred_whole) if math.isfinite(gap) else _MISMATCH


def _is_same(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.asarray((found == expected) | (np.isnan(found) & np.isnan(expected)))


def _mask_limit(expected: np.ndarray) -> float:
    """Return the value below which elements are masked: hugely negative, and far from the rest."""
    finite = expected[np.isfinite(expected)]
    if (top := float(finite.max(initial=-math.inf))) < _LOWEST_OFFSET:
        return _LOWEST_OFFSET
    limit = min(_MASK_FLOOR, top)
    while True:
        lowest = float(finite.min(where=finite >= limit, initial=top))
        if (further := min(_MASK_FLOOR, 2 * lowest) - _MASK_GAP * (top - lowest)) >= limit:
            return limit
        limit = further


def _norms(rows: np.ndarray, kept: np.ndarray | None) -> tuple[float, float]:
    """Return the sum of squares before and after the rows are centred, which is done in place."""
    plain = float(np.einsum("ij,ij", rows, rows))
    if kept is None:
        rows -= rows.mean(1, keepdims=True)
    else:
        rows -= kept * (rows.sum(1) / np.maximum(kept.sum(1), 1))[:, None]
    return plain, float(np.einsum("ij,ij", rows, rows))


def error_on(
    model: Model, samples: Samples, numbers: Iterable[int], metric: Metric | None = None
) -> Estimate:
    """Return a model's error on some of the samples: pooled, or the mean of a user's metric."""
    pooled, values, count = PooledError(), list[float](), len(model.outputs)
    for number in numbers:
        feeds, expected = samples[number]
        try:
            found = results(model, feeds)
        except TilewrightError:  # as when a narrower layer leads to an index out of range
            return Estimate(math.inf, math.inf)
        if metric:
            parts = [slice(count), slice(-count, None)][
                : len(feeds)
            ]  # of the last run and the first
            values.append(statistics.fmean(_as_error(metric(found[p], expected[p])) for p in parts))
        else:
            values.append(pooled.add(found, expected, samples.positions_read(feeds)))
    value = statistics.fmean(values) if metric else pooled.value
    if len(finite := list(filter(math.isfinite, values))) < 2:
        return Estimate(value, value)
    # Pooling weighs a sample by its size, so the mean keeps large outputs from hiding the others.
    middle = max(value, statistics.fmean(finite))
    return Estimate(value, middle + _MARGIN * statistics.stdev(finite) / math.sqrt(len(finite)))


def _as_error(value: object) -> float:
    number = np.asarray(value)
    if number.size != 1 or not isinstance(number.item(), Real) or number.item() < -_ROUNDING:
        raise TilewrightError(
            f"The metric gave {value!r:.60}. It must give one number, which is 0 for equal outputs "
            "and grows with their difference."
        )
    return math.inf if math.isnan(number.item()) else max(float(number.item()), 0)
