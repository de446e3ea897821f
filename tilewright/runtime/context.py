"""All that one run changes. Runs that overlap each have a context of their own."""

import ctypes
import weakref
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from tilewright.dtypes import numpy_type
from tilewright.errors import TilewrightError
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.crew import crew_of
from tilewright.runtime.native import INT32, INT64, POINTER, POOL_FUNCTIONS, Library, Signatures
from tilewright.runtime.queue import Queue, Resident

EXPORTS: Signatures = {
    **POOL_FUNCTIONS,
    "tw_infer": (INT32, *[POINTER] * 6),
    "tw_shapes": (None, POINTER, POINTER),
    "tw_release": (None, POINTER, INT64),
}
_free = ctypes.CFUNCTYPE(None, POINTER)(("free", ctypes.CDLL(None)))


class Context:
    def __init__(
        self, artifact: Artifact, library: Library, threads: int, resident: Resident | None = None
    ) -> None:
        manifest = self._manifest = artifact.manifest
        self._library, self._crew = library, crew_of(library, threads)
        self._ends = [*manifest.inputs, *manifest.outputs]
        self._input_types, self._output_types = (
            [numpy_type(info.dtype) for info in infos]
            for infos in (manifest.inputs, manifest.outputs)
        )
        slots = (INT64 * (2 * manifest.slots))()
        self._infer = library["tw_infer"]
        if resident and (gpu := manifest.gpu):
            queue = Queue(resident, gpu.slots, gpu.checks)
            slots[2 * gpu.queue_slot], self._infer = queue.address, queue.served(self._infer)
        self._tensors: Any = (INT64 * (2 * len(self._ends)))()
        self._dims: Any = (INT64 * (len(manifest.dims) + len(manifest.found)))()
        self._arguments = slots, self._tensors, self._dims, artifact.weights.ctypes.data
        # What follows from the inputs' shapes is kept for as long as they stay the same.
        self._given: list[tuple[int, ...]] | None = None
        self._sizes: list[int] = []
        self._expected: list[tuple[int, ...]] = []
        finalizer = weakref.finalize(self, _release, library, slots, manifest.slots)
        finalizer.atexit = False  # a daemon thread may still be running the model then

    def run(self, values: Sequence[object], clocks: int | None) -> list[np.ndarray]:
        manifest, first = self._manifest, len(self._input_types)
        inputs = list(map(feeds.dense, manifest.inputs, self._input_types, values))
        if (given := [array.shape for array in inputs]) != self._given:
            self._plan(given)
        outputs = list(map(np.empty, self._expected, self._output_types))
        self._dims[:] = self._sizes
        self._tensors[:] = [n for a in inputs + outputs for n in (a.ctypes.data, a.nbytes)]
        for n in manifest.unforeseen:
            self._tensors[2 * (first + n) : 2 * (first + n + 1)] = 0, 0
        pool = self._crew.take()
        try:
            if status := self._infer(pool.address, *self._arguments, clocks):
                raise TilewrightError(manifest.errors[status - 1])
            for n in manifest.unforeseen:
                outputs[n] = np.empty(self._shapes()[first + n], outputs[n].dtype)
                source = self._tensors[2 * (first + n)]
                ctypes.memmove(outputs[n].ctypes.data, source, outputs[n].nbytes)
        finally:
            self._crew.give_back(pool)
            for n in manifest.unforeseen:
                _free(self._tensors[2 * (first + n)])
        return outputs

    def shapes_at(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """Of the inputs and then the outputs, for these sizes of the free dimensions."""
        self._dims[:] = [*sizes, *self._manifest.found]
        return self._shapes()

    def _shapes(self) -> list[tuple[int, ...]]:
        sizes = (INT64 * sum(len(info.shape) for info in self._ends))()
        self._library["tw_shapes"](self._dims, sizes)
        each = iter(sizes)
        return [tuple(islice(each, len(info.shape))) for info in self._ends]

    def _plan(self, given: list[tuple[int, ...]]) -> None:
        shapes = self.shapes_at(feeds.free_sizes(self._manifest, given))
        feeds.require_shapes(self._manifest.inputs, given, shapes)
        self._given, self._sizes, self._expected = given, list(self._dims), shapes[len(given) :]
        for n in self._manifest.unforeseen:
            self._expected[n] = (0,)


def _release(library: Library, slots: object, count: int) -> None:
    library["tw_release"](slots, count)
