"""Gives each weight of a build its place, and computes its contents only when it writes them."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from tilewright.base.workers import worker_count
from tilewright.codegen.instructions import Place
from tilewright.codegen.kernel import aligned
from tilewright.ir import Var

Make = Callable[[], np.ndarray]


class Weights:
    """Lays out the weights that a build holds for one device."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._offsets: dict[Hashable, int] = {}
        self._makers: list[Make] = []
        self.size = 0

    def place(self, key: Hashable, size: int, make: Make) -> Place:
        if key not in self._offsets:
            self._offsets[key] = self.size
            self._makers.append(make)
            self.size += aligned(size)
        return Place("weights", self._offsets[key], self._device)

    def write(self, memory: np.ndarray) -> None:
        write_all((memory[offset:] for offset in self._offsets.values()), self._makers)


class ExternalWeight(NamedTuple):
    """Describes a packed weight that a build takes as an input, so that builds can share it."""

    var: Var
    key: str  # it is the same in any build and any process, if the contents are
    size: int
    make: Make


def write_all(places: Iterable[np.ndarray], makers: Iterable[Make]) -> None:
    """Compute each weight, and write it at the start of its place."""

    def write(place: np.ndarray, make: Make) -> None:
        data = make().ravel().view(np.uint8)
        place[: data.size] = data

    # Most of the time goes to copies, for which NumPy releases the GIL but uses one thread.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(worker_count()) as threads:
        list(threads.map(write, places, makers))


def digest(array: np.ndarray) -> str:
    """Return a hash of an array's form and contents. A transposed array is read where it lies."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    hashed = hashlib.sha256(repr((array.dtype.name, array.shape, order)).encode())
    hashed.update(array.transpose(order).ravel().view(np.uint8).data)
    return hashed.hexdigest()
