"""Each kernel is compiled by itself, so a model is made of the very code that the tuner timed."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.codegen import machine
from tilewright.codegen.kernel import Scratch, emit_kernel
from tilewright.codegen.ptx import emit_gpu_kernel
from tilewright.codegen.support import support_code
from tilewright.codegen.text import Module
from tilewright.ir import PrimFunc, structural_hash
from tilewright.ir.expr import Load, children
from tilewright.ir.loops import LoopFunc
from tilewright.ir.types import itemsize
from tilewright.runtime.native import INT32, POINTER, POOL_FUNCTIONS, Library, Pool
from tilewright.runtime.queue import Queue, Resident
from tilewright.schedule.knobs import typical
from tilewright.schedule.lower import AnySchedule, lower, parameters
from tilewright.schedule.weights import Weight, arguments
from tilewright.target import Gpu, Target, host


@dataclass(frozen=True)
class Compiled:
    code: bytes
    symbol: str
    arguments: list[int | Weight]
    scratch: Scratch
    traffic: int = 0  # the bytes that one call reads and writes, at least
    ptx: str = ""

    @property
    def weight_bytes(self) -> int:
        return sum(need.nbytes for need in self.arguments if isinstance(need, Weight))


def symbol_of(func: PrimFunc, target: Target) -> str:
    return f"{'queue' if isinstance(target, Gpu) else 'kernel'}_{structural_hash(func)[:16]}"


def kernel_modules(func: LoopFunc, symbol: str, target: Target) -> tuple[list[Module], Scratch]:
    """The host's code, and after it any that is for a GPU."""
    if isinstance(target, Gpu):
        modules = [Module(host()), Module(target)]
        return modules, emit_gpu_kernel(modules[0], modules[1], func, symbol)
    module = Module(target)
    return [module], emit_kernel(module, func, symbol)


def compile_kernel(schedule: AnySchedule, target: Target) -> Compiled:
    loops, symbol = lower(schedule), symbol_of(schedule.func, target)
    (own, *others), scratch = kernel_modules(loops, symbol, target)
    code, ptx = machine.object_code(own), "".join(map(machine.assembly, others))
    return Compiled(code, symbol, arguments(schedule), scratch, _traffic(schedule, loops), ptx)


def _traffic(schedule: AnySchedule, loops: LoopFunc) -> int:
    """The bytes of a kernel's arguments. Of a table, a gather reads no more than it writes."""
    tables = {e.buffer for e in schedule.func.nodes if isinstance(e, Load) and children(e)}
    sizes = [typical(flat.shape[0]) * itemsize(flat.dtype) for flat in loops.params]
    pairs = zip(parameters(schedule), sizes, strict=True)
    return sum(min(size, sizes[-1]) if buffer in tables else size for buffer, size in pairs)


@functools.cache
def _pool(threads: int) -> Pool:
    return Pool(Library([support_code(host())], POOL_FUNCTIONS), threads)


class _Linked:
    def __init__(self, objects: Sequence[bytes], symbol: str, context: int) -> None:
        self._library = Library(objects, {symbol: (INT32, *[POINTER] * 4)})
        self._kernel, self._context = self._library[symbol], context

    def bind(self, buffers: Sequence[int], dims: Sequence[int], scratch: int) -> Any:
        """A call with these addresses. It returns the kernel's status."""
        arrays = (POINTER * len(buffers))(*buffers), (ctypes.c_int64 * len(dims))(*dims)
        return functools.partial(self._kernel, self._context, *arrays, scratch)


class Loaded(_Linked):
    """A compiled kernel, linked to this process's thread pool."""

    def __init__(self, compiled: Compiled, threads: int) -> None:
        super().__init__([compiled.code], compiled.symbol, _pool(threads).address)


class LoadedOnGpu(_Linked):
    """A call only adds the kernel's launches to `queue`."""

    def __init__(self, compiled: Compiled, target: Target) -> None:
        self.queue = Queue(Resident(target.cpu, [compiled.ptx], np.zeros(0, np.uint8)))
        super().__init__([compiled.code, support_code(host())], compiled.symbol, self.queue.address)
