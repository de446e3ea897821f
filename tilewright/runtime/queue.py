"""Serves the queue through which native code drives a GPU. `codegen/queue.ll` describes it.

The launches between two transfers become one CUDA graph. When the same ones come again,
with the same addresses and sizes, that graph is replayed.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from tilewright.runtime.cuda import Code, Function, Graph, Memory, Stream, open_device
from tilewright.runtime.native import INT32, INT64

_USED, _SLOTS = 2, 8  # positions among the queue's words
_CAPACITY = 1 << 17  # words, for some ten thousand launches
_GRAPHS_KEPT = 64  # kept for replay; each set of shapes records its own
_WAIT, _RESERVE, _UPLOAD, _DOWNLOAD, _COPY = range(5)
_FAULT = -1
_Server = ctypes.CFUNCTYPE(INT32, *[INT64] * 4)


class Resident:
    """Holds what a model keeps on the GPU, once for all its runs: code and weights."""

    def __init__(self, target: str, code: Sequence[str], weights: np.ndarray) -> None:
        self.device = open_device(target)
        with self.device.current():
            self.code, self.weights = Code(code), Memory(weights.size)
            Stream().upload(self.weights.address, weights.ctypes.data, weights.size)


class Queue:
    def __init__(self, resident: Resident, slots: int = 0, checks: bool = True) -> None:
        """Create a queue. Without `checks` no kernel can fail, and the flag is never read."""
        self._resident, self._checks = resident, checks
        with resident.device.current():
            self.stream, self._flag = Stream(), Memory(8)
            self._clear_flag()
        self._recorded = lru_cache(_GRAPHS_KEPT)(partial(_graph_of, resident.code))
        self._memories: dict[int, Memory] = {}  # by the address of the slot
        self.on_gpu: Collection[int] = ()  # the addresses of the caller's CUDA tensors
        self._failure: BaseException | None = None
        self._server = _Server(partial(Queue._serve, weakref.proxy(self)))
        self._launches = np.zeros(_CAPACITY, np.int64)
        self._words = np.zeros(_SLOTS + 2 * slots, np.uint64)
        self._words[0] = ctypes.cast(self._server, ctypes.c_void_p).value or 0
        self._words[1:4] = self._launches.ctypes.data, 0, _CAPACITY
        self._words[4:7] = resident.weights.address, self._flag.address, 1
        self.address: int = self._words.ctypes.data

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Surround a native call, and raise any exception that serving its requests met."""
        self._words[_USED], self._failure = 0, None
        with self._resident.device.current():
            if self._is_unchecked:  # the last run ended early, and may have left the flag raised
                self._clear_flag()
            yield
        if failure := self._failure:
            self._failure = None
            raise failure

    def served(self, native: Callable[..., int]) -> Callable[..., int]:
        def call(*args: object) -> int:
            with self.serving():
                return native(*args)

        return call

    def graph(self) -> Graph | None:
        """Empty the queue of launches, and return their graph."""
        launches = self._launches[: self._words[_USED]].tobytes()
        self._words[_USED] = 0
        return self._recorded(launches) if launches else None

    def wait(self) -> int:
        """Wait for all that was queued. Return the status of a kernel that failed, or 0."""
        self._send()
        if not self._checks:
            self.stream.wait()
            return 0
        flag = np.zeros(1, np.int64)
        self.stream.download(flag.ctypes.data, self._flag.address, flag.nbytes)
        self._is_unchecked = bool(flag[0])
        return int(flag[0])

    def check(self) -> int:
        """Return the status of a kernel that failed. It waits only if one may have."""
        return self.wait() if self._is_unchecked else 0

    def _serve(self, request: int, a: int, b: int, c: int) -> int:
        try:
            self._send()
            if request in (_UPLOAD, _DOWNLOAD) and (b if request == _UPLOAD else a) in self.on_gpu:
                request = _COPY
            if request == _RESERVE:
                self._reserve(a, b, c)
            elif request != _WAIT and c:
                stream = self.stream
                copies = {_UPLOAD: stream.upload, _DOWNLOAD: stream.download, _COPY: stream.copy}
                copies[request](a, b, c)
            return self.wait() if request in (_WAIT, _DOWNLOAD) else 0
        except BaseException as error:
            self._failure = error
            return _FAULT

    def _send(self) -> None:
        if graph := self.graph():
            self._is_unchecked = self._checks
            self.stream.replay(graph)

    def _reserve(self, address: int, size: int, kept: int) -> None:
        slot = (ctypes.c_uint64 * 2).from_address(address)
        size = max(size, 2 * slot[1])  # so that a size that creeps up stays cheap
        memory = Memory(size)
        if kept:
            self.stream.copy(memory.address, slot[0], kept)
        self.stream.wait()  # before the old memory is freed
        self._memories[address], slot[:] = memory, [memory.address, size]

    def _clear_flag(self) -> None:
        zero = np.zeros(1, np.int64)
        self.stream.upload(self._flag.address, zero.ctypes.data, zero.nbytes)
        self._is_unchecked = False


def _graph_of(code: Code, queued: bytes) -> Graph:
    def launches() -> Iterator[tuple[Function, int, int, np.ndarray]]:
        words = np.frombuffer(queued, np.int64)
        while words.size:
            number, blocks, threads, count = words[:4].tolist()
            args, words = words[4 : 4 + count], words[4 + count :]
            if blocks > 0:
                yield code.launches[number], blocks, threads, args

    return Graph(launches())
