"""Makes the arrays that a run returns. No run touches one while the caller has a view of it.

The memory of a large output is used again after the caller has dropped it. `malloc` would often
give it back to the system, and the next run's page faults can take longer than its kernels.
Every view refers to its memory, so the count of references tells whether that is idle.
"""

import ctypes
import math
from collections import deque
from collections.abc import Callable
from sys import getrefcount
from typing import Any

import numpy as np

from tilewright.runtime.native import POINTER, addresses

Empty = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray]  # makes a dense output array
LARGE = 1 << 16  # bytes
_CACHE_LINE = 64
_IDLE = 2  # references: ours, and the argument of `getrefcount`


class HostOutputs:
    """Allocates outputs whose shapes are known before a run."""

    def __init__(self, outputs: int) -> None:
        # The memory of two runs, since a caller's loop holds one result while it makes the next.
        # Each comes with the offset of its first cache line, and the oldest is first.
        self._blocks = deque[tuple[np.ndarray, int]](maxlen=2 * outputs)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Return an array. A large one starts a cache line, so no vector's store splits one."""
        if (size := math.prod(shape) * dtype.itemsize) < LARGE:
            return np.empty(shape, dtype)
        for n, block in enumerate(self._blocks):
            if getrefcount(block[0]) == _IDLE and size + _CACHE_LINE <= len(block[0]) <= 2 * size:
                del self._blocks[n]
                break
        else:
            memory = np.empty(size + size // 8, np.uint8)  # with room for an output that grows
            block = memory, -addresses([memory])[0] % _CACHE_LINE
        self._blocks.append(block)
        return np.ndarray(shape, dtype, *block)


class _Allocation:
    """Owns memory from `malloc`, which NumPy can view."""

    _free = ctypes.CFUNCTYPE(None, POINTER)(("free", ctypes.CDLL(None)))
    address = capacity = 0

    def __del__(self) -> None:
        self._free(self.address)

    @property
    def __array_interface__(self) -> dict[str, object]:
        data = self.address, False
        return {"version": 3, "data": data, "shape": (self.capacity,), "typestr": "|u1"}


class UnforeseenOutput:
    """Keeps the slot of an output whose shape depends on data. A run grows it with `realloc`."""

    def __init__(self, slot: Any) -> None:
        self._slot, self._memory = slot, _Allocation()

    def lend(self) -> None:
        if getrefcount(self._memory) != _IDLE:
            self._memory = _Allocation()
        self._slot[:] = self._memory.address, self._memory.capacity
        self._memory.address = self._memory.capacity = 0  # the run may move it

    def take_back(self) -> None:
        self._memory.address, self._memory.capacity = self._slot

    def result(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], empty: Empty | None
    ) -> np.ndarray:
        """Return the output: as a view if it fills much of its memory, or else as a copy."""
        memory, size = self._memory, math.prod(shape) * dtype.itemsize
        if empty is None and size >= max(LARGE, memory.capacity // 2):
            return np.ndarray(shape, dtype, np.asarray(memory))
        array = (empty or np.empty)(shape, dtype)
        ctypes.memmove(addresses([array])[0], memory.address, size)
        return array
