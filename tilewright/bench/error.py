"""Compares outputs with the reference's, and pools the `l2` error over many samples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from tilewright.bench.reading import without_padding

Outputs = Sequence[np.ndarray]
# Masked elements lie below the floor, and below the others by this many times the others' range.
_MASK_FLOOR, _MASK_GAP = -500.0, 10
_LOWEST_OFFSET = -1e8  # an output that lies wholly below this is all masked
_STAYS_MASKED = 0.75  # of the limit, which leaves room for an element that lies right at it
_MISMATCH = (math.inf, 1.0, 0.0, 0.0)


class Rows(NamedTuple):
    """Holds two outputs as matrices of float64, with zeros where they are not compared."""

    found: np.ndarray
    expected: np.ndarray
    kept: np.ndarray | None  # None if every element is compared


class PooledError:
    """Pools samples into the `l2` error of the worst output.

    For floats it is the relative L2 distance, ignoring masked elements. It is computed with and
    without subtracting each row's mean, and the larger counts. For other types it is the share of
    the elements that differ.
    """

    def __init__(self) -> None:
        # What `_sums` gives, by each output's position and whether it has floats.
        self._sums: dict[tuple[int, bool], np.ndarray] = {}

    @classmethod
    def of(cls, parts: Iterable[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole._pool(part._sums)
        return whole

    def add(self, found: Outputs, expected: Outputs) -> float:
        """Add a sample, and return its own error."""
        with np.errstate(all="ignore"):
            pairs = enumerate(zip(found, expected, strict=True))
            own = {(n, "float" in y.dtype.name): np.array(_sums(x, y)) for n, (x, y) in pairs}
        self._pool(own)
        return _worst(own)

    def _pool(self, other: Mapping[tuple[int, bool], np.ndarray]) -> None:
        self._sums |= {key: self._sums.get(key, 0) + sums for key, sums in other.items()}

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


def only_read(
    found: Outputs, expected: Outputs, read: Sequence[np.ndarray | None]
) -> tuple[Outputs, Outputs]:
    """Return both sides in a form in which only the positions that `read` marks count."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return found, expected
    return without_padding(found, read), without_padding(expected, read)


def comparable(found: np.ndarray, expected: np.ndarray) -> Rows | None:
    """Return the rows of two outputs, or None if they differ in shape, masks or NaNs."""
    if found.shape != expected.shape:
        return None
    shape = (-1, expected.shape[-1]) if expected.ndim and expected.size else (expected.size, 1)
    is_float = "float" in expected.dtype.name
    found, expected = (x.astype(np.float64, order="C").reshape(shape) for x in (found, expected))
    kept = None
    is_plain = expected.min(initial=0) > _MASK_FLOOR and expected.max(initial=0) < math.inf
    if is_float and not is_plain:
        limit = _mask_limit(expected)
        is_masked, kept = expected < limit, (expected >= limit) & (expected < math.inf)
        stays = np.where(is_masked, found < _STAYS_MASKED * limit, _is_same(found, expected))
        if not (kept | stays).all():
            return None
        found[~kept] = expected[~kept] = 0
    return Rows(found, expected, kept) if np.isfinite(found).all() else None


def _sums(found: np.ndarray, expected: np.ndarray) -> tuple[float, float, float, float]:
    """Return the squared norms of the difference and of the reference, plain and then centred."""
    if "float" not in expected.dtype.name and found.shape == expected.shape:
        return int(np.count_nonzero(found != expected)), expected.size, 0, 0
    if (rows := comparable(found, expected)) is None:
        return _MISMATCH
    found, expected, kept = rows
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
