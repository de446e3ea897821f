"""This module is the back end for x86-64 and AArch64 CPUs."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.backend.interface import Backend, Call, DeviceMemory
from tilewright.backend.kernel import Kernel, Linked, thread_pool
from tilewright.base.target import Target, host, level_features, level_of, missing_on_host
from tilewright.codegen.kernel import Scratch, aligned, emit_kernel
from tilewright.codegen.linkage import Linkage
from tilewright.codegen.text import Module
from tilewright.database.records import Machine
from tilewright.errors import TilewrightError
from tilewright.ir.loops import LoopFunc
from tilewright.runtime.native import allocate
from tilewright.schedule.cpu.rules import RULES
from tilewright.schedule.lowering.sweeps import lower
from tilewright.schedule.weights import Weight

_WEIGHTS_SHARE = 0.25  # of the last-level cache; activations and other cores take the rest
_COLD_CACHES = 3  # times the last-level cache, so that a weight is evicted before it is read again
_COLD_BYTES = 64 << 20, 512 << 20  # the least and the most memory that stands in for cold weights


class CpuBackend(Backend):
    rules, linkage, is_synchronous = RULES, Linkage, True
    lower = staticmethod(lower)

    def emit(self, loops: LoopFunc, symbol: str) -> tuple[list[Module], Scratch]:
        module = Module(self.settings.target, self.settings.is_checked)
        return [module], emit_kernel(module, loops, symbol)

    def manifest_fields(self, kernels: Sequence[Kernel], memory: DeviceMemory) -> dict[str, Any]:
        return {"arena_bytes": memory.arena_bytes, "slots": memory.slots}

    def attach(self) -> Target:
        target = self.settings.target
        if missing := missing_on_host(target.arch, target.features):
            raise TilewrightError(
                f"Code for {target.name} cannot run on this CPU, which lacks {', '.join(missing)}. "
                "Use a machine of that kind. `tune` can reach one with --scheduler."
            )
        usable = (name for name in target.extensions if name in host().extensions)
        return replace(target, extensions=tuple(usable))

    def runner(self, kernel: Kernel, call: Call) -> "_Runner":
        cache_bytes = self.settings.target.l3_bytes
        is_cold = call.model_weight_bytes > _WEIGHTS_SHARE * cache_bytes
        cold = _cold_weights(cache_bytes) if is_cold else None
        return _Runner(kernel, call, self.settings.threads, cold)

    @property
    def machine(self) -> Machine:
        # A CPU is known by its name and its level, whichever further features the code uses.
        target = self.settings.target
        return Machine(target.cpu, level_features(target.level), self.settings.threads)

    def serving(self, machines: Sequence[Machine]) -> list[Machine]:
        """Return the same kind of CPU with any number of threads, the nearest first."""
        target = self.settings.target
        alike = (m for m in machines if (m.cpu, level_of(m.features)) == (target.cpu, target.level))
        return sorted(alike, key=lambda m: abs(m.threads - self.settings.threads))


class _ColdWeights:
    """A pool of made-up weights, larger than the cache, hands out its least recently used part."""

    def __init__(self, cache_bytes: int) -> None:
        self.memory = allocate(int(np.clip(_COLD_CACHES * cache_bytes, *_COLD_BYTES)))
        floats = self.memory.view(np.float32).reshape(-1, 1024)
        # Each half of a float is a normal bfloat16 too, so that no type of weight meets denormals.
        halves = np.random.default_rng(0).normal(0, 0.03, 2 * floats.shape[1]).astype(np.float32)
        floats[:] = (halves.view(np.uint32) >> 16).astype(np.uint16).view(np.float32)
        self._next = 0

    def take(self, size: int) -> int:
        if self._next + size > self.memory.size:
            self._next = 0
        start, self._next = self._next, self._next + aligned(size)
        return int(self.memory.ctypes.data) + start


_cold_weights = functools.cache(_ColdWeights)


class _Runner:
    def __init__(self, kernel: Kernel, call: Call, threads: int, cold: _ColdWeights | None) -> None:
        arrays, outputs, dims, _ = call
        self._linked, self._dims = Linked(kernel, thread_pool(threads).address), dims
        given = *arrays, *outputs
        self._arrays = [allocate(a.nbytes).view(a.dtype).reshape(a.shape) for a in given]
        for position, array in enumerate(given):
            self.write(position, array)
        self._outputs = self._arrays[len(arrays) :]
        self._scratch = allocate(kernel.scratch.size(threads, dims))
        self.nbytes = sum(array.nbytes for array in (*given, self._scratch))
        # Timing needs no particular weights, so cold ones can stand in for the real.
        packed = (n for n, need in enumerate(kernel.arguments) if isinstance(need, Weight))
        self._cold = {n: cold for n in packed if cold and arrays[n].nbytes <= cold.memory.size}

    def write(self, position: int, array: np.ndarray) -> None:
        self._arrays[position][...] = array

    def run(self) -> list[np.ndarray] | None:
        return None if self._bound({})() else self._outputs

    def time(self, repeats: int) -> float:
        calls = [self._bound(self._cold) for _ in range(repeats)]
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / repeats

    def _bound(self, cold: dict[int, _ColdWeights]) -> Any:
        each = enumerate(self._arrays)
        addresses = [cold[n].take(a.nbytes) if n in cold else a.ctypes.data for n, a in each]
        return self._linked.bind(addresses, self._dims, self._scratch.ctypes.data)
