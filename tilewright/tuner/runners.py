"""A compiled kernel with its arguments in place, ready to be checked and timed."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from tilewright.compiler.single import Compiled, Loaded, LoadedOnGpu
from tilewright.runtime.cuda import Memory
from tilewright.runtime.native import allocate
from tilewright.schedule.weights import Weight
from tilewright.settings import Settings
from tilewright.tuner.sample import Sample

_UNWRITTEN = 0xFE  # an element that the kernel fails to write must not pass for right


class Runner(Protocol):
    nbytes: int

    def error(self) -> float: ...

    def time(self, repeats: int) -> float:
        """The seconds of one call."""


class _ColdWeights:
    """Plausible floats, more than the cache holds. Each call reads the least recently used."""

    def __init__(self, cache_bytes: int) -> None:
        self.memory = allocate(min(max(3 * cache_bytes, 64 << 20), 512 << 20))
        floats = self.memory.view(np.float32)
        floats[:] = np.resize(
            np.random.default_rng(0).normal(0, 0.03, 4099).astype("f"), floats.size
        )
        self._next = 0

    def take(self, size: int) -> int:
        if self._next + size > self.memory.size:
            self._next = 0
        start, self._next = self._next, self._next + size + -size % 64
        return int(self.memory.ctypes.data) + start


_cold_weights = cache(_ColdWeights)


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _unwritten(like: np.ndarray) -> np.ndarray:
    memory = allocate(like.nbytes)
    memory[:] = _UNWRITTEN
    return memory.view(like.dtype).reshape(like.shape)


class HostRunner:
    def __init__(
        self,
        compiled: Compiled,
        arrays: Sequence[np.ndarray],
        sample: Sample,
        settings: Settings,
        cold: bool,
    ) -> None:
        self._kernel, self._sample = Loaded(compiled, settings.threads), sample
        self._arrays = list(map(_aligned_copy, arrays))
        self._outputs = list(map(_unwritten, sample.expected))
        self._scratch = allocate(compiled.scratch.size(settings.threads, sample.dims))
        self._addresses = [int(array.ctypes.data) for array in self._arrays + self._outputs]
        self.nbytes = sum(a.nbytes for a in (*self._arrays, *self._outputs, self._scratch))
        self._cold = _cold_weights(settings.target.l3_bytes) if cold else None
        self._packed = [n for n, need in enumerate(compiled.arguments) if isinstance(need, Weight)]

    def error(self) -> float:
        status = self._call(self._addresses)()
        return float("inf") if status else self._sample.error(self._outputs)

    def time(self, repeats: int) -> float:
        calls = [self._call(self._next_addresses()) for _ in range(repeats)]
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / repeats

    def _call(self, addresses: Sequence[int]) -> Any:
        return self._kernel.bind(addresses, self._sample.dims, self._scratch.ctypes.data)

    def _next_addresses(self) -> list[int]:
        """Timing needs no particular weights, so cold ones can stand in for the real."""
        addresses = list(self._addresses)
        for n in self._packed:
            weight = self._arrays[n]
            if (
                self._cold
                and weight.dtype == np.float32
                and weight.nbytes <= self._cold.memory.size
            ):
                addresses[n] = self._cold.take(weight.nbytes)
        return addresses


class GpuRunner:
    """The calls of one turn are replayed as a graph, between two events."""

    def __init__(
        self, compiled: Compiled, arrays: Sequence[np.ndarray], sample: Sample, settings: Settings
    ) -> None:
        kernel, self._sample = LoadedOnGpu(compiled, settings.target), sample
        self._queue, self._outputs = kernel.queue, list(map(_unwritten, sample.expected))
        given = [*map(np.ascontiguousarray, arrays), *self._outputs]
        scratch_bytes = compiled.scratch.size(1, sample.dims)
        with self._queue.serving():
            self._scratch = Memory(scratch_bytes)
            self._memories = [Memory(array.nbytes) for array in given]
            for memory, array in zip(self._memories, given, strict=True):
                self._queue.stream.upload(memory.address, array.ctypes.data, array.nbytes)
        addresses = [memory.address for memory in self._memories]
        self._kernel, self._call = (
            kernel,
            kernel.bind(addresses, sample.dims, self._scratch.address),
        )
        self.nbytes = scratch_bytes + sum(array.nbytes for array in given)

    def error(self) -> float:
        with self._queue.serving():
            failed = self._call() or self._queue.wait()
            for array, memory in zip(self._outputs[::-1], self._memories[::-1], strict=False):
                self._queue.stream.download(array.ctypes.data, memory.address, array.nbytes)
        return float("inf") if failed else self._sample.error(self._outputs)

    def time(self, repeats: int) -> float:
        with self._queue.serving():
            for _ in range(repeats):
                self._call()
            graph = self._queue.graph()
            return max(self._queue.stream.time(graph) if graph else 0, 1e-6) / repeats
