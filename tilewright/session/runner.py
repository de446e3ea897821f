"""Defines `Runner`, which checks a session's feeds and runs the build that serves them."""

import io
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.base.files import PathLike
from tilewright.base.host import resolve_threads
from tilewright.base.platforms import needing_the_compiler
from tilewright.errors import TilewrightError, listed, nearest
from tilewright.runtime import feeds
from tilewright.runtime.artifact import MAGIC, TensorInfo, is_artifact, parse_artifact
from tilewright.runtime.model import Model, load, loaded, manifest_of, restored, run_into
from tilewright.session.description import Description, Reads
from tilewright.session.options import is_quiet
from tilewright.session.overrides import overrides_of
from tilewright.session.values import array_of, is_value

if TYPE_CHECKING:
    from tilewright.session.builds import SessionBuilds

_MOST_SIGNATURES = 1024  # that a runner remembers


class CallerError(TilewrightError):
    """A call does not fit what the model declares, so no runtime could serve it."""


class Runner:
    # The build that ran last, and the signatures of the feeds that it is known to serve.
    _latest: tuple[Model | None, set[object]] = None, set()

    def __init__(
        self, model: Path | bytes, options: Any, db: PathLike | None, reads: Reads
    ) -> None:
        self.description, self.builds = _opened(model, options, db, reads)
        inputs = (*self.description.inputs, *self.description.defaults)
        self._inputs = {x.name: TensorInfo(x.name, x._dtype, _sized(x.shape)) for x in inputs}
        self._places = {output.name: n for n, output in enumerate(self.description.outputs)}

    def run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        buffers: Mapping[str, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Return the outputs of these names, or with None all of them.

        An output is computed in the dense array that `buffers` has for it, if that has its type and
        size and the build allows it. No buffer may overlap an input or another buffer.
        """
        for name in names or ():
            if name not in self._places:
                self.require_output(name)
        model, known = self._latest
        if model is None or _signature(feed) not in known:
            model, feed = self._model_for(feed)
        outputs = self._run_into(model, feed, buffers) if buffers else model.run(feed)
        if len(outputs) > (count := len(self._places)):
            # The ranks depend on the run, so the outputs are flat, and their shapes follow them.
            outputs = list(map(np.reshape, outputs[:count], outputs[count:]))
        return [outputs[self._places[name]] for name in names] if names else outputs

    def require_input(self, name: str) -> None:
        _require_among(name, self._inputs, "input", "takes")

    def require_output(self, name: str) -> None:
        _require_among(name, self._places, "output", "gives")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_latest"}

    def _model_for(self, feed: Mapping[str, Any]) -> tuple[Model, dict[str, np.ndarray]]:
        """Check feeds against the declared inputs. Return their build, and the feeds as arrays."""
        fed = (each.name for each in self.description.defaults if each.name in feed)
        names = [*(each.name for each in self.description.inputs), *fed]
        try:
            pairs = zip(names, feeds.by_position(names, feed), strict=True)
            arrays = {name: _array(self._inputs[name], value) for name, value in pairs}
        except TilewrightError as error:
            raise CallerError(str(error)) from error.__cause__
        if not isinstance(model := self.builds, Model):
            model = model.for_shapes({name: x.shape for name, x in arrays.items()})
        latest, known = self._latest
        if latest is not model or len(known) >= _MOST_SIGNATURES:
            self._latest = _, known = model, set()
        if (signature := _signature(feed)) is not None:
            known.add(signature)
        return model, arrays

    def _run_into(
        self, model: Model, feed: Mapping[str, Any], buffers: Mapping[str, np.ndarray]
    ) -> list[np.ndarray]:
        manifest = manifest_of(model)
        if manifest.state or manifest.gpu:
            return model.run(feed)
        in_order = map(buffers.get, self._places)  # as a run asks for its outputs

        def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
            buffer = next(in_order, None)
            if buffer is None or buffer.dtype != dtype or buffer.size != math.prod(shape):
                return np.empty(shape, dtype)
            return buffer.reshape(shape)

        return run_into(model, [feed[info.name] for info in model.inputs], empty)


def _opened(
    model: Path | bytes, options: Any, db: PathLike | None, reads: Reads
) -> tuple[Description, "Model | SessionBuilds"]:
    threads = resolve_threads(given) if (given := options.intra_op_num_threads) else None
    if isinstance(model, Path) and is_artifact(model):
        built = load(model, threads=threads)
    elif isinstance(model, bytes) and model.startswith(MAGIC):
        built = loaded(restored(parse_artifact(io.BytesIO(model), "The model"), threads))
    else:
        with needing_the_compiler("A session on an ONNX model"):
            from tilewright.session.builds import SessionBuilds
            from tilewright.session.source import Source
        source = Source(model, options, reads)
        return source.description, SessionBuilds(source, threads, db, is_quiet(options))
    description = Description.of(manifest := manifest_of(built))
    imported = manifest.imported or {}
    is_cut_alike = not reads.cuts or list(reads.cuts) == imported.get("read")
    is_padded_alike = reads.is_optional or reads.padding in (None, imported.get("padding"))
    if not (is_cut_alike and is_padded_alike):
        raise TilewrightError(
            "A built model's outputs are fixed, so read= and padding= cannot change them. Build it "
            "with --read and --padding, or open the session on the ONNX model."
        )
    overrides = overrides_of(options, replace(description, weights=manifest.defaults))
    if overrides.initializers or overrides.files:
        raise TilewrightError(
            "A built model's weights are fixed, so add_initializer and add_external_initializers "
            "cannot replace them. Open the session on the ONNX model."
        )
    return description.with_sizes(overrides.size_of), built


def _require_among(name: str, known: Collection[str], kind: str, verb: str) -> None:
    if name not in known:
        raise CallerError(
            f"The model has no {kind} {name!r}.{nearest(str(name), known)} "
            f"It {verb}: {listed(known)}."
        )


def _signature(feed: Mapping[str, Any]) -> object:
    """Return the names, types and shapes in a dict of arrays, or None for any other feed."""
    if not isinstance(feed, dict):
        return None
    ndarray = np.ndarray
    forms = [(name, x.dtype, x.shape) for name, x in feed.items() if type(x) is ndarray]
    return tuple(forms) if len(forms) == len(feed) else None


def _sized(shape: Sequence[int | str | None]) -> list[int | str]:
    return ["?" if dim is None else dim for dim in shape]


def _array(info: TensorInfo, value: Any) -> np.ndarray:
    """Return a feed as an array of its declared type and shape. Lists and numbers are converted."""
    if isinstance(value, list | tuple | int | float):
        try:
            value = np.array(value, numpy_type(info.dtype))
        except (TypeError, ValueError, OverflowError) as error:
            raise TilewrightError(
                f"The input {info.name!r} is no array of {info.dtype} ({error}). "
                "Give lists of numbers, of equal lengths."
            ) from error
    elif is_value(value):
        value = array_of(value)
    array = feeds.typed(info, value)
    sizes = zip(info.shape, array.shape, strict=False)
    # A model may declare no shape, which cannot be told from that of a scalar.
    if info.shape and (
        len(info.shape) != array.ndim or any(type(n) is int and n != m for n, m in sizes)
    ):
        raise feeds.shape_error(info, array.shape)
    return array
