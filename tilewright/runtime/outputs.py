"""Makes the arrays that a run returns. The caller owns them, and no later run touches them."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.runtime.native import POINTER, addresses

Empty = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray]  # makes a dense output array
LARGE = 1 << 16  # bytes, from which aligning an array or sparing a copy is worth a microsecond
_CACHE_LINE = 64
_free = ctypes.CFUNCTYPE(None, POINTER)(("free", ctypes.CDLL(None)))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Return an array that starts a cache line if it is large, so no vector's store splits one."""
    if (size := math.prod(shape) * dtype.itemsize) < LARGE:
        return np.empty(shape, dtype)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -addresses([memory])[0] % _CACHE_LINE)


class Block:
    """Owns memory that a run has taken from `malloc`, and frees it after its last view."""

    def __init__(self, address: int, capacity: int) -> None:
        self._address, self._capacity, self._free = address, capacity, _free

    def __del__(self) -> None:
        self._free(self._address)  # the module's names may be gone at exit

    @property
    def __array_interface__(self) -> dict[str, object]:
        data = self._address, False
        return {"version": 3, "data": data, "shape": (self._capacity,), "typestr": "|u1"}

    def array(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], empty: Empty | None
    ) -> np.ndarray:
        """Return the block's first elements, as a view if they fill much of it, or as a copy."""
        size = math.prod(shape) * dtype.itemsize
        if empty is None and size >= max(LARGE, self._capacity // 2):
            return np.ndarray(shape, dtype, np.asarray(self))
        array = (empty or np.empty)(shape, dtype)
        ctypes.memmove(addresses([array])[0], self._address, size)
        return array
