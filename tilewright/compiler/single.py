"""Each kernel is compiled by itself, so a model is made of the very code that the tuner timed."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.codegen import machine
from tilewright.codegen.kernel import Scratch, emit_kernel
from tilewright.codegen.support import support_code
from tilewright.codegen.text import Module
from tilewright.ir import PrimFunc, structural_hash
from tilewright.ir.expr import Load, children
from tilewright.ir.loops import LoopFunc
from tilewright.ir.types import itemsize
from tilewright.runtime.native import INT32, POINTER, POOL_FUNCTIONS, Library, Pool
from tilewright.schedule.knobs import typical
from tilewright.schedule.lower import lower, parameters
from tilewright.schedule.plan import Schedule
from tilewright.schedule.weights import Weight, arguments
from tilewright.target import Target, host


@dataclass(frozen=True)
class Compiled:
    code: bytes
    symbol: str
    arguments: list[int | Weight]
    scratch: Scratch
    traffic: int = 0  # the bytes that one call reads and writes, at least

    @property
    def weight_bytes(self) -> int:
        return sum(need.nbytes for need in self.arguments if isinstance(need, Weight))


def symbol_of(func: PrimFunc) -> str:
    return f"kernel_{structural_hash(func)[:16]}"


def kernel_module(func: LoopFunc, symbol: str, target: Target) -> tuple[Module, Scratch]:
    module = Module(target)
    return module, emit_kernel(module, func, symbol)


def compile_kernel(schedule: Schedule, target: Target) -> Compiled:
    loops, symbol = lower(schedule), symbol_of(schedule.func)
    module, scratch = kernel_module(loops, symbol, target)
    traffic = _traffic(schedule, loops)
    return Compiled(machine.object_code(module), symbol, arguments(schedule), scratch, traffic)


def _traffic(schedule: Schedule, loops: LoopFunc) -> int:
    """The bytes of a kernel's arguments. Of a table, a gather reads no more than it writes."""
    tables = {e.buffer for e in schedule.func.nodes if isinstance(e, Load) and children(e)}
    sizes = [typical(flat.shape[0]) * itemsize(flat.dtype) for flat in loops.params]
    pairs = zip(parameters(schedule), sizes, strict=True)
    return sum(min(size, sizes[-1]) if buffer in tables else size for buffer, size in pairs)


@functools.cache
def _pool(threads: int) -> Pool:
    return Pool(Library([support_code(host())], POOL_FUNCTIONS), threads)


class Loaded:
    """A compiled kernel, linked to this process's thread pool."""

    def __init__(self, compiled: Compiled, threads: int) -> None:
        self._library = Library([compiled.code], {compiled.symbol: (INT32, *[POINTER] * 4)})
        self._kernel = self._library[compiled.symbol]
        self._pool = _pool(threads)

    def bind(self, buffers: Sequence[int], dims: Sequence[int], scratch: int) -> Any:
        """A call with these addresses. It returns the kernel's status."""
        arrays = (POINTER * len(buffers))(*buffers), (ctypes.c_int64 * len(dims))(*dims)
        return functools.partial(self._kernel, self._pool.address, *arrays, scratch)
