"""A kernel is compiled by itself, so a model is made of the very code that the tuner timed."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.base.target import host
from tilewright.codegen.kernel import Scratch
from tilewright.codegen.support import support_code
from tilewright.ir.expr import Load, children
from tilewright.ir.loops import LoopFunc
from tilewright.ir.sizes import typical
from tilewright.ir.types import itemsize
from tilewright.runtime.native import INT32, POINTER, POOL_FUNCTIONS, Library, Pool
from tilewright.schedule.plan import AnySchedule
from tilewright.schedule.weights import Weight


@dataclass(frozen=True)
class Kernel:
    code: bytes  # an object file for the host
    device_code: str  # PTX, if it runs on a GPU
    symbol: str
    arguments: list[int | Weight]
    scratch: Scratch
    traffic: int = 0  # the bytes that one call reads and writes, at least
    may_fail: bool = False
    instruction: str = ""  # the matrix instruction that it runs on
    extension: str = ""  # the CPU extension that the instruction needs, if any

    @property
    def weight_bytes(self) -> int:
        return sum(need.nbytes for need in self.arguments if isinstance(need, Weight))


def traffic_of(schedule: AnySchedule, loops: LoopFunc) -> int:
    """Return the bytes of a kernel's arguments. A gather reads no more than it writes."""
    tables = {e.buffer for e in schedule.func.nodes if isinstance(e, Load) and children(e)}
    sizes = [typical(flat.shape[0]) * itemsize(flat.dtype) for flat in loops.params]
    pairs = zip(schedule.parameters, sizes, strict=True)
    return sum(min(size, sizes[-1]) if buffer in tables else size for buffer, size in pairs)


@functools.cache
def thread_pool(threads: int) -> Pool:
    return Pool(Library([support_code(host())], POOL_FUNCTIONS), threads)


class Linked:
    """A linked kernel is loaded in this process. `context` points to a thread pool or GPU queue."""

    def __init__(self, kernel: Kernel, context: int, *objects: bytes) -> None:
        self._library = Library([kernel.code, *objects], {kernel.symbol: (INT32, *[POINTER] * 4)})
        self._function, self._context = self._library[kernel.symbol], context

    def bind(self, buffers: Sequence[int], dims: Sequence[int], scratch: int) -> Callable[[], int]:
        """Return a function that calls the kernel on these addresses, and returns its status."""
        arrays = (POINTER * len(buffers))(*buffers), (ctypes.c_int64 * len(dims))(*dims)
        return functools.partial(self._function, self._context, *arrays, scratch)
