"""Holds a state's caches. Each reserves addresses for its full length, but not the memory."""

import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.runtime.artifact import CacheInfo, Manifest, TensorInfo
from tilewright.runtime.native import reserve

_CHUNK = 1 << 18  # rows move through a copy of about so many bytes, which stays in the CPU's cache


def shape_at(info: TensorInfo, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[n] if isinstance(n, str) else n for n in info.shape)


def slots_of(stores: Iterable[np.ndarray]) -> list[int]:
    """Return each store's address and size in bytes, as the entry point takes them."""
    return [n for store in stores for n in (store.ctypes.data, store.nbytes)]


def as_stored(info: CacheInfo) -> CacheInfo:
    order = [info.axis, *(d for d in range(len(info.shape)) if d != info.axis)]
    batch_axis = None if info.batch_axis is None else order.index(info.batch_axis)
    return replace(info, shape=[info.shape[d] for d in order], axis=0, batch_axis=batch_axis)


class _Stack(NamedTuple):
    """A stack holds the caches of one form, so that one NumPy call moves rows in all of them."""

    info: CacheInfo  # of any of them, as it is stored
    names: Sequence[str]
    memory: np.ndarray  # a row of bytes for each cache, which starts on a page
    stores: np.ndarray  # a view of that, with the caches' axes after the first

    @staticmethod
    def reserved(info: CacheInfo, names: Sequence[str], rooms: Mapping[str, int]) -> "_Stack":
        size = math.prod(shape_at(info, rooms)) * numpy_type(info.dtype).itemsize
        shape = len(names), size + -size % mmap.PAGESIZE
        memory = np.ndarray(shape, np.uint8, reserve(math.prod(shape)))
        return _Stack(info, names, memory, memory).viewed(rooms)

    @property
    def length(self) -> str:
        return str(self.info.shape[0])

    def viewed(self, rooms: Mapping[str, int]) -> "_Stack":
        shape, elements = shape_at(self.info, rooms), self.memory.view(numpy_type(self.info.dtype))
        return self._replace(stores=elements[:, : math.prod(shape)].reshape(len(elements), *shape))


class Caches(NamedTuple):
    sizes: Mapping[str, int]  # of the caches' free dimensions, including their lengths
    stacks: Sequence[_Stack] = ()
    slots: Sequence[int] = ()
    # For each length, [row, item] has the item that wrote that row. Items agree where this does.
    # It covers only rows that were there at the last selection.
    writers: Mapping[str, np.ndarray] = MappingProxyType({})

    @staticmethod
    def empty(manifest: Manifest) -> "Caches":
        """Return caches without memory, since only the first run may tell their other sizes."""
        return Caches(dict.fromkeys(manifest.lengths, 0))

    @staticmethod
    def at(manifest: Manifest, sizes: Mapping[str, int]) -> "Caches":
        own = {n: sizes[n] for info in manifest.caches for n in info.shape if isinstance(n, str)}
        forms: dict[object, list[CacheInfo]] = {}
        for x in manifest.caches:
            forms.setdefault((*x.shape, x.dtype, x.axis, x.is_scattered, x.role), []).append(x)
        stacks = [
            _Stack.reserved(as_stored(infos[0]), [x.name for x in infos], own | manifest.lengths)
            for infos in forms.values()
        ]
        return Caches._of(manifest, own, stacks)

    @staticmethod
    def _of(manifest: Manifest, sizes: Mapping[str, int], stacks: Sequence[_Stack]) -> "Caches":
        stores = dict(pair for x in stacks for pair in zip(x.names, x.stores, strict=True))
        return Caches(sizes, stacks, slots_of(stores[info.name] for info in manifest.caches))

    def _filled(self, stack: _Stack) -> np.ndarray:
        return stack.stores[:, : self.sizes[stack.length]]

    def views(self, manifest: Manifest) -> dict[str, np.ndarray]:
        """Return the filled part of each cache, with its axes in the model's order."""
        axes = {info.name: info.axis for info in manifest.caches}
        each = (pair for x in self.stacks for pair in zip(x.names, self._filled(x), strict=True))
        return {name: np.moveaxis(rows, 0, axes[name]) for name, rows in each}

    def lengths(self, name: str, unknown: int) -> np.ndarray:
        """Return each item's own rows along a dimension, or `unknown` where no run has told."""
        for stack in self.stacks:
            if stack.info.role and stack.length == name and (count := self.sizes[name]):
                stored = stack.stores[0, count - 1]
                return np.where(stored, stored - 1, unknown)
        return np.array([unknown])

    def copy(self, manifest: Manifest) -> "Caches":
        if not self.stacks:
            return self
        other = Caches.at(manifest, self.sizes)
        for new, old in zip(other.stacks, self.stacks, strict=True):
            other._filled(new)[...] = self._filled(old)
        return other._replace(writers=self.writers)

    def resized(self, lengths: Mapping[str, int]) -> "Caches":
        return Caches({**self.sizes, **lengths}, self.stacks, self.slots, self.writers)

    def truncated(self, name: str, length: int) -> "Caches":
        return self.resized({name: length})._with_writers(self.writers)

    def selected(self, manifest: Manifest, rows: np.ndarray, items: int) -> "Caches":
        """Make item `i` a copy of item `rows[i]`. That changes these stores, if they have room."""
        old, new = {}, {}
        for name in manifest.lengths:
            known = self.writers.get(name, ())
            table = old[name] = np.empty((self.sizes[name], items), np.int32)
            table[len(known) :] = range(items)
            table[: len(known)] = known if len(known) else 0
            new[name] = table.take(rows, 1)
        if len(rows) != items:
            return self._rebatched(manifest, rows, len(rows) > items)._with_writers(new)
        for stack in self.stacks:
            at, changed = (new[stack.length] != old[stack.length]).nonzero()
            by_item = stack.stores.swapaxes(2, 1 + (stack.info.batch_axis or 0))
            by_item[:, at, changed] = by_item[:, at, rows[changed]]
        return self._with_writers(new)

    def _rebatched(self, manifest: Manifest, rows: np.ndarray, grows: bool) -> "Caches":
        sizes = {**self.sizes, str(manifest.batch): len(rows)}
        if grows:
            other = Caches.at(manifest, sizes)
        else:
            stacks = [stack.viewed(sizes | manifest.lengths) for stack in self.stacks]
            other = Caches._of(manifest, sizes, stacks)
        for before, after in zip(self.stacks, other.stacks, strict=True):
            for old, new in zip(self._filled(before), other._filled(after), strict=True):
                count = max(_CHUNK // max(new[:1].nbytes, 1), 1)
                # In place, shorter rows only overwrite those that have already moved. NumPy goes by
                # way of a copy where a part overlaps itself, and always if it checks the indices.
                for part in (slice(n, n + count) for n in range(0, len(old), count)):
                    old[part].take(rows, before.info.batch_axis, new[part], "clip")
        return other

    def _with_writers(self, writers: Mapping[str, np.ndarray]) -> "Caches":
        """Return the caches with these writers, but for the rows that later runs write again."""
        scattered = {stack.length for stack in self.stacks if stack.info.is_scattered}
        kept = {}
        for name, table in writers.items():
            kept[name] = table[
                : self.lengths(name, 0).min() if name in scattered else self.sizes[name]
            ]
        return Caches(self.sizes, self.stacks, self.slots, kept)
