"""Holds a state's caches. Each reserves addresses for its full length, but not the memory."""

import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.runtime.artifact import Manifest
from tilewright.runtime.native import reserve


@dataclass(frozen=True)
class Caches:
    sizes: Mapping[str, int]  # of the caches' free dimensions, including their lengths
    stores: Sequence[np.ndarray] = ()  # each with its growing axis first
    slots: Sequence[int] = ()  # each store's address and size in bytes, for the entry point

    @staticmethod
    def empty(manifest: Manifest) -> "Caches":
        """Return caches without memory, since only the first run may tell their other sizes."""
        return Caches(dict.fromkeys(manifest.lengths, 0))

    @staticmethod
    def at(manifest: Manifest, sizes: Mapping[str, int]) -> "Caches":
        own = {n: sizes[n] for info in manifest.caches for n in info.shape if isinstance(n, str)}
        rooms, forms = own | manifest.lengths, []
        for info in manifest.caches:
            shape = [rooms[n] if isinstance(n, str) else n for n in info.shape]
            forms.append(((shape.pop(info.axis), *shape), numpy_type(info.dtype)))
        needs = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
        starts = np.cumsum([0, *(need + -need % mmap.PAGESIZE for need in needs)])
        memory = reserve(int(starts[-1]))
        pairs = zip(forms, starts, strict=False)
        stores = [np.ndarray(*form, memory, start) for form, start in pairs]
        return Caches(own, stores, [n for x in stores for n in (x.ctypes.data, x.nbytes)])

    def views(self, manifest: Manifest) -> dict[str, np.ndarray]:
        """Return the filled part of each cache, with its axes in the model's order."""
        return {
            info.name: np.moveaxis(store[: self.sizes[str(info.shape[info.axis])]], 0, info.axis)
            for info, store in zip(manifest.caches, self.stores, strict=False)
        }
