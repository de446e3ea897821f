"""Recycles the GPU memory of outputs, because the driver's own free waits for every stream.

Streams may still be reading an output when its last reference is dropped. Its memory then serves
only a run that can wait for all of them. A stream that another library named earlier may have been
destroyed since, so a run can wait only for its caller's stream and for the default one.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.runtime.cuda import DEFAULT_STREAM, PER_THREAD_STREAM, Event, Memory, Stream
from tilewright.runtime.dlpack import CudaTensor

_RUNS_KEPT = 4  # the outputs of this many runs may lie idle
_Idle = deque[tuple[Memory, set[int]]]  # each with the streams that may be reading it


class OutputPool:
    def __init__(self, writer: Stream, outputs: int) -> None:
        self._writer, self._idle = writer, _Idle(maxlen=_RUNS_KEPT * outputs)

    def empty(self, caller: int | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> CudaTensor:
        """Return a tensor that the writer's later work may fill. `caller` is the run's stream."""
        size = max(math.prod(shape) * dtype.itemsize, 1)
        memory = self._recycled(size, caller) or self._allocated(size)
        tensor = CudaTensor(shape, dtype, memory.address, memory)
        finalizer = weakref.finalize(
            tensor, _give_back, weakref.ref(self._idle), memory, tensor.readers
        )
        finalizer.atexit = False
        return tensor

    def _recycled(self, size: int, caller: int | None) -> Memory | None:
        alive = {DEFAULT_STREAM, caller} - {PER_THREAD_STREAM}
        for _ in range(len(self._idle)):  # no iterator, since any thread may add to it meanwhile
            memory, readers = self._idle.popleft()
            if size <= memory.size <= 2 * size and readers <= alive:
                for reader in readers:
                    Event(reader).hold_back(self._writer.handle)
                return memory
            self._idle.append((memory, readers))
        return None

    def _allocated(self, size: int) -> Memory:
        try:
            return Memory(size + size // 8)  # so that a size that creeps up stays cheap
        except TilewrightError:
            self._idle.clear()
            return Memory(size)


def _give_back(pool: weakref.ref[_Idle], memory: Memory, readers: set[int]) -> None:
    if (idle := pool()) is not None:
        idle.append((memory, readers))
