"""One kernel compiled by itself, as the tuner measures it."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.codegen import machine
from tilewright.codegen.kernel import Scratch, emit_kernel
from tilewright.codegen.support import support_code
from tilewright.codegen.text import Module
from tilewright.ir.loops import LoopFunc
from tilewright.runtime.native import INT32, POINTER, POOL_FUNCTIONS, Library, Pool
from tilewright.schedule.lower import lower
from tilewright.schedule.plan import Schedule
from tilewright.schedule.weights import Weight, arguments
from tilewright.target import Target, host


@dataclass(frozen=True)
class Compiled:
    code: bytes
    arguments: list[int | Weight]
    scratch: Scratch

    @property
    def weight_bytes(self) -> int:
        return sum(need.nbytes for need in self.arguments if isinstance(need, Weight))


def kernel_module(func: LoopFunc, target: Target) -> tuple[Module, Scratch]:
    module = Module(target)
    return module, emit_kernel(module, func, "kernel", linkage="")


def compile_kernel(schedule: Schedule, target: Target) -> Compiled:
    module, scratch = kernel_module(lower(schedule), target)
    return Compiled(machine.object_code(module), arguments(schedule), scratch)


@functools.cache
def _pool(threads: int) -> Pool:
    return Pool(Library([support_code(host())], POOL_FUNCTIONS), threads)


class Loaded:
    """A compiled kernel, linked to this process's thread pool."""

    def __init__(self, compiled: Compiled, threads: int) -> None:
        self._library = Library([compiled.code], {"kernel": (INT32, *[POINTER] * 4)})
        self._pool = _pool(threads)

    def bind(self, buffers: Sequence[int], dims: Sequence[int], scratch: int) -> Any:
        """A call with these addresses. It returns the kernel's status."""
        arrays = (POINTER * len(buffers))(*buffers), (ctypes.c_int64 * len(dims))(*dims)
        return functools.partial(self._library["kernel"], self._pool.address, *arrays, scratch)
