"""Defines `State`, which holds what a model keeps between runs."""

import contextlib
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.errors import TilewrightError, listed
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Manifest, StateInfo
from tilewright.runtime.caches import Caches, shape_at
from tilewright.runtime.context import Context, Held
from tilewright.runtime.merged import Shared, needed_inputs, sources_in
from tilewright.runtime.outputs import Empty
from tilewright.runtime.state_checks import checked_arrays, checked_rows, is_count


class State:
    """Holds the tensors that a model keeps between runs. Get one from `Model.new_state`.

    One run uses a state at a time, and changes it only if it succeeds.
    """

    def __init__(self, manifest: Manifest, initial: Mapping[str, Any]) -> None:
        self._manifest, self._lock = manifest, threading.Lock()
        self._caches, self._shared = Caches.empty(manifest), Shared()
        arrays = checked_arrays(manifest, initial)
        carried = (info.name for info in manifest.carried if info.name in arrays)
        # Runs and selections replace these arrays, and never write to them.
        self._carried = {name: np.array(arrays[name], order="C") for name in carried}
        if any(arrays[info.name].size for info in manifest.caches if info.name in arrays):
            self._fill(arrays)

    @property
    def length(self) -> int:
        """Return how many rows have been appended. A state with no cache has none."""
        return self._caches.sizes.get(next(iter(self._manifest.lengths), ""), 0)

    @property
    def lengths(self) -> list[int]:
        """Return each item's own number of rows, which leaves out its padding."""
        own = self._caches.lengths(next(iter(self._manifest.lengths), ""), self.length)
        return list(map(int, np.broadcast_to(own, self._items())))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return a copy of each tensor by its input's name, as `new_state` accepts them."""
        with self._locked():
            arrays = self._arrays()
        return {x.name: arrays[x.name] for x in self._manifest.state if x.name in arrays}

    def copy(self) -> Self:
        """Return an independent state with the same contents."""
        other = type(self)(self._manifest, {})
        with self._locked():
            other._caches, other._shared = self._caches.copy(self._manifest), self._shared
            other._carried = self._carried
        return other

    def select(self, rows: Sequence[int] | np.ndarray) -> None:
        """Make item `i` of the batch continue item `rows[i]`. The batch may grow or shrink.

        With no rows, the state is reset.
        """
        manifest = self._manifest
        with self._locked():
            numbers = checked_rows(manifest, rows, items := self._items())
            if not numbers:
                self._clear()
            elif numbers != list(range(items)):
                chosen, carried = np.array(numbers), dict(self._carried)
                for info in manifest.carried:
                    if info.name in carried and info.batch_axis is not None:
                        carried[info.name] = carried[info.name].take(chosen, info.batch_axis)
                if self._caches.stacks:
                    self._caches = self._caches.selected(manifest, chosen, items)
                self._carried = carried

    def truncate(self, length: int) -> None:
        """Keep only the first `length` rows, as if the later ones had never been appended."""
        if not (is_count(length) and 0 <= length <= self.length):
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
            self._caches = self._caches.truncated(first, operator.index(length))
        return None

    def reset(self) -> None:
        """Empty the state, and free its memory."""
        with self._locked():
            self._clear()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._locked():
            return State, (self._manifest, self._arrays())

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

    def _move_to(self, manifest: Manifest) -> None:
        """Lay the state out for another build of its model, as with other ranges or a later one."""
        both = self._manifest, manifest
        forms = [{x.name: (x.dtype, len(x.shape)) for x in each.state} for each in both]
        known, other = {info.name for info in (*manifest.state, *manifest.caches)}, None
        with self._locked():
            if forms[0] == forms[1]:
                with contextlib.suppress(TilewrightError):
                    other = State(manifest, {k: x for k, x in self._arrays().items() if k in known})
            if other is None:
                raise TilewrightError(
                    "This state is of another model. Get one from model.new_state()."
                )
            vars(self).update(vars(other), _lock=self._lock)

    def _clear(self) -> None:
        self._caches, self._shared, self._carried = Caches.empty(self._manifest), Shared(), {}

    def _items(self) -> int:
        """Return the size of the batch, which is 0 until a run or an array has told it."""
        for info in self._manifest.carried:
            if info.name in self._carried and info.batch_axis is not None:
                return int(self._carried[info.name].shape[info.batch_axis])
        if not (self._caches.stacks or self._carried):
            return 0
        batch = self._manifest.batch or 1
        return self._caches.sizes.get(batch, 0) if isinstance(batch, str) else batch

    def _arrays(self) -> dict[str, np.ndarray]:
        """Return copies of the tensors, with the items' lengths and without their sources."""
        manifest, views = self._manifest, self._carried | self._caches.views(self._manifest)
        arrays = {name: array.copy() for name, array in views.items()}
        for info in (info for info in manifest.caches if info.is_scattered and info.name in arrays):
            rows = np.moveaxis(arrays[info.name], info.axis, 0)
            for item, own in enumerate(self._caches.lengths(str(info.shape[info.axis]), len(rows))):
                rows[own:, item] = 0
        return arrays | self._shared.by_item(manifest, arrays.pop(_sources(manifest), None))

    def _fill(self, arrays: Mapping[str, np.ndarray]) -> None:
        manifest = self._manifest
        infos: list[StateInfo] = [x for x in manifest.state if x not in manifest.carried]
        infos += [info for info in manifest.caches if info.role and info.name in arrays]
        names = [info.name for info in infos]
        given = feeds.by_position(names, {name: arrays[name] for name in names if name in arrays})
        shapes = [array.shape for array in given]
        ranges = manifest.dims | {name: [0, room] for name, room in manifest.lengths.items()}
        sizes = feeds.free_sizes(ranges, infos, shapes)
        feeds.require_shapes(infos, shapes, [shape_at(info, sizes) for info in infos])
        self._caches = Caches.at(manifest, sizes)
        for name, view in self._caches.views(manifest).items():
            view[...] = arrays.get(name, 0)
        if manifest.shared:
            self._shared = Shared.of(manifest, arrays, sources := sources_in(manifest, arrays))
            self._carried |= {name: sources} if (name := _sources(manifest)) else {}


