"""Defines `InferenceSession`, which stands in for ONNX Runtime's class of that name."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.base.files import PathLike
from tilewright.errors import TilewrightError
from tilewright.options.cuts import read_texts
from tilewright.session.binding import IOBinding, run_bound
from tilewright.session.description import ModelMetadata, NodeArg, Reads
from tilewright.session.options import PROVIDER, SessionOptions
from tilewright.session.overrides import refuse_unsupported, refuse_unsupported_run
from tilewright.session.runner import Runner
from tilewright.session.values import OrtValue


class InferenceSession:
    """Runs a `.tw` file, or an ONNX model that it compiles for the shapes it meets.

    It keeps the model and the weights that it was opened on. Builds are kept in the cache, and use
    the records of `db` or else of the default database. Providers are accepted and ignored. Any
    number of threads may share a session. `read` and `padding` are as in `from_onnx`.
    """

    _runner: Runner
    # ONNX Runtime's class has these too, and libraries read them.
    _model_path: str | None
    _sess_options: Any
    _providers: list[str]
    _provider_options: dict[str, dict[str, str]]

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
        db = None if isinstance(db, list | tuple | dict) else db  # ONNX Runtime's provider_options
        options, reads = sess_options or SessionOptions(), Reads(read_texts(read), padding)
        open_session(self, path_or_bytes, options, db, reads, others)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[np.ndarray]:
        """Return the outputs of these names, or with None all of them."""
        if run_options is not None:
            refuse_unsupported_run(run_options)
        return self._runner.run(output_names, input_feed)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on a binding's inputs, and write the outputs into the memory that is bound."""
        if run_options is not None:
            refuse_unsupported_run(run_options)
        run_bound(self._runner, iobinding)

    def get_inputs(self) -> list[NodeArg]:
        return _copies(self._runner.description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self._runner.description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copies(self._runner.description.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._runner.description.metadata)

    def get_session_options(self) -> Any:
        return self._sess_options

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
        own = own | {"_sess_options": SessionOptions(self._sess_options.intra_op_num_threads)}
        return (own, slots) if slots else own


def open_session(
    session: InferenceSession,
    model: PathLike | bytes,
    options: Any,
    db: PathLike | None,
    reads: Reads,
    keywords: Mapping[str, Any],
) -> None:
    """Open a model in a new session. If that fails, the session is left as it was."""
    if not isinstance(model, str | os.PathLike | bytes):
        raise TilewrightError(f"A model is a path or bytes, not {type(model).__name__}.")
    refuse_unsupported(options, keywords)
    source = model if isinstance(model, bytes) else Path(model).expanduser().absolute()
    session._runner = Runner(source, options, db, reads)
    session._model_path = None if isinstance(model, bytes) else os.fspath(model)
    session._sess_options = options
    session._providers, session._provider_options = [PROVIDER], {PROVIDER: {}}


def _copies(args: Sequence[NodeArg]) -> list[NodeArg]:
    """Copy descriptions, quickly enough for the libraries that ask for them before each run."""
    return [NodeArg(arg.name, arg.type, list(arg.shape)) for arg in args]
