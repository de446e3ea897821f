"""Runs a model that uses a GPU. Its inputs and outputs may be there or in the host's memory.

All work goes to the context's own stream. Given the caller's stream, a run waits for the work that
is already in that, and makes the later work wait for the run.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.context import Context
from tilewright.runtime.cuda import DEFAULT_STREAM, Event, Stream, current_device
from tilewright.runtime.dlpack import CudaTensor, imported, is_on_gpu
from tilewright.runtime.gpu_memory import OutputPool
from tilewright.runtime.native import Library
from tilewright.runtime.outputs import Empty
from tilewright.runtime.queue import Queue, Resident

EmptyOnGpu = Callable[[tuple[int, ...], np.dtype[Any]], CudaTensor]
_Unfinished = deque[tuple[Event, list[CudaTensor]]]  # each run's end, and the inputs it borrowed


class GpuContext(Context):
    def __init__(
        self, artifact: Artifact, library: Library, threads: int, resident: Resident
    ) -> None:
        super().__init__(artifact, library, threads)
        gpu = artifact.manifest.gpu
        assert gpu is not None
        self._queue, self._direct = Queue(resident, gpu.slots, gpu.checks), set(gpu.direct)
        self._slots[2 * gpu.queue_slot] = self._queue.address
        self._infer = self._queue.served(self._infer)
        self._stream = self._queue.stream
        self._outputs = OutputPool(self._stream, len(artifact.manifest.outputs))
        # Another library would hand out an input's memory again as soon as we let go of it.
        self._unfinished = _Unfinished()
        weakref.finalize(self, _finish, self._stream, self._unfinished).atexit = False
        # These describe the run in progress.
        self._empty: EmptyOnGpu | None = None
        self._caller: int | None = None
        self._borrowed: list[CudaTensor] = []

    def run_in_order(
        self, values: Sequence[Any], into: str | EmptyOnGpu, stream: int | None
    ) -> list[Any]:
        """Run in the order of `stream`, or to the end if that is `None`.

        `into` is the outputs' device, or a function that allocates them on the GPU.
        """
        caller = self._caller = DEFAULT_STREAM if stream == 0 else stream
        on_device = {"cpu": None, "cuda": partial(self._outputs.empty, caller)}
        empty = self._empty = on_device[into] if isinstance(into, str) else into
        borrowed = self._borrowed
        with current_device():
            try:
                outputs: list[Any] = self.run(values, None, None)
                if status := self._queue.check():
                    raise self._error(status)
                outputs = [self._uploaded(x, empty) for x in outputs] if empty else outputs
            except BaseException:
                self._stream.wait()  # the caller may now free the tensors
                raise
            finally:
                self._empty, self._caller, self._borrowed = None, None, []
            if caller is None:
                self._stream.wait()
                return outputs
            (end := Event(self._stream.handle)).hold_back(caller)
        self._unfinished.append((end, borrowed))
        for tensor in outputs if empty else ():
            tensor.written = end
            tensor.readers.add(caller)
        return outputs

    def _taken(self, values: Sequence[Any]) -> list[Any]:
        with current_device():
            while self._unfinished and self._unfinished[0][0].has_happened():
                self._unfinished.popleft()
            return super()._taken(values)

    def _input(self, position: int, value: Any) -> Any:
        info = self.manifest.inputs[position]
        if not is_on_gpu(value):
            return feeds.dense(info, value)
        if (tensor := self._viewed(info.name, value)).dtype.name != info.dtype:
            raise TilewrightError(
                f"The input {info.name!r} must be {info.dtype}, but is {tensor.dtype}. Convert it."
            )
        if position in self._direct:
            return tensor
        array = np.empty(tensor.shape, tensor.dtype)
        self._follow_the_caller()
        self._stream.download(array.ctypes.data, tensor.address, array.nbytes)
        return array

    def _viewed(self, name: str, value: Any) -> CudaTensor:
        """Return an input that the run may read after it has been written, and until its end."""
        if not isinstance(value, CudaTensor):
            tensor = imported(name, value, self._stream.handle)
            self._borrowed += [tensor] if self._caller else []
            return tensor
        if value.written:
            value.written.hold_back(self._stream.handle)
        if self._caller:  # which will wait for this run
            value.readers.add(self._caller)
        return value

    def _allocated(self, empty: Empty, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        first, on_gpu = len(self.manifest.inputs), self._empty or empty
        forms = enumerate(zip(shapes, self._output_types, strict=True), first)
        return [(on_gpu if n in self._direct else empty)(*form) for n, form in forms]

    def _addresses(self, tensors: Sequence[Any]) -> list[int]:
        self._follow_the_caller()
        self._queue.on_gpu = {x.address for x in tensors if isinstance(x, CudaTensor)}
        return [x.address if isinstance(x, CudaTensor) else x.ctypes.data for x in tensors]

    def _follow_the_caller(self) -> None:
        """Wait for the caller's stream, which may still write inputs or use the outputs' memory."""
        if self._caller:
            Event(self._caller).hold_back(self._stream.handle)

    def _uploaded(self, output: np.ndarray | CudaTensor, empty: EmptyOnGpu) -> CudaTensor:
        if isinstance(output, CudaTensor):
            return output
        tensor = empty(output.shape, output.dtype)
        self._follow_the_caller()
        self._stream.upload(tensor.address, output.ctypes.data, output.nbytes)
        return tensor


def _finish(stream: Stream, unfinished: _Unfinished) -> None:
    """Wait for a dropped context's runs, before the memory that they use is let go."""
    if unfinished:
        with contextlib.suppress(TilewrightError), current_device():  # it fails after a fault
            stream.wait()