def _sources(manifest: Manifest) -> str:
    return next((info.name for info in manifest.carried if info.role), "")


def require_own(state: object, manifest: Manifest) -> State:
    if not isinstance(state, State):
        raise TilewrightError(f"{state!r:.40} is not a state. Get one from model.new_state().")
    if state._manifest is not manifest and _layout(state._manifest) != _layout(manifest):
        state._move_to(manifest)
    return state


def _layout(manifest: Manifest) -> tuple[object, ...]:
    return manifest.carried, manifest.caches, manifest.shared, manifest.lengths


def blank_arrays(
    infos: Sequence[StateInfo], manifest: Manifest, context: Context, sizes: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Return zeros for some tensors of a state. A dimension not in `sizes` gets its least size."""
    every = {**manifest.least_sizes, **sizes}
    # Only the entry point can work out a size that is a formula.
    names, found = (info.name for info in manifest.inputs), context.shapes_at(every)
    known = dict(zip(names, found, strict=False))
    shapes = {x.name: known[x.name] if x.name in known else shape_at(x, every) for x in infos}
    return {info.name: np.zeros(shapes[info.name], numpy_type(info.dtype)) for info in infos}


def advance(
    state: State,
    context: Context,
    values: Sequence[Any],
    clocks: int | None,
    empty: Empty | None,
    keeps: bool = True,
) -> list[np.ndarray]:
    """Run a model on a state, and return its other outputs. Update the state only if `keeps`."""
    manifest = context.manifest
    with state._locked():
        caches, shared, carried = state._caches, state._shared, state._carried
        is_used = bool(caches.stacks or carried)
        values = needed_inputs(manifest, values, state.length, shared)
        if len(carried) < len(manifest.carried) or (manifest.caches and not state.length):
            pairs = zip(manifest.fed, values, strict=True)
            shapes = [None if x is None else feeds.typed(info, x).shape for info, x in pairs]
            sizes = manifest.least_sizes
            sizes |= feeds.free_sizes(manifest.dims, manifest.fed, shapes) | dict(caches.sizes)
            carried = blank_arrays(manifest.carried, manifest, context, sizes) | carried
            caches = caches if caches.stacks else Caches.at(manifest, sizes)
            shared = shared if state.length else Shared.for_first_run(manifest, values, sizes)
        given = [carried[info.name] for info in manifest.carried]
        held = Held({**caches.sizes, **shared.sizes}, [*caches.slots, *shared.slots], is_used)
        outputs = context.run([*values, *given], clocks, empty, held)
        count = len(outputs) - len(given)
        if keeps:
            state._carried = {
                info.name: old if info.is_set_once and not new.size else new
                for info, old, new in zip(manifest.carried, given, outputs[count:], strict=True)
            }
            state._caches, state._shared = caches.resized(context.lengths), shared
    return outputs[:count]
