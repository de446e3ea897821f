"""Finds out what ONNX Runtime's own options hold, since they have no way to read most of it back.

ONNX Runtime opens a probe with them: a model with no nodes, and with an empty stand-in for each of
the real model's weights and open dimensions. The probe is encoded here, because `onnx` is slow to
import and the light install lacks it.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.session.description import Description
from tilewright.session.options import Overrides

_UINT8 = 2  # ONNX's code for the type
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
_borrowing = threading.Lock()


def is_theirs(options: Any, kind: str) -> bool:
    """Return whether the options are of ONNX Runtime's class of this name."""
    classes = type(options).__mro__
    return any(c.__name__ == kind and c.__module__.startswith("onnxruntime.") for c in classes)


def overrides_of(options: Any, model: Description) -> Overrides:
    names, denotations = model.open_dims()
    dims = [*((name, "") for name in names), *(("", each) for each in denotations)]
    try:
        with _leaving_no_trace(options):
            session = _opened(_probe(model.weights, dims), options)
            if model.external:
                _require_files_on_disk(options)
        sizes = [each.shape[0] for each in session.get_inputs()]
        known = [size if isinstance(size, int) else None for size in sizes]
        feeds = {_input(n): np.empty((size or 0, 0), np.uint8) for n, size in enumerate(known)}
        values = session.run(model.weights, feeds) if model.weights else []
    except Exception as error:  # it has exception types of its own
        raise TilewrightError(
            "These SessionOptions of ONNX Runtime's hold something that cannot be read back, such "
            "as add_external_initializers or add_external_initializers_from_files_in_memory. Use "
            f"tilewright.SessionOptions, which honours both. ONNX Runtime says: {error}"
        ) from error
    fixed = [(dim, size) for dim, size in zip(dims, known, strict=False) if size is not None]
    return Overrides(
        {name: x for name, x in zip(model.weights, values, strict=True) if x.size},
        by_name={name: size for (name, _), size in fixed if name},
        by_denotation={denotation: size for (_, denotation), size in fixed if denotation},
    )


def has_adapter(run_options: Any) -> bool:
    """Return whether run options hold an adapter. The probe lacks its inputs, and so fails."""
    try:
        empty_session().run(None, {_input(0): np.empty((0, 0), np.uint8)}, run_options)
    except Exception as error:
        return "input" in str(error).lower()
    return False


def _require_files_on_disk(options: Any) -> None:
    """Raise ONNX Runtime's error if the options hold external weight files in memory."""
    location = _field(13, _field(1, "location") + _field(2, "tilewright-probe"))
    absent = _field(1, 1) + _field(2, _UINT8) + _field(8, "absent") + location + _field(14, 1)
    try:
        _opened(_model(_field(5, absent) + _field(12, _field(1, "absent"))), options)
    except Exception as error:
        if "FilesInMemory" in str(error):
            raise


@functools.cache
def empty_session() -> Any:
    options = sys.modules["onnxruntime.capi._pybind_state"].SessionOptions()
    options.intra_op_num_threads = 1  # so it starts no thread
    return _opened(_probe([], []), options)


@functools.cache
def their_class() -> tuple[Any, Any]:
    """Return ONNX Runtime's session class, and its constructor from before `patch_onnxruntime`."""
    # A program may have replaced `onnxruntime.InferenceSession` by ours, so find it by its base.
    base = sys.modules["onnxruntime.capi.onnxruntime_inference_collection"].Session
    theirs = next(kind for kind in base.__subclasses__() if kind.__name__ == "InferenceSession")
    return theirs, theirs.__init__


def _opened(model: bytes, options: Any) -> Any:
    theirs, construct = their_class()
    session = object.__new__(theirs)
    construct(session, model, options, enable_fallback=False, read_config_from_model=False)
    return session


@contextlib.contextmanager
def _leaving_no_trace(options: Any) -> Iterator[None]:
    """Keep a probe from writing the files and the logs that the options ask for."""
    with _borrowing:
        own = {name: getattr(options, name) for name in _QUIET}
        try:
            for name, value in _QUIET.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in own.items():
                setattr(options, name, value)


def _input(number: int) -> str:
    return f"tilewright probe {number}"


def _probe(weights: Sequence[str], dims: Sequence[tuple[str, str]]) -> bytes:
    """Return a model whose outputs are its weights and its inputs.

    It has an input of the shape [dimension, 0] for each of `dims`, and one more in case of none.
    """
    graph = b""
    for name in weights:  # an initializer of [0], and an output
        graph += _field(5, _field(1, 0) + _field(2, _UINT8) + _field(8, name))
        graph += _field(12, _field(1, name))
    for number, (name, denotation) in enumerate([*dims, ("", "")]):
        dim = _field(2, name or _input(number)) + _field(3, denotation)
        kind = _field(1, _UINT8) + _field(2, _field(1, dim) + _field(1, _field(1, 0)))
        value = _field(1, _input(number)) + _field(2, _field(1, kind))
        graph += _field(11, value) + _field(12, value)
    return _model(graph)


def _model(graph: bytes) -> bytes:
    """Return a model of IR version 7 and opset 13."""
    return _field(1, 7) + _field(7, _field(2, "probe") + graph) + _field(8, _field(2, 13))


def _field(number: int, value: int | str | bytes) -> bytes:
    """Encode a field of a Protocol Buffers message, by its number in onnx.proto."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
