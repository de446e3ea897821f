"""Drives a merged decoder from its state, and holds the caches that its first run writes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.errors import TilewrightError
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Manifest, MergedInfo, TensorInfo
from tilewright.runtime.caches import shape_at, slots_of
from tilewright.runtime.native import allocate

_ALIGNMENT = 64
_SAMPLED = 64  # so many elements stand for an item of an input


@dataclass(frozen=True)
class Shared:
    """Holds caches such as cross-attention's. They never change, so copied states share them."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    stores: Sequence[np.ndarray] = ()
    slots: Sequence[int] = ()
    started_on: Mapping[str, set[bytes]] = field(default_factory=dict)  # by encoded input

    @staticmethod
    def for_first_run(
        manifest: Manifest, values: Sequence[Any], sizes: Mapping[str, int]
    ) -> "Shared":
        if (merged := manifest.merged) is None:
            return Shared()
        own = {k: sizes[n] if isinstance(n, str) else n for k, n in merged.first_sizes.items()}
        stores = _allocated(merged.shared, own)
        encoded = (
            pair
            for pair in zip(manifest.fed, values, strict=True)
            if pair[0].name in merged.encoded
        )
        return Shared(own, stores, slots_of(stores), {x.name: _marks(x, y) for x, y in encoded})

    @staticmethod
    def of(manifest: Manifest, arrays: Mapping[str, np.ndarray], sources: np.ndarray) -> "Shared":
        """Store the first item of each source, given the caches of all the items."""
        firsts, stores, sizes = np.unique(sources, return_index=True)[1], [], dict[str, int]()
        for info in manifest.shared:
            array = arrays[info.name]
            stores.append(array if info.batch_axis is None else array.take(firsts, info.batch_axis))
            named = zip(info.shape, stores[-1].shape, strict=True)
            sizes |= {name: size for name, size in named if isinstance(name, str)}
        own = _allocated(manifest.shared, sizes)
        for store, array in zip(own, stores, strict=True):
            store[...] = array
        return Shared(sizes, own, slots_of(own))

    def by_item(self, manifest: Manifest, sources: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return copies of the caches, with a source repeated for each of its items."""
        return {
            x.name: store.copy()
            if sources is None or x.batch_axis is None
            else store.take(sources, x.batch_axis)
            for x, store in zip(manifest.shared, self.stores, strict=False)
        }


def _allocated(infos: Sequence[TensorInfo], sizes: Mapping[str, int]) -> list[np.ndarray]:
    """Return an array for each tensor, all aligned in one piece of memory."""
    forms = [(shape_at(info, sizes), numpy_type(info.dtype)) for info in infos]
    needs = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
    *starts, end = accumulate((need + -need % _ALIGNMENT for need in needs), initial=0)
    memory = allocate(end)
    return [np.ndarray(*form, memory, start) for form, start in zip(forms, starts, strict=True)]


def sources_in(manifest: Manifest, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return each item's source. Neighbours whose shared caches are equal have the same one."""
    batched = (info for info in manifest.shared if info.batch_axis is not None)
    each = [np.moveaxis(arrays[info.name], info.batch_axis or 0, 0) for info in batched]
    items = range(1, len(each[0]) if each else 1)
    is_new = (not all(np.array_equal(x[n - 1], x[n]) for x in each) for n in items)
    return np.cumsum([0, *is_new], dtype=np.int32)


def needed_inputs(
    manifest: Manifest, values: Sequence[Any], rows: int, shared: Shared
) -> list[Any]:
    """Return a run's inputs with None for those that it does not read, after checking those."""
    merged: MergedInfo | None = manifest.merged
    unread = (merged.unread_later if rows else merged.unread_first) if merged else ()
    for info, value in zip(manifest.fed, values, strict=True):
        if value is None and info.name not in unread:
            raise TilewrightError(
                f"The input {info.name!r} is missing, and {'this' if rows else 'a first'} run "
                "reads it. Give an array for it."
            )
        if value is not None and merged and info.name == merged.flag:
            _require_agreement(merged, feeds.typed(info, value), rows)
        known = shared.started_on.get(info.name) if rows and value is not None else None
        if known is not None and not _marks(info, value) <= known:
            raise TilewrightError(
                f"The input {info.name!r} is not the one that this state was started on, and "
                f"the state has {rows} rows. For a new input, reset() the state first."
            )
    return [None if x.name in unread else y for x, y in zip(manifest.fed, values, strict=True)]


def _require_agreement(merged: MergedInfo, flag: np.ndarray, rows: int) -> None:
    if flag.size == 1 and bool(flag.item()) == (merged.flag_later == bool(rows)):
        return
    remedy = "For a new input, reset() the state first. Else leave" if rows else "Leave"
    raise TilewrightError(
        f"The input {merged.flag!r} is {flag.tolist()!r:.40}, but the state has {rows} rows. "
        f"{remedy} that input out, as it follows from the state."
    )


def _marks(info: TensorInfo, value: Any) -> set[bytes]:
    """Return a sample of each item. One that is all alike, as a placeholder is, gives none."""
    array = feeds.typed(info, value)
    if not (array.size and array.ndim):
        return set()
    count = array.size // len(array)
    places = np.arange(_SAMPLED) * count // _SAMPLED + np.arange(_SAMPLED) % max(
        count // _SAMPLED, 1
    )
    each = (row.tobytes() for row in array.reshape(len(array), count)[:, places])
    return {mark for mark in each if mark != mark[: array.itemsize] * _SAMPLED}
