"""Holds a state's caches. Each reserves addresses for its full length, but not the memory."""

import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.runtime.artifact import CacheInfo, Manifest, TensorInfo
from tilewright.runtime.native import reserve

_CHUNK = 1 << 18  # rows move through a copy of about so many bytes, which stays in the CPU's cache


def laid_out(
    infos: Sequence[TensorInfo], sizes: Mapping[str, int], memory_of: Callable[[int], Any]
) -> list[np.ndarray]:
    """Return an array for each tensor, each on pages of its own in one piece of memory."""
    forms = [(shape_at(info, sizes), numpy_type(info.dtype)) for info in infos]
    needs = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
    starts = np.cumsum([0, *(need + -need % mmap.PAGESIZE for need in needs)])
    memory = memory_of(int(starts[-1]))
    return [np.ndarray(*form, memory, start) for form, start in zip(forms, starts, strict=False)]


def shape_at(info: TensorInfo, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[n] if isinstance(n, str) else n for n in info.shape)


def slots_of(stores: Sequence[np.ndarray]) -> list[int]:
    """Return each store's address and size in bytes, as the entry point takes them."""
    return [n for store in stores for n in (store.ctypes.data, store.nbytes)]


def as_stored(info: CacheInfo) -> CacheInfo:
    order = [info.axis, *(d for d in range(len(info.shape)) if d != info.axis)]
    batch_axis = None if info.batch_axis is None else order.index(info.batch_axis)
    return replace(info, shape=[info.shape[d] for d in order], axis=0, batch_axis=batch_axis)


@dataclass(frozen=True)
class Caches:
    sizes: Mapping[str, int]  # of the caches' free dimensions, including their lengths
    infos: Sequence[CacheInfo] = ()  # each with its growing axis first, as its store has it
    stores: Sequence[np.ndarray] = ()
    slots: Sequence[int] = ()
    # For each length, [row, item] has the item that wrote that row. Items agree where this does.
    # It covers only the rows that were there at the last selection.
    writers: Mapping[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def empty(manifest: Manifest) -> "Caches":
        """Return caches without memory, since only the first run may tell their other sizes."""
        return Caches(dict.fromkeys(manifest.lengths, 0))

    @staticmethod
    def at(manifest: Manifest, sizes: Mapping[str, int]) -> "Caches":
        own = {n: sizes[n] for info in manifest.caches for n in info.shape if isinstance(n, str)}
        infos = list(map(as_stored, manifest.caches))
        stores = laid_out(infos, own | manifest.lengths, reserve)
        return Caches(own, infos, stores, slots_of(stores))

    def filled(self) -> list[np.ndarray]:
        pairs = zip(self.infos, self.stores, strict=True)
        return [store[: self.sizes[str(info.shape[0])]] for info, store in pairs]

    def views(self, manifest: Manifest) -> dict[str, np.ndarray]:
        """Return the filled part of each cache, with its axes in the model's order."""
        pairs = zip(manifest.caches, self.filled(), strict=False)
        return {info.name: np.moveaxis(rows, 0, info.axis) for info, rows in pairs}

    def lengths(self, name: str) -> np.ndarray | None:
        """Return each item's own number of rows along a dimension, if a run has recorded them."""
        for info, store in zip(self.infos, self.stores, strict=True):
            if info.role and info.shape[0] == name and (count := self.sizes[name]):
                stored = store[count - 1]
                return np.where(stored, stored - 1, count)
        return None

    def copy(self, manifest: Manifest) -> "Caches":
        if not self.stores:
            return self
        other = Caches.at(manifest, self.sizes)
        for new, old in zip(other.filled(), self.filled(), strict=True):
            new[...] = old
        return replace(other, writers=self.writers)

    def resized(self, lengths: Mapping[str, int]) -> "Caches":
        """Return the same stores, with new lengths after a run or a cut."""
        return Caches({**self.sizes, **lengths}, self.infos, self.stores, self.slots, self.writers)

    def truncated(self, name: str, length: int) -> "Caches":
        return self.resized({name: length})._without_stale_writers()

    def selected(self, manifest: Manifest, rows: np.ndarray, items: int) -> "Caches":
        """Make item `i` a copy of item `rows[i]`. That changes these stores, if they have room."""
        writers = {}
        for name in manifest.lengths:
            writers[name] = np.tile(np.arange(items, dtype=np.int32), (self.sizes[name], 1))
            if name in self.writers:
                writers[name][: len(self.writers[name])] = self.writers[name]
        chosen = {name: table[:, rows] for name, table in writers.items()}
        if len(rows) == items:
            self._copy_rows(
                {name: np.nonzero(chosen[name] != writers[name]) for name in chosen}, rows
            )
            return replace(self, writers=chosen)._without_stale_writers()
        sizes = {**self.sizes, str(manifest.batch): len(rows)}
        if len(rows) > items:
            other = Caches.at(manifest, sizes)
        else:
            shapes = (shape_at(info, sizes | manifest.lengths) for info in self.infos)
            stores = [np.ndarray(s, x.dtype, x) for s, x in zip(shapes, self.stores, strict=True)]
            other = Caches(sizes, self.infos, stores, slots_of(stores))
        for info, old, new in zip(self.infos, self.filled(), other.filled(), strict=True):
            count = max(_CHUNK // max(new[:1].nbytes, 1), 1)
            # In place, shorter rows only overwrite those that have already moved.
            for part in (slice(n, n + count) for n in range(0, len(old), count)):
                new[part] = old[part].take(rows, info.batch_axis)
        return replace(other, writers=chosen)._without_stale_writers()

    def _copy_rows(self, differing: Mapping[str, tuple[np.ndarray, ...]], rows: np.ndarray) -> None:
        sources = {name: rows[items] for name, (_, items) in differing.items()}
        for info, store in zip(self.infos, self.stores, strict=True):
            (at, items), axis = differing[name := str(info.shape[0])], info.batch_axis
            if len(at) and axis:
                by_item = store.swapaxes(1, axis)
                by_item[at, items] = by_item[at, sources[name]]

    def _without_stale_writers(self) -> "Caches":
        """Forget who wrote the rows that later runs will write again."""
        scattered = {str(info.shape[0]) for info in self.infos if info.is_scattered}
        writers = {}
        for name, table in self.writers.items():
            own = self.lengths(name) if name in scattered else None
            writers[name] = table[: self.sizes[name] if own is None else own.min()]
        return replace(self, writers=writers)
