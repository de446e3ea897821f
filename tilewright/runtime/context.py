"""Defines `Context`, the working memory of one run. Runs that overlap each have their own."""

import ctypes
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.errors import TilewrightError
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.native import INT32, INT64, POINTER, POOL_FUNCTIONS, Library, Signatures
from tilewright.runtime.pools import pool_registry

Empty = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray]  # makes a dense output array
# In an error's text, this and a number stand for the size at that position of the run's `dims`.
SIZE_MARK = "\x1a"
_free = ctypes.CFUNCTYPE(None, POINTER)(("free", ctypes.CDLL(None)))


class Held(NamedTuple):
    """Describes the caches that a state holds, which a run uses where they lie."""

    sizes: Mapping[str, int]
    slots: Sequence[int]
    is_used: bool  # whether the state has had a run, and so has a say in the inputs' sizes


_NO_STATE = Held({}, (), False)


def exports(suffix: str) -> Signatures:
    return {
        **POOL_FUNCTIONS,
        f"tw_infer{suffix}": (INT32, *[POINTER] * 6),
        f"tw_shapes{suffix}": (None, POINTER, POINTER),
        "tw_release": (None, POINTER, INT64),
    }


class Context:
    def __init__(self, artifact: Artifact, library: Library, threads: int) -> None:
        manifest = self.manifest = artifact.manifest
        self._library, self._pools = library, pool_registry(library, threads)
        self._ends = [*manifest.inputs, *manifest.outputs]
        self._output_types = [numpy_type(info.dtype) for info in manifest.outputs]
        slots = (INT64 * (2 * manifest.slots))()
        self._infer = library[f"tw_infer{manifest.suffix}"]
        self._tensors: Any = (
            INT64 * (2 * (len(self._ends) + len(manifest.caches) + len(manifest.shared)))
        )()
        self._dims: Any = (INT64 * (len(manifest.dims) + len(manifest.found)))()
        self._arguments = slots, self._tensors, self._dims, artifact.weights.ctypes.data
        ranks = [*(len(info.shape) for info in self._ends), len(manifest.lengths)]
        self._find_shapes = library[f"tw_shapes{manifest.suffix}"]
        self._found_shapes: Any = (INT64 * sum(ranks))()
        self._parts = list(starmap(slice, pairwise(accumulate(ranks, initial=0))))
        self._least = manifest.least_sizes
        # What follows from the inputs' shapes is kept for as long as they stay the same.
        self._given: object = None
        self._sizes: list[int] = []
        self._expected: list[tuple[int, ...]] = []
        self.lengths: dict[str, int] = {}  # of the caches, after the run
        finalizer = weakref.finalize(self, _release, library, slots, manifest.slots)
        finalizer.atexit = False  # a daemon thread may still be running the model then

    def run(
        self, values: Sequence[Any], clocks: int | None, empty: Empty, held: Held = _NO_STATE
    ) -> list[np.ndarray]:
        """Run the model. An input that this run does not read may be None."""
        manifest, first = self.manifest, len(self.manifest.inputs)
        inputs = self._taken(values)
        shapes = [None if array is None else array.shape for array in inputs]
        if (given := (shapes, held.sizes)) != self._given:
            self._plan(shapes, held)
            self._given = given
        outputs = self._allocated(empty)
        self._dims[:] = self._sizes
        self._tensors[:] = [*self._slots(inputs + outputs), *held.slots]
        for n in manifest.unforeseen:
            self._tensors[2 * (first + n) : 2 * (first + n + 1)] = 0, 0
        pool = self._pools.take()
        try:
            if status := self._infer(pool.address, *self._arguments, clocks):
                raise self._error(status)
            for n in manifest.unforeseen:
                outputs[n] = empty(self._shapes()[first + n], outputs[n].dtype)
                source = self._tensors[2 * (first + n)]
                ctypes.memmove(outputs[n].ctypes.data, source, outputs[n].nbytes)
        finally:
            self._pools.give_back(pool)
            for n in manifest.unforeseen:
                _free(self._tensors[2 * (first + n)])
        return outputs

    @property
    def sizes(self) -> list[int]:
        """Return the last run's free dimensions, in steps, and then the sizes that it found."""
        return list(self._dims)

    def shapes_at(self, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        """Return the inputs' and then the outputs' shapes, given the free dimensions' sizes."""
        self._dims[:] = self._counted(sizes)
        return self._shapes()[:-1]

    def lengths_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        self._dims[:] = self._counted(sizes)
        return self._shapes()[-1]

    def _counted(self, sizes: Mapping[str, int]) -> list[int]:
        """Return the sizes as the entry point takes them: in steps, then those that runs find."""
        manifest = self.manifest
        for name, step in manifest.steps.items():
            if sizes[name] % step:
                raise TilewrightError(
                    f"{name!r} is {sizes[name]}, and the model was built for multiples of {step}. "
                    "Pad or resize the input, or build with another step in --dim."
                )
        return [*(sizes[n] // manifest.steps.get(n, 1) for n in manifest.dims), *manifest.found]

    def _taken(self, values: Sequence[Any]) -> list[Any]:
        return [
            None if x is None and self.manifest.merged else feeds.dense(info, x)
            for info, x in zip(self.manifest.inputs, values, strict=True)
        ]

    def _allocated(self, empty: Empty) -> list[Any]:
        return list(map(empty, self._expected, self._output_types))

    def _slots(self, tensors: Sequence[Any]) -> list[int]:
        return [n for x in tensors for n in ((0, 0) if x is None else (x.ctypes.data, x.nbytes))]

    def _error(self, status: int) -> TilewrightError:
        sizes = {f"{SIZE_MARK}{n}": str(size) for n, size in enumerate(self._dims)}
        text = self.manifest.errors[status - 1]
        return TilewrightError(re.sub(rf"{SIZE_MARK}\d+", lambda m: sizes.get(m[0], "?"), text))

    def _shapes(self) -> list[tuple[int, ...]]:
        """Return the inputs' and the outputs' shapes, and last the caches' next lengths."""
        self._find_shapes(self._dims, self._found_shapes)
        sizes = self._found_shapes[:]
        return [tuple(sizes[part]) for part in self._parts]

    def _plan(self, given: feeds.Shapes, held: Held) -> None:
        manifest = self.manifest
        sizes = {
            **self._least,
            **feeds.free_sizes(manifest.dims, manifest.inputs, given),
            **held.sizes,
        }
        feeds.require_room(manifest, sizes)
        self._dims[:] = planned = self._counted(sizes)
        *shapes, lengths = self._shapes()
        feeds.require_shapes(manifest.inputs, given, shapes, held.is_used)
        self._sizes, self._expected = planned, shapes[len(given) :]
        self.lengths = dict(zip(manifest.lengths, lengths, strict=True))
        for n in manifest.unforeseen:
            self._expected[n] = (0,)


def _release(library: Library, slots: object, count: int) -> None:
    library["tw_release"](slots, count)
