"""Defines `Context`, the working memory of one run. Runs that overlap each have their own."""

import ctypes
import math
import re
import weakref
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.errors import TilewrightError
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.native import (
    INT32,
    INT64,
    POINTER,
    POOL_FUNCTIONS,
    Library,
    Signatures,
    addresses,
)
from tilewright.runtime.outputs import LARGE, Empty, HostOutputs, UnforeseenOutput
from tilewright.runtime.pools import pool_registry

# In an error's text, this and a number stand for the size at that position of the run's `dims`.
SIZE_MARK = "\x1a"
_SLOT = INT64 * 2  # an address and a capacity
_MOST_PLANS = 256  # that a context remembers


class Held(NamedTuple):
    """Describes the caches that a state holds, which a run uses where they lie."""

    sizes: Mapping[str, int]
    slots: Sequence[int]
    is_used: bool  # whether the state has had a run, and so has a say in the inputs' sizes


_NO_STATE = Held({}, (), False)


class _Plan(NamedTuple):
    """Holds all that follows from the shapes of a run's inputs, once they have been checked."""

    dims: list[int]
    nbytes: list[int]  # of the inputs and then the outputs
    shapes: list[tuple[int, ...]]  # of the outputs
    lengths: dict[str, int]
    empty: Empty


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
        self._input_types = [numpy_type(info.dtype) for info in manifest.inputs]
        self._output_types = [numpy_type(info.dtype) for info in manifest.outputs]
        self._slots = slots = (INT64 * (2 * manifest.slots))()
        self._infer = library[f"tw_infer{manifest.suffix}"]
        self._tensors: Any = (
            INT64 * (2 * (len(self._ends) + len(manifest.caches) + len(manifest.shared)))
        )()
        self._dims: Any = (INT64 * (len(manifest.dims) + len(manifest.found)))()
        self._end_addresses, self._end_sizes = (slice(n, 2 * len(self._ends), 2) for n in (0, 1))
        # A call converts integers sooner than it does arrays.
        arrays = slots, self._tensors, self._dims
        self._arguments = *map(ctypes.addressof, arrays), artifact.weights.ctypes.data
        ranks = [*(len(info.shape) for info in self._ends), len(manifest.lengths)]
        self._find_shapes = library[f"tw_shapes{manifest.suffix}"]
        self._found_shapes: Any = (INT64 * sum(ranks))()
        self._parts = list(starmap(slice, pairwise(accumulate(ranks, initial=0))))
        self._least = manifest.least_sizes
        self._host_outputs = HostOutputs(len(manifest.outputs))
        self._unforeseen = {
            n: UnforeseenOutput(_SLOT.from_buffer(self._tensors, 16 * (len(manifest.inputs) + n)))
            for n in manifest.unforeseen
        }
        self._plans: dict[object, _Plan] = {}  # by the inputs' shapes and the state's sizes
        self.lengths: dict[str, int] = {}  # of the caches, after the run
        finalizer = weakref.finalize(self, _release, library, slots, manifest.slots)
        finalizer.atexit = False  # a daemon thread may still be running the model then

    def run(
        self, values: Sequence[Any], clocks: int | None, empty: Empty | None, held: Held = _NO_STATE
    ) -> list[np.ndarray]:
        """Run the model. An input that this run does not read may be None.

        If `empty` is given, it allocates the outputs.
        """
        inputs = self._taken(values)
        shapes = tuple([None if array is None else array.shape for array in inputs])
        key = (shapes, *held.sizes.items()) if held.sizes else shapes
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(shapes, held)
        tensors, unforeseen, first = self._tensors, self._unforeseen, len(inputs)
        self._dims[:], tensors[self._end_sizes], output_shapes, self.lengths, own_empty = plan
        outputs = self._allocated(empty or own_empty, output_shapes)
        tensors[self._end_addresses] = self._addresses(inputs + outputs)
        if held.slots:
            tensors[2 * len(self._ends) :] = held.slots
        for output in unforeseen.values():
            output.lend()
        pool = self._pools.take()
        try:
            status = self._infer(pool.address, *self._arguments, clocks)
        finally:
            self._pools.give_back(pool)
            for output in unforeseen.values():
                output.take_back()
        if status:
            raise self._error(status)
        if unforeseen:
            found = self._shapes()[first:]
            for n, output in unforeseen.items():
                outputs[n] = output.result(found[n], outputs[n].dtype, empty)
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
        """Return the inputs as arrays that native code can read. Most are such arrays already."""
        types, ndarray = self._input_types, np.ndarray
        return [
            x
            if type(x) is ndarray and x.dtype == types[n] and x.flags.c_contiguous
            else self._input(n, x)
            for n, x in enumerate(values)
        ]

    def _input(self, position: int, value: Any) -> Any:
        if value is None and self.manifest.merged:
            return None
        return feeds.dense(self.manifest.inputs[position], value)

    def _allocated(self, empty: Empty, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        return list(map(empty, shapes, self._output_types))

    def _addresses(self, tensors: Sequence[Any]) -> list[int]:
        return addresses(tensors)

    def _error(self, status: int) -> TilewrightError:
        sizes = {f"{SIZE_MARK}{n}": str(size) for n, size in enumerate(self._dims)}
        text = self.manifest.errors[status - 1]
        return TilewrightError(re.sub(rf"{SIZE_MARK}\d+", lambda m: sizes.get(m[0], "?"), text))

    def _shapes(self) -> list[tuple[int, ...]]:
        """Return the inputs' and the outputs' shapes, and last the caches' next lengths."""
        self._find_shapes(self._dims, self._found_shapes)
        sizes = self._found_shapes[:]
        return [tuple(sizes[part]) for part in self._parts]

    def _plan(self, given: feeds.Shapes, held: Held) -> _Plan:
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
        outputs = shapes[len(given) :]
        for n in manifest.unforeseen:
            outputs[n] = (0,)
        forms = zip((*given, *outputs), self._input_types + self._output_types, strict=True)
        nbytes = [0 if x is None else math.prod(x) * dtype.itemsize for x, dtype in forms]
        named = dict(zip(manifest.lengths, lengths, strict=True))
        is_large = max(nbytes[len(given) :], default=0) >= LARGE
        empty = self._host_outputs.empty if is_large else np.empty
        return _Plan(planned, nbytes, outputs, named, empty)


def _release(library: Library, slots: object, count: int) -> None:
    library["tw_release"](slots, count)
