"""Defines `InferenceSession`, which offers what programs use of ONNX Runtime's class."""

import copy
import io
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.base.files import PathLike
from tilewright.base.host import resolve_threads
from tilewright.base.platforms import needing_the_compiler
from tilewright.errors import TilewrightError, listed, nearest
from tilewright.runtime import feeds
from tilewright.runtime.artifact import MAGIC, TensorInfo, is_artifact, parse_artifact
from tilewright.runtime.model import Model, load, manifest_of
from tilewright.session.description import Description, ModelMetadata, NodeArg, Shapes
from tilewright.session.options import PROVIDER, SessionOptions


class InferenceSession:
    """Runs a `.tw` file, or an ONNX model that it compiles for the shapes it meets.

    Builds are kept in the cache, and use the records of `db` or else of the default database.
    Providers are accepted and ignored. Any number of threads may share a session.
    """

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: Any = None,
        providers: Any = None,
        db: PathLike | None = None,
        **others: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TilewrightError(
                f"A model is a path or bytes, not {type(path_or_bytes).__name__}."
            )
        given = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        self._model = given.expanduser().absolute() if isinstance(given, Path) else given
        self._db = None if isinstance(db, list | tuple) else db  # ONNX Runtime's provider_options
        self._options = sess_options or SessionOptions()
        self._threads: int | None = self._options.intra_op_num_threads or None
        self._description, self._for_shapes = self._opened()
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
        for name in (name for name in output_names or () if name not in self._places):
            raise TilewrightError(
                f"The model has no output {name!r}.{nearest(str(name), self._places)} "
                f"It gives: {listed(self._places)}."
            )
        fed = (each.name for each in self._description.defaults if each.name in input_feed)
        names = [*(each.name for each in self._description.inputs), *fed]
        pairs = zip(names, feeds.by_position(names, input_feed), strict=True)
        arrays = {name: _array(self._inputs[name], value) for name, value in pairs}
        outputs = self._for_shapes({name: x.shape for name, x in arrays.items()}).run(arrays)
        return [outputs[self._places[name]] for name in output_names] if output_names else outputs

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

    def __reduce__(self) -> tuple[Any, ...]:
        return InferenceSession, (self._model, SessionOptions(self._threads or 0), None, self._db)

    def _opened(self) -> tuple[Description, Callable[[Shapes], Model]]:
        if isinstance(self._model, Path) and is_artifact(self._model):
            built = load(self._model, threads=self._threads)
        elif isinstance(self._model, bytes) and self._model.startswith(MAGIC):
            built = Model(parse_artifact(io.BytesIO(self._model), "The model"), self._threads)
        else:
            with needing_the_compiler("A session on an ONNX model"):
                from tilewright.session.builds import Builds
            builds = Builds(self._model, resolve_threads(self._threads), self._db)
            return builds.description, builds.for_shapes
        return Description.of(manifest_of(built)), lambda shapes: built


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
