"""`Model`: a built model that can be run and saved."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from tilewright.errors import TilewrightError, listed
from tilewright.files import PathLike
from tilewright.runtime.artifact import Artifact, Manifest, TensorInfo, read_artifact
from tilewright.runtime.context import EXPORTS, Context
from tilewright.runtime.feeds import by_position
from tilewright.runtime.native import Library
from tilewright.runtime.queue import Resident
from tilewright.target import missing_on_host, resolve_threads


class Model:
    """Made by `build` or `load`. It may be run from several threads at once, and after a fork."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._artifact, self._manifest = artifact, artifact.manifest
        self._threads = resolve_threads(self._manifest.threads if threads is None else threads)
        self._idle: list[Context] = []
        self._names = [info.name for info in self._manifest.inputs]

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
        return self._run(by_position(self._names, feeds))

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
        return Library(self._artifact.objects, EXPORTS)

    @cached_property
    def _resident(self) -> Resident | None:
        if (gpu := self._manifest.gpu) is None:
            return None
        weights = self._artifact.weights[gpu.weights_at : self._manifest.weight_bytes]
        return Resident(gpu.target, gpu.code, weights)

    def _run(self, values: Sequence[Any], clocks: int | None = None) -> list[np.ndarray]:
        if len(values) != len(self._names):
            raise TilewrightError(
                f"The model got {len(values)} inputs. It takes, in order: {listed(self._names)}."
            )
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self._artifact, self._library, self._threads, self._resident)
        try:
            return context.run(values, clocks)
        finally:
            self._idle.append(context)


def load(path: PathLike, *, threads: int | None = None) -> Model:
    """Open a `.tw` file. It holds native code, so trust it as you would a shared library."""
    model = Model(read_artifact(path), threads)
    # A build for another machine fails here, not at the first run.
    _ = model._library, model._resident
    return model


def profile(model: Model, inputs: Sequence[Any]) -> np.ndarray:
    """The seconds that each kernel call takes within one run."""
    clocks = np.zeros(len(model._manifest.calls) + 1, np.int64)
    model._run(inputs, clocks.ctypes.data)
    return clocks[1:] * 1e-9


def shapes_at(model: Model, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    """Of the inputs and then the outputs, for these sizes of the free dimensions."""
    context = Context(model._artifact, model._library, model.threads)
    return context.shapes_at([sizes[name] for name in model._manifest.dims])


def manifest_of(model: Model) -> Manifest:
    return model._manifest


def artifact_of(model: Model) -> Artifact:
    return model._artifact
