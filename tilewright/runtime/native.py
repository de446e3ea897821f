"""Loads object code into this process, and allocates the memory that it works in."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from tilewright.errors import TilewrightError

_HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on
POINTER, INT64, INT32 = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32
Signatures = Mapping[str, tuple[Any, ...]]  # for each function: its result, then its parameters
_DATA_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(INT64))  # by an object's word
POOL_FUNCTIONS: Signatures = {
    "tw_pool_create": (POINTER, INT64),
    "tw_pool_destroy": (None, POINTER),
}


class Library:
    """Links objects in memory, with no linker or compiler. Calls release the GIL."""

    def __init__(
        self, objects: Sequence[bytes], exports: Signatures, flags: Sequence[str] = ()
    ) -> None:
        """Link the objects, and set the bytes that `flags` names."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in (*exports, *flags):
            builder.export_symbol(name)
        # A JIT of its own, because a shared one keeps some memory of every library. The default
        # linker maps each section apart, and aborts if two land more than 2 GiB from each other.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        try:
            self._tracker = builder.link(self._jit, "model")
        except RuntimeError as error:
            raise TilewrightError(
                f"The compiled code cannot be linked here ({error}). Build it on this machine."
            ) from error
        self._functions = {n: ctypes.CFUNCTYPE(*exports[n])(self._tracker[n]) for n in exports}
        for name in flags:
            ctypes.c_uint8.from_address(self._tracker[name]).value = 1

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._functions[name]


class Pool:
    """Holds a pool of native threads. A forked child lacks them, and must not use or join them."""

    def __init__(self, library: Library, threads: int) -> None:
        self.address: int = library["tw_pool_create"](threads)
        if not self.address:
            raise MemoryError
        finalizer = weakref.finalize(self, _destroy, library, self.address, os.getpid())
        finalizer.atexit = False  # a daemon thread may still be running the model then


def _destroy(library: Library, address: int, process: int) -> None:
    if os.getpid() == process:
        library["tw_pool_destroy"](address)


def addresses(arrays: Sequence[np.ndarray | None]) -> list[int]:
    """Return the address of each array's first element, or 0 for None.

    `array.ctypes.data` takes longer than a tiny model's whole run. This reads the field that
    `PyArray_DATA` reads, whose place NumPy's ABI fixes: right after the object's header.
    """
    return [0 if array is None else _DATA_FIELDS[id(array) // 8] for array in arrays]


def overlapping(spans: Iterable[tuple[int, int]]) -> set[int]:
    """Return the positions of the spans, each an address and a size, that share a byte."""
    found, reach, farthest = set[int](), 0, 0
    for start, end, n in sorted((at, at + size, n) for n, (at, size) in enumerate(spans)):
        if start < min(reach, end):
            found |= {n, farthest}
        if end > reach:
            reach, farthest = end, n
    return found


def _mapped(size: int, flags: int = 0) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | flags)
    except (OSError, OverflowError) as error:
        raise TilewrightError(
            f"Cannot reserve {size:,} bytes of memory. Use smaller shapes or narrower ranges."
        ) from error


def reserve(size: int) -> mmap.mmap:
    """Reserve addresses that may stay mostly unused. They take memory one small page at a time."""
    memory = _mapped(size, _MAP_NORESERVE)
    with contextlib.suppress(OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


def allocate(size: int) -> np.ndarray:
    """Return zeroed bytes, in huge pages if possible, that take no memory until they are used."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE // 4 else 0
    memory = _mapped(size + 2 * slack)
    whole = np.frombuffer(memory, np.uint8)
    if not slack:
        return whole[:size]
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -whole.ctypes.data % _HUGE_PAGE
    return whole[start : start + size]
