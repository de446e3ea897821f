"""Object code loaded into this process, and the memory that it works in."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from tilewright.errors import TilewrightError

_HUGE_PAGE = 2 << 20
POINTER, INT64, INT32 = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32
Signatures = Mapping[str, tuple[Any, ...]]  # for each function: its result, then its parameters
POOL_FUNCTIONS: Signatures = {
    "tw_pool_create": (POINTER, INT64),
    "tw_pool_destroy": (None, POINTER),
}


class Library:
    """Linked in memory, with no linker or compiler. Calls release the GIL."""

    def __init__(self, objects: Sequence[bytes], exports: Signatures) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        # A JIT of its own, because a shared one keeps some memory of every library.
        self._jit = llvm.create_lljit_compiler()
        try:
            self._tracker = builder.link(self._jit, "model")
        except RuntimeError as error:
            raise TilewrightError(
                f"The compiled code cannot be linked here ({error}). Build it on this machine."
            ) from error
        self._functions = {n: ctypes.CFUNCTYPE(*exports[n])(self._tracker[n]) for n in exports}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._functions[name]


class Pool:
    """Native threads. They do not survive a fork, so a child neither uses nor joins them."""

    def __init__(self, library: Library, threads: int) -> None:
        self.address: int = library["tw_pool_create"](threads)
        if not self.address:
            raise MemoryError
        finalizer = weakref.finalize(self, _destroy, library, self.address, os.getpid())
        finalizer.atexit = False  # a daemon thread may still be running the model then


def _destroy(library: Library, address: int, process: int) -> None:
    if os.getpid() == process:
        library["tw_pool_destroy"](address)


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that take no memory until they are touched, in huge pages where possible."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE // 4 else 0
    try:
        memory = mmap.mmap(-1, size + 2 * slack + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise TilewrightError(
            f"Cannot reserve {size:,} bytes of memory. Use smaller shapes or narrower ranges."
        ) from error
    whole = np.frombuffer(memory, np.uint8)
    if not slack:
        return whole[:size]
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -whole.ctypes.data % _HUGE_PAGE
    return whole[start : start + size]
