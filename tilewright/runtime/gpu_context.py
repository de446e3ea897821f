"""Runs a model that uses a GPU. Its inputs and outputs may be there or in the host's memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.context import Context, Empty
from tilewright.runtime.cuda import Event, current_device
from tilewright.runtime.dlpack import CudaTensor, imported, is_on_gpu
from tilewright.runtime.native import Library
from tilewright.runtime.queue import Queue, Resident

EmptyOnGpu = Callable[[tuple[int, ...], np.dtype[Any]], CudaTensor]


class GpuContext(Context):
    def __init__(
        self, artifact: Artifact, library: Library, threads: int, resident: Resident
    ) -> None:
        super().__init__(artifact, library, threads)
        gpu = artifact.manifest.gpu
        assert gpu is not None
        self._queue, self._direct = Queue(resident, gpu.slots, gpu.checks), set(gpu.direct)
        self._arguments[0][2 * gpu.queue_slot] = self._queue.address
        self._infer = self._queue.served(self._infer)
        self._empty: EmptyOnGpu | None = None
        self._callers: int | None = None

    def run_in_order(
        self, values: Sequence[Any], empty: EmptyOnGpu | None, stream: int | None
    ) -> list[Any]:
        """Run in the caller's stream, or else to the end. `empty` puts outputs on the GPU."""
        own, self._empty, self._callers = self._queue.stream, empty, stream
        with current_device():
            try:
                outputs: list[Any] = self.run(values, None, np.empty)
                if status := self._queue.check():
                    raise self._error(status)
                outputs = [self._uploaded(x, empty) for x in outputs] if empty else outputs
            except BaseException:
                own.wait()  # the caller may now free the tensors
                raise
            finally:
                self._empty = self._callers = None
            if stream is None:
                own.wait()
                return outputs
            (written := Event(own.handle)).hold_back(stream)
        for tensor in outputs if empty else ():
            tensor.written = written
        return outputs

    def _taken(self, values: Sequence[Any]) -> list[Any]:
        def take(position: int, value: Any) -> Any:
            info, own = self._manifest.inputs[position], self._queue.stream
            if not is_on_gpu(value):
                return feeds.dense(info, value)
            if (tensor := imported(info.name, value, own.handle)).dtype.name != info.dtype:
                raise TilewrightError(
                    f"The input {info.name!r} must be {info.dtype}, but is {tensor.dtype}. "
                    "Convert it."
                )
            if position in self._direct:
                return tensor
            array = np.empty(tensor.shape, tensor.dtype)
            with current_device():
                own.download(array.ctypes.data, tensor.address, array.nbytes)
            return array

        return [take(*each) for each in enumerate(values)]

    def _allocated(self, empty: Empty) -> list[Any]:
        first, on_gpu = len(self._manifest.inputs), self._empty or empty
        forms = enumerate(zip(self._expected, self._output_types, strict=True), first)
        return [(on_gpu if n in self._direct else empty)(*form) for n, form in forms]

    def _slots(self, tensors: Sequence[Any]) -> list[int]:
        self._follow_the_caller()
        self._queue.on_gpu = {x.address for x in tensors if isinstance(x, CudaTensor)}
        return [
            n
            for x in tensors
            for n in (x.address if isinstance(x, CudaTensor) else x.ctypes.data, x.nbytes)
        ]

    def _follow_the_caller(self) -> None:
        """Wait for the caller's stream, which may still use memory that it has just handed out."""
        if self._callers is not None:
            Event(self._callers).hold_back(self._queue.stream.handle)

    def _uploaded(self, output: np.ndarray | CudaTensor, empty: EmptyOnGpu) -> CudaTensor:
        if isinstance(output, CudaTensor):
            return output
        tensor = empty(output.shape, output.dtype)
        self._follow_the_caller()
        self._queue.stream.upload(tensor.address, output.ctypes.data, output.nbytes)
        return tensor
