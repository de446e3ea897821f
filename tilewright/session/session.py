"""Defines `InferenceSession`, which stands in for ONNX Runtime's class of that name."""

import copy
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.base.files import PathLike
from tilewright.base.host import resolve_threads
from tilewright.base.platforms import needing_the_compiler
from tilewright.errors import TilewrightError, listed, nearest
from tilewright.options.cuts import read_texts
from tilewright.runtime import feeds
from tilewright.runtime.artifact import MAGIC, TensorInfo, is_artifact, parse_artifact
from tilewright.runtime.model import Model, load, loaded, manifest_of, restored
from tilewright.session.description import Description, ModelMetadata, NodeArg
from tilewright.session.options import PROVIDER, SessionOptions
from tilewright.session.overrides import overrides_of, refuse_unsupported, refuse_unsupported_run

if TYPE_CHECKING:
    from tilewright.session.builds import SessionBuilds

_QUIET_LEVELS = 3, 4  # the values of `log_severity_level` that ask for errors only
_MOST_SIGNATURES = 1024  # that a session remembers


class InferenceSession:
    """Runs a `.tw` file, or an ONNX model that it compiles for the shapes it meets.

    It keeps the model and the weights that it was opened on. Builds are kept in the cache, and use
    the records of `db` or else of the default database. Providers are accepted and ignored. Any
    number of threads may share a session. `read` and `padding` are as in `from_onnx`.
    """

    # The build that ran last, and the signatures of the feeds that it is known to serve.
    _latest: tuple[Model | None, set[object]] = None, set()

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: Any = None,
        providers: Any = None,
        db: PathLike | None = None,
        *,
        read: str | Sequence[str] | None = None,
        padding: str | None = None,
        **others: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TilewrightError(
                f"A model is a path or bytes, not {type(path_or_bytes).__name__}."
            )
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        model = model.expanduser().absolute() if isinstance(model, Path) else model
        db = None if isinstance(db, list | tuple | dict) else db  # ONNX Runtime's provider_options
        self._options = sess_options or SessionOptions()
        refuse_unsupported(self._options, others)
        self._description, self._builds = _opened(
            model, self._options, db, read_texts(read), padding
        )
        inputs = (*self._description.inputs, *self._description.defaults)
        self._inputs = {x.name: TensorInfo(x.name, x._dtype, _sized(x.shape)) for x in inputs}
        self._places = {output.name: n for n, output in enumerate(self._description.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[np.ndarray]:
        """Return the outputs of these names, or with None all of them."""
        if run_options is not None:
            refuse_unsupported_run(run_options)
        for name in output_names or ():
            if name not in self._places:
                raise TilewrightError(
                    f"The model has no output {name!r}.{nearest(str(name), self._places)} "
                    f"It gives: {listed(self._places)}."
                )
        model, known = self._latest
        if model is None or _signature(input_feed) not in known:
            model, input_feed = self._model_for(input_feed)
        outputs = model.run(input_feed)
        if len(outputs) > (count := len(self._description.outputs)):
            # The ranks depend on the run, so the outputs are flat, and their shapes follow them.
            outputs = list(map(np.reshape, outputs[:count], outputs[count:]))
        return [outputs[self._places[name]] for name in output_names] if output_names else outputs

    def _model_for(self, input_feed: Mapping[str, Any]) -> tuple[Model, dict[str, np.ndarray]]:
        """Check feeds against the declared inputs. Return their build, and the feeds as arrays."""
        fed = (each.name for each in self._description.defaults if each.name in input_feed)
        names = [*(each.name for each in self._description.inputs), *fed]
        pairs = zip(names, feeds.by_position(names, input_feed), strict=True)
        arrays = {name: _array(self._inputs[name], value) for name, value in pairs}
        if not isinstance(model := self._builds, Model):
            model = model.for_shapes({name: x.shape for name, x in arrays.items()})
        latest, known = self._latest
        if latest is not model or len(known) >= _MOST_SIGNATURES:
            self._latest = _, known = model, set()
        if (signature := _signature(input_feed)) is not None:
            known.add(signature)
        return model, arrays

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy(self._description.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._description.metadata)

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Accept providers. The model always runs on the CPU."""

    def disable_fallback(self) -> None:
        """Do nothing, since there is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def __getstate__(self) -> object:
        """Return the attributes, a subclass's too, with options that can be pickled."""
        state: Any = super().__getstate__()
        own, slots = state if isinstance(state, tuple) else (state, None)
        own = own | {"_options": SessionOptions(self._options.intra_op_num_threads)}
        own.pop("_latest", None)
        return (own, slots) if slots else own


def _opened(
    model: Path | bytes, options: Any, db: PathLike | None, read: Sequence[str], padding: str | None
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
        source = Source(model, options, read, padding)
        is_quiet = getattr(options, "log_severity_level", 0) in _QUIET_LEVELS
        return source.description, SessionBuilds(source, threads, db, is_quiet)
    description = Description.of(manifest := manifest_of(built))
    imported = manifest.imported or {}
    if (read and list(read) != imported.get("read")) or padding not in (
        None,
        imported.get("padding"),
    ):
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
    elif type(value).__name__ == "OrtValue":
        value = value.numpy()
    array = feeds.typed(info, value)
    sizes = zip(info.shape, array.shape, strict=False)
    # A model may declare no shape, which cannot be told from that of a scalar.
    if info.shape and (
        len(info.shape) != array.ndim or any(type(n) is int and n != m for n, m in sizes)
    ):
        raise feeds.shape_error(info, array.shape)
    return array
