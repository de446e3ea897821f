"""`Model`: a built model that can be run and saved."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.files import PathLike
from tilewright.runtime import feeds as checks
from tilewright.runtime.artifact import Artifact, Manifest, TensorInfo, read_artifact
from tilewright.runtime.native import INT32, POINTER, POOL_FUNCTIONS, Library, Pool, allocate
from tilewright.target import missing_on_host, resolve_threads

_EXPORTS = {
    **POOL_FUNCTIONS,
    "tw_run": (INT32, *[POINTER] * 7),
    "tw_shapes": (None, POINTER, POINTER),
}


class _Context:
    """All that one run changes. Runs that overlap each have their own."""

    def __init__(self, artifact: Artifact, library: Library, threads: int) -> None:
        manifest = artifact.manifest
        self.pool = Pool(library, threads)
        scratch = max((shared + own * threads for shared, own in manifest.scratch), default=0)
        self.memory = allocate(manifest.arena_bytes + scratch)
        arena = self.memory.ctypes.data
        self.regions = artifact.weights.ctypes.data, arena, arena + manifest.arena_bytes


class Model:
    """Made by `build` or `load`. It may be run from several threads at once, and after a fork."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._artifact, self._manifest = artifact, artifact.manifest
        self._threads = resolve_threads(self._manifest.threads if threads is None else threads)
        self._idle: list[_Context] = []

    @property
    def inputs(self) -> list[TensorInfo]:
        """The `name`, `dtype` and `shape` of each input."""
        return list(self._manifest.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._manifest.outputs)

    @property
    def threads(self) -> int:
        return self._threads

    def run(self, feeds: Mapping[str, Any]) -> list[np.ndarray]:
        """The outputs, in the graph's order, for inputs given by name."""
        return self._run(checks.by_position(self._manifest, feeds))

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        return self._run(inputs)

    def save(self, path: PathLike) -> None:
        self._artifact.save(path)

    def close(self) -> None:
        """Give back the threads and working memory now. A later run takes them again."""
        self._idle.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _library(self) -> Library:
        manifest = self._manifest
        if missing := missing_on_host(manifest.arch, tuple(manifest.features)):
            raise TilewrightError(
                f"The model was built for {manifest.cpu} ({manifest.arch}), and this CPU lacks "
                f"{', '.join(missing)}. Build it with --target host."
            )
        return Library(self._artifact.code, _EXPORTS)

    def _run(self, values: Sequence[Any], clocks: np.ndarray | None = None) -> list[np.ndarray]:
        inputs, sizes = checks.check(self._manifest, values)
        dims = (ctypes.c_int64 * len(sizes))(*sizes)
        outputs = self._new_outputs(dims)
        addresses = [array.ctypes.data for array in inputs + outputs]
        tensors = (POINTER * len(addresses))(*addresses)
        context = self._take_context()
        try:
            stamps = None if clocks is None else clocks.ctypes.data
            status = self._library["tw_run"](
                context.pool.address, tensors, dims, *context.regions, stamps
            )
        finally:
            self._idle.append(context)
        if status:
            raise TilewrightError(
                f"An index is out of range {self._manifest.checks[str(status - 1)]}. "
                "Check the indices, such as token ids, among the inputs."
            )
        return outputs

    def _new_outputs(self, dims: ctypes.Array[ctypes.c_int64]) -> list[np.ndarray]:
        infos = self._manifest.outputs
        sizes = (ctypes.c_int64 * sum(len(info.shape) for info in infos))()
        self._library["tw_shapes"](dims, sizes)
        each = iter(sizes)
        return [np.empty([next(each) for _ in info.shape], info.dtype) for info in infos]

    def _take_context(self) -> _Context:
        try:
            while (context := self._idle.pop()).pool.process != os.getpid():
                pass
        except IndexError:
            return _Context(self._artifact, self._library, self._threads)
        return context


def load(path: PathLike, *, threads: int | None = None) -> Model:
    """Open a `.tw` file. It holds native code, so trust it as you would a shared library."""
    model = Model(read_artifact(path), threads)
    _ = model._library  # a build for another CPU fails here, not at the first run
    return model


def profile(model: Model, inputs: Sequence[Any]) -> np.ndarray:
    """The seconds that each kernel call takes within one run."""
    clocks = np.zeros((len(model._manifest.calls) + 1, 2), np.int64)
    model._run(inputs, clocks)
    return np.asarray(np.diff(clocks, axis=0) @ [1, 1e-9])


def manifest_of(model: Model) -> Manifest:
    return model._manifest
