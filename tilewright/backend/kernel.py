"""A kernel is compiled by itself, so a model is made of the very code that the tuner timed."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.base.target import host
from tilewright.codegen.kernel import Scratch
from tilewright.codegen.support import support_code
from tilewright.runtime.artifact import Work
from tilewright.runtime.native import INT32, POINTER, POOL_FUNCTIONS, Library, Pool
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
    work: Work | None = None

    @property
    def weight_bytes(self) -> int:
        return sum(need.nbytes for need in self.arguments if isinstance(need, Weight))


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
