"""Defines `SessionOptions`, and the enums and functions of ONNX Runtime that programs use."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError

PROVIDER = "CPUExecutionProvider"
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"  # a config entry


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class Overrides:
    """Holds the weights and the sizes with which a session's options replace a model's own."""

    initializers: dict[str, np.ndarray] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # of external weights, by location
    folder: str = ""  # of the other external weights
    by_name: dict[str, int] = field(default_factory=dict)
    by_denotation: dict[str, int] = field(default_factory=dict)  # in lower case

    def size_of(self, name: str | None, denotation: str) -> int | None:
        return self.by_denotation.get(denotation, self.by_name.get(name or ""))


@dataclass
class SessionOptions:
    """Holds a session's options. Any attribute may be set, but few have an effect.

    An `intra_op_num_threads` of 0 is all cores. A `log_severity_level` of 3 or 4 hides progress.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: Any = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: Any = ExecutionMode.ORT_SEQUENTIAL
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _overrides: Overrides = field(default_factory=Overrides, repr=False, compare=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._overrides.by_name[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._overrides.by_denotation[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replace the model's weight of this name, if it has one, with an array or `OrtValue`."""
        is_wrapped = type(value).__name__ == "OrtValue"
        self._overrides.initializers[name] = value.numpy() if is_wrapped else np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        _require_equal_lengths(names, values)
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        _require_equal_lengths(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._overrides.files[name] = bytes(buffer)[:length]

    def register_custom_ops_library(self, path: Any) -> None:
        raise TilewrightError(
            "register_custom_ops_library is not supported. Define the operators with "
            "tw.register_op."
        )


def _require_equal_lengths(*lists: Sequence[Any]) -> None:
    if len(set(map(len, lists))) > 1:
        raise TilewrightError("The lists of initializers differ in length. Give one for each name.")


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"
