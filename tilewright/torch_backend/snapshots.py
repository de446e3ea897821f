"""Finds the weights that have changed since they were packed into a build."""

import ctypes
import functools
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from tilewright.codegen import machine
from tilewright.codegen.support import run_in_parallel, support_code
from tilewright.codegen.text import Function, Module, Value
from tilewright.compiler.assembly.weights import digest
from tilewright.options.settings import Settings
from tilewright.runtime.native import INT64, POINTER, POOL_FUNCTIONS, Library, addresses
from tilewright.runtime.pools import pool_registry

_CHUNK = 1 << 18  # bytes in one task of the thread pool
_copies = weakref.WeakValueDictionary[str, np.ndarray]()  # by their digests

# Each row of the table is a task: two addresses, a length, and a mark that is set if the bytes
# differ. Nothing clears a mark, so that calls at the same time can share the table.
_COMPARE = """
declare i32 @memcmp(ptr, ptr, i64)

define internal void @compare_rows(ptr %table, i64 %begin, i64 %end, i64 %thread) nounwind {
entry:
  br label %next
next:
  %n = phi i64 [%begin, %entry], [%n.next, %compare]
  %more = icmp slt i64 %n, %end
  br i1 %more, label %compare, label %done
compare:
  %place = getelementptr [4 x i64], ptr %table, i64 %n
  %row = load { ptr, ptr, i64 }, ptr %place
  %live = extractvalue { ptr, ptr, i64 } %row, 0
  %copy = extractvalue { ptr, ptr, i64 } %row, 1
  %size = extractvalue { ptr, ptr, i64 } %row, 2
  %order = call i32 @memcmp(ptr %live, ptr %copy, i64 %size)
  %mark = getelementptr i64, ptr %place, i64 3
  atomicrmw or ptr %mark, i32 %order monotonic
  %n.next = add i64 %n, 1
  br label %next
done:
  ret void
}
"""


def extent(x: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first element to the end of its last."""
    if x.is_contiguous():
        return int(x.nbytes)
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return int((last + 1) * x.itemsize) if x.numel() else 0


class Versions:
    """Finds changes by PyTorch's count of writes, which misses `.data` and fused optimisers."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._stamps = [(weakref.ref(x), x._version, x.data_ptr()) for x in tensors]

    def changed(self, tensors: Sequence[torch.Tensor], threads: int) -> list[int]:
        return [
            n
            for n, (x, (same, version, address)) in enumerate(
                zip(tensors, self._stamps, strict=True)
            )
            if x._version != version or x.data_ptr() != address or same() is not x
        ]


class Snapshot:
    """Finds changes by comparing the tensors with a copy of their bytes, so it sees any write."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        sizes = list(map(extent, tensors))
        self._copies = list(map(_copy_of, tensors))
        copies = addresses(self._copies)
        chunks = [(n, at) for n, size in enumerate(sizes) for at in range(0, size, _CHUNK)]
        self._owners = np.array([n for n, _ in chunks], np.int64)
        rows = [(at, copies[n] + at, min(_CHUNK, sizes[n] - at), 0) for n, at in chunks]
        self._rows = np.array(rows, np.int64).reshape(-1, 4)
        self._last: tuple[list[int], np.ndarray] = [], self._rows

    def changed(self, tensors: Sequence[torch.Tensor], threads: int) -> list[int]:
        """Return the positions of the changed tensors, which must have kept their layouts."""
        places, (known, table) = [x.data_ptr() for x in tensors], self._last
        if places != known:
            table = self._rows.copy()
            table[:, 0] += np.array(places)[self._owners]
            self._last = places, table
        library = _library()
        pools = pool_registry(library, threads)
        pool = pools.take()
        try:
            library["tw_compare"](pool.address, table.ctypes.data, len(table))
        finally:
            pools.give_back(pool)
        return list(set(self._owners[table[:, 3].nonzero()].tolist()))


def _copy_of(x: torch.Tensor) -> np.ndarray:
    """Return a copy of a tensor's bytes. All snapshots of the same bytes share it."""
    copy = np.empty(extent(x), np.uint8)
    ctypes.memmove(copy.ctypes.data, x.data_ptr(), copy.size)
    return _copies.setdefault(digest(copy), copy)


class GpuSnapshot:
    """Finds changes as `Snapshot` does, for tensors on a GPU. PyTorch compares them there."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._sizes = [x.nbytes for x in tensors]
        self._bytes = _joined(tensors) if tensors else None

    def changed(self, tensors: Sequence[torch.Tensor], threads: int) -> list[int]:
        if self._bytes is None or torch.equal(now := _joined(tensors), self._bytes):
            return []
        differences = (now != self._bytes).split(self._sizes)
        return [n for n, part in enumerate(differences) if part.any()]


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    device = next((x.device for x in tensors if x.is_cuda), "cpu")
    return torch.cat(
        [x.detach().contiguous().view(-1).view(torch.uint8).to(device) for x in tensors]
    )


@functools.cache
def _library() -> Library:
    module = Module(Settings.of().target)
    module.add(_COMPARE)
    code = Function(module, "void @tw_compare(ptr %pool, ptr %table, i64 %count)")
    run_in_parallel(code, "@compare_rows", "%table", Value("%count", "int64"))
    code.finish("ret void")
    objects = machine.object_code(module), support_code(module.target)
    return Library(objects, {**POOL_FUNCTIONS, "tw_compare": (None, POINTER, POINTER, INT64)})
