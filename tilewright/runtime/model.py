"""Defines `Model`, a built model that can be run and saved."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tilewright.base.extensions import flag_of, portable_warning
from tilewright.base.files import PathLike
from tilewright.base.host import resolve_threads, usable_cores
from tilewright.base.target import host, missing_on_host
from tilewright.errors import TilewrightError, TilewrightWarning, listed, shell_line
from tilewright.runtime.artifact import Artifact, Manifest, TensorInfo, read_artifact
from tilewright.runtime.choice import chosen
from tilewright.runtime.context import Context, exports
from tilewright.runtime.feeds import by_position, free_sizes, replaced_defaults
from tilewright.runtime.gpu_context import EmptyOnGpu, GpuContext
from tilewright.runtime.native import Library
from tilewright.runtime.outputs import Empty
from tilewright.runtime.queue import Resident
from tilewright.runtime.state import State, advance, blank_arrays, require_own

if TYPE_CHECKING:
    from tilewright.runtime.builds import Builds

_VARIANTS_KEPT = 4  # each has its own copy of the weights


class Model:
    """Runs a model from `build` or `load`, also from several threads at once or after a fork."""

    def __init__(
        self,
        artifact: Artifact,
        threads: int | None = None,
        build_variant: Callable[[Mapping[str, tuple[int, ...]]], "Model"] | None = None,
    ) -> None:
        """Wrap an artifact. Without `threads`, it runs on as many as it was built for.

        `build_variant` compiles the model again, with some of its defaults turned into inputs.
        """
        targets = artifact.targets
        self._whole, self._artifact = artifact, targets[chosen([t.manifest for t in targets])]
        self._manifest = self._artifact.manifest
        self._threads = resolve_threads(self._manifest.threads if threads is None else threads)
        self._asked_threads = threads
        self._idle: list[Context] = []
        self._names = [info.name for info in self._manifest.fed]
        self._name_set = frozenset(self._names)
        self._state_names = [info.name for info in self._manifest.state]
        self._optional = self._manifest.optional
        self._build_variant = build_variant or _refuse_variant

    @property
    def inputs(self) -> list[TensorInfo]:
        """Return the `name`, `dtype` and `shape` of each input."""
        return self._manifest.fed

    @property
    def outputs(self) -> list[TensorInfo]:
        return self._manifest.returned

    @property
    def threads(self) -> int:
        return self._threads

    def new_state(self, initial: Mapping[str, Any] | None = None) -> State:
        """Return a new state. A tensor not in `initial` is empty along a free axis, or is zeros."""
        if not self._state_names:
            raise TilewrightError(
                "The model has no state. Tie outputs to inputs with --state, or with state=."
            )
        return State(self._manifest, initial or {})

    def run(
        self,
        feeds: Mapping[str, Any],
        state: State | None = None,
        *,
        device: str = "cpu",
        stream: Any = None,
    ) -> list[Any]:
        """Return the outputs, in the graph's order, for inputs given by name.

        A model with a state needs `state`, or else each of its tensors among the feeds. A merged
        decoder needs neither `use_cache_branch` nor the inputs that this run does not read.
        Feeding an input that has a default compiles the model again, once for each shape.
        A build for a GPU takes CUDA tensors too, and with `device="cuda"` it gives them.
        With a CUDA `stream`, the run takes its turn there, and may return before it has ended.
        """
        is_usual = type(feeds) is dict and device == "cpu" and stream is None
        if is_usual and feeds.keys() == self._name_set:
            return self._run([feeds[name] for name in self._names], None, None, state)
        if self._manifest.defaults and (shapes := replaced_defaults(self._manifest, feeds)):
            variant = self._variants.get(shapes, partial(self._build_variant, shapes))
            return variant.run(feeds, state, device=device, stream=stream)
        lacks_state = state is None and self._state_names
        has_all = lacks_state and isinstance(feeds, Mapping) and feeds.keys() & self._state_names
        names = self._names + self._state_names if has_all else self._names
        return self(
            *by_position(names, feeds, self._optional), state=state, device=device, stream=stream
        )

    def __call__(
        self, *inputs: Any, state: State | None = None, device: str = "cpu", stream: Any = None
    ) -> list[Any]:
        if device == "cpu" and stream is None:
            return self._run(inputs, state=state)
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if device not in ("cpu", "cuda") or not isinstance(handle, int | None):
            raise TilewrightError(
                f"device is {device!r} and stream is {stream!r}. Give 'cpu' or 'cuda', and a "
                "stream of PyTorch or CuPy, or its handle."
            )
        return run_on_gpu(self, inputs, device, handle)

    def save(self, path: PathLike) -> None:
        self._whole.save(path)

    def close(self) -> None:
        """Give back the threads and working memory now. A later run takes them again."""
        self._idle.clear()
        vars(self).pop("_variants", None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only what a `.tw` file would hold, and the threads that were asked for."""
        return restored, (self._whole, self._asked_threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _variants(self) -> "Builds[Model]":
        from tilewright.runtime.builds import Builds  # its imports would slow every `load`

        return Builds(_VARIANTS_KEPT)

    @cached_property
    def _library(self) -> Library:
        manifest = self._manifest
        if missing := missing_on_host(manifest.arch, tuple(manifest.features)):
            raise TilewrightError(
                f"The model was built for {manifest.cpu} ({manifest.arch}), and this CPU lacks "
                f"{', '.join(missing)}. Build it with --target host."
            )
        flags = []
        for extension in manifest.extensions:
            if extension in host().extensions:
                flags.append(flag_of(extension))
            else:
                message = portable_warning(manifest.cpu, extension)
                warnings.warn(message, TilewrightWarning, stacklevel=4)
        return Library(self._artifact.objects, exports(manifest.suffix), flags)

    @cached_property
    def _resident(self) -> Resident | None:
        if (gpu := self._manifest.gpu) is None:
            return None
        weights = self._artifact.weights[gpu.weights_at : self._manifest.weight_bytes]
        return Resident(gpu.target, gpu.code, weights)

    def _run(
        self,
        values: Sequence[Any],
        clocks: int | None = None,
        empty: Empty | None = None,
        state: State | None = None,
        keeps: bool = True,
    ) -> list[np.ndarray]:
        if state is None and self._state_names:
            values, state = self._with_own_state(values)
        context = self._context_for(values)
        try:
            if state is None:
                return context.run(values, clocks, empty)
            own = require_own(state, self._manifest)
            return advance(own, context, values, clocks, empty, keeps)
        finally:
            self._idle.append(context)

    def _context_for(self, values: Sequence[Any]) -> Context:
        if len(values) != len(self._names):
            raise TilewrightError(
                f"The model got {len(values)} inputs. It takes, in order: {listed(self._names)}."
            )
        try:
            return self._idle.pop()
        except IndexError:
            common = self._artifact, self._library, self._threads
            return GpuContext(*common, self._resident) if self._resident else Context(*common)

    def _with_own_state(self, values: Sequence[Any]) -> tuple[Sequence[Any], State]:
        """Split values into the inputs, and a state for one run that is made of the last values."""
        count = len(self._names)
        if len(values) != count + len(self._state_names):
            raise TilewrightError(
                "The model keeps a state. Get one from new_state(), and pass it as state=."
            )
        initial = dict(zip(self._state_names, values[count:], strict=True))
        return values[:count], self.new_state(initial)


def _refuse_variant(shapes: Mapping[str, tuple[int, ...]]) -> Model:
    flags = (("--shape", f"{name}={'x'.join(map(str, shape))}") for name, shape in shapes.items())
    raise TilewrightError(
        f"A saved model holds the default of {listed(shapes)} as a constant, so it cannot be fed. "
        "Leave it out, or make it an input by building with this (in Python: shapes=):\n"
        f"  {shell_line(flags)}"
    )


def load(path: PathLike, *, threads: int | None = None) -> Model:
    """Open a `.tw` file. It holds native code, so trust it as you would a shared library."""
    return loaded(restored(read_artifact(path), threads))


def restored(artifact: Artifact, threads: int | None) -> Model:
    """Return the model of a stored build. Without `threads`, it takes what fits this machine."""
    fitting = min(usable_cores(), artifact.manifest.most_threads)
    model = Model(artifact, fitting if threads is None else threads)
    model._asked_threads = threads
    return model


def loaded(model: Model) -> Model:
    """Load a model's code now, so that a build for another machine fails before its first run."""
    _ = model._library, model._resident
    return model


def run_into(model: Model, inputs: Sequence[Any], empty: Empty) -> list[np.ndarray]:
    """Run a model, with its outputs in the memory that `empty` gives."""
    return model._run(inputs, empty=empty)


def run_on_gpu(
    model: Model, inputs: Sequence[Any], into: str | EmptyOnGpu, stream: int | None
) -> list[Any]:
    """Run a model in a stream's order. `into` is the outputs' device, or allocates them."""
    if model._manifest.gpu is None or model._state_names:
        raise TilewrightError(
            "device= and stream= need a build for a GPU, with no state. Leave them out, or build "
            "with --target cuda:sm_90."
        )
    context = model._context_for(inputs)
    assert isinstance(context, GpuContext)
    try:
        return context.run_in_order(inputs, into, stream)
    finally:
        model._idle.append(context)


class Tally(NamedTuple):
    """Says what one run did."""

    counts: np.ndarray  # how often it made each kernel call
    sizes: list[int]  # its free dimensions, in steps, and the last value of each size that it found


def profile(model: Model, inputs: Sequence[Any], state: State | None = None) -> np.ndarray:
    """Return the seconds that each kernel call takes within one run. A state is left as it was."""
    return np.asarray(1e-9 * _clocked(model, inputs, state)[0])


def tally(model: Model, inputs: Sequence[Any], state: State | None = None) -> Tally:
    """Run a model that no other thread is running, and say what it did. A state stays as it was."""
    nanoseconds, counts = _clocked(model, inputs, state)
    # The code of formats 1 to 5 counts nothing.
    return Tally(np.maximum(counts, nanoseconds > 0), model._idle[-1].sizes)


def _clocked(model: Model, inputs: Sequence[Any], state: State | None) -> np.ndarray:
    """Return a row with the nanoseconds of each kernel call in one run, and one with its count."""
    clocks = np.zeros((2, len(model._manifest.calls) + 1), np.int64)
    model._run(inputs, clocks.ctypes.data, state=state, keeps=False)
    return clocks[:, 1:]


def repeatable(model: Model, feeds: Mapping[str, Any]) -> Callable[[], list[np.ndarray]]:
    """Return a call to time. A state among the feeds is made once, and no run changes it."""
    if not model._state_names:
        return partial(model.run, feeds)
    values, state = model._with_own_state(
        by_position(model._names + model._state_names, feeds, model._optional)
    )
    return partial(model._run, values, state=state, keeps=False)


def shapes_at(model: Model, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    """Return the inputs' and then the outputs' shapes, given the free dimensions' sizes."""
    return Context(model._artifact, model._library, model.threads).shapes_at(sizes)


def lengths_at(model: Model, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Return the caches' lengths after a run, given the free dimensions' sizes."""
    return Context(model._artifact, model._library, model.threads).lengths_at(sizes)


def blank_state(model: Model, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Return zeros for each tensor of a model's state, at these sizes or else the lowest."""
    if not model._state_names:
        return {}
    context = Context(model._artifact, model._library, model.threads)
    return blank_arrays(model._manifest.state, model._manifest, context, sizes)


def with_state(model: Model, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the feeds, with a blank tensor added for each part of the state that they lack."""
    manifest = model._manifest
    given = [info for info in (*manifest.fed, *manifest.state) if info.name in feeds]
    shapes = [feeds[info.name].shape for info in given]
    sizes = free_sizes(manifest.dims, given, shapes) if manifest.state else {}
    return {**blank_state(model, sizes), **feeds}


def manifest_of(model: Model) -> Manifest:
    return model._manifest


def artifact_of(model: Model) -> Artifact:
    return model._whole
