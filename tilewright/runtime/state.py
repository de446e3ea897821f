"""Defines `State`, which holds what a model keeps between runs."""

import contextlib
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.errors import TilewrightError, listed, nearest
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Manifest
from tilewright.runtime.caches import Caches
from tilewright.runtime.context import Context, Empty


class State:
    """Holds the tensors that a model keeps between runs. Get one from `Model.new_state`.

    One run uses a state at a time, and changes it only if it succeeds.
    """

    def __init__(self, manifest: Manifest, initial: Mapping[str, Any]) -> None:
        self._manifest, self._lock = manifest, threading.Lock()
        self._caches, arrays = Caches.empty(manifest), _checked(manifest, initial)
        carried = (info.name for info in manifest.carried if info.name in arrays)
        self._carried = {name: np.array(arrays[name], order="C") for name in carried}
        if any(arrays[info.name].size for info in manifest.caches if info.name in arrays):
            self._fill(arrays)

    @property
    def length(self) -> int:
        """Return how many rows have been appended. A state with no cache has none."""
        return self._caches.sizes.get(next(iter(self._manifest.lengths), ""), 0)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return a copy of each tensor by its input's name, as `new_state` accepts them."""
        with self._locked():
            return {name: array.copy() for name, array in self._views().items()}

    def copy(self) -> Self:
        """Return an independent state with the same contents."""
        with self._locked():
            return type(self)(self._manifest, self._views())

    def truncate(self, length: int) -> None:
        """Keep only the first `length` rows, as if the later ones had never been appended."""
        is_count = hasattr(length, "__index__") and not isinstance(length, bool)
        if not (is_count and 0 <= length <= self.length):
            raise TilewrightError(
                f"A state of {self.length} rows cannot be cut to {length!r}. "
                f"Give a number from 0 to {self.length}."
            )
        if length == 0:
            return self.reset()
        first, *others = self._manifest.lengths
        changing = [info.name for info in self._manifest.carried if not info.is_set_once]
        if length < self.length and (changing or others):
            raise TilewrightError(
                f"The state's {listed(changing or others)} cannot be taken back to an earlier row. "
                "Keep a copy() from that point instead."
            )
        with self._locked():
            sizes = {**self._caches.sizes, first: operator.index(length)}
            self._caches = replace(self._caches, sizes=sizes)
        return None

    def reset(self) -> None:
        """Empty the state, and free its memory."""
        with self._locked():
            self._caches, self._carried = Caches.empty(self._manifest), {}

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self._manifest, self.arrays())

    def __repr__(self) -> str:
        return f"State(length={self.length})"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise TilewrightError(
                "This state is in use by another thread. Give each thread a state of its own."
            )
        try:
            yield
        finally:
            self._lock.release()

    def _views(self) -> dict[str, np.ndarray]:
        return self._carried | self._caches.views(self._manifest)

    def _fill(self, arrays: Mapping[str, np.ndarray]) -> None:
        manifest = self._manifest
        names = [info.name for info in manifest.caches]
        given = feeds.by_position(names, {name: arrays[name] for name in names if name in arrays})
        shapes = [array.shape for array in given]
        ranges = manifest.dims | {name: [0, room] for name, room in manifest.lengths.items()}
        sizes = feeds.free_sizes(ranges, manifest.caches, shapes)
        self._caches = Caches.at(manifest, sizes)
        views = list(self._caches.views(manifest).values())
        feeds.require_shapes(manifest.caches, shapes, [view.shape for view in views])
        for view, array in zip(views, given, strict=True):
            view[...] = array


def _checked(manifest: Manifest, initial: Mapping[str, Any]) -> dict[str, np.ndarray]:
    infos = {info.name: info for info in manifest.state}
    for name in (name for name in initial if name not in infos):
        raise TilewrightError(
            f"The state has no {name!r}.{nearest(str(name), infos)} It has: {listed(infos)}."
        )
    return {name: feeds.typed(infos[name], value) for name, value in initial.items()}


def require_own(state: object, manifest: Manifest) -> State:
    if not isinstance(state, State):
        raise TilewrightError(f"{state!r:.40} is not a state. Get one from model.new_state().")
    own = state._manifest
    if own is not manifest and (own.state, own.lengths) != (manifest.state, manifest.lengths):
        raise TilewrightError("This state is of another model. Get one from model.new_state().")
    return state


def blank_arrays(manifest: Manifest, context: Context, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Return zeros for each tensor of a state. A dimension not in `sizes` gets its least size."""
    every = {name: sizes.get(name, low) for name, (low, _) in manifest.dims.items()}
    shapes = context.shapes_at(every)[len(manifest.fed) : len(manifest.inputs)]
    shapes += [
        tuple(n if isinstance(n, int) else every[n] for n in x.shape) for x in manifest.caches
    ]
    pairs = zip(manifest.state, shapes, strict=True)
    return {info.name: np.zeros(shape, numpy_type(info.dtype)) for info, shape in pairs}


def advance(
    state: State,
    context: Context,
    values: Sequence[Any],
    clocks: int | None,
    empty: Empty,
    keeps: bool = True,
) -> list[np.ndarray]:
    """Run a model on a state, and return its other outputs. Update the state only if `keeps`."""
    manifest = state._manifest
    with state._locked():
        caches, carried = state._caches, state._carried
        if len(carried) < len(manifest.carried) or len(caches.stores) < len(manifest.caches):
            shapes = [x.shape for x in map(feeds.typed, manifest.fed, values)]
            sizes = {name: low for name, (low, _) in manifest.dims.items()}
            sizes |= feeds.free_sizes(manifest.dims, manifest.fed, shapes) | dict(caches.sizes)
            blank = blank_arrays(manifest, context, sizes)
            carried = {info.name: blank[info.name] for info in manifest.carried} | carried
            caches = caches if caches.stores else Caches.at(manifest, sizes)
        given = [carried[info.name] for info in manifest.carried]
        outputs = context.run([*values, *given], clocks, empty, caches)
        count = len(outputs) - len(given)
        if keeps:
            state._carried = {
                info.name: old if info.is_set_once and not new.size else new
                for info, old, new in zip(manifest.carried, given, outputs[count:], strict=True)
            }
            state._caches = Caches({**caches.sizes, **context.lengths}, caches.stores, caches.slots)
    return outputs[:count]
