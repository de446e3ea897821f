"""Defines the options, enums and functions of ONNX Runtime that programs use."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.session.values import array_of

PROVIDER = "CPUExecutionProvider"
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"  # a config entry
_default_severity = 2  # warnings


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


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
    execution_order: Any = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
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
        self._overrides.initializers[name] = array_of(value)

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


@dataclass
class RunOptions:
    """Holds a run's options. Only `terminate` has an effect: it keeps a run from starting."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


def _require_equal_lengths(*lists: Sequence[Any]) -> None:
    if len(set(map(len, lists))) > 1:
        raise TilewrightError("The lists of initializers differ in length. Give one for each name.")


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Set the `log_severity_level` of later sessions whose options leave it at -1."""
    global _default_severity
    if severity not in range(5):
        raise TilewrightError(f"The severity is {severity!r}. Give 0 (verbose) to 4 (fatal).")
    _default_severity = severity


def is_quiet(options: Any) -> bool:
    """Return whether a session with these options shows nothing but errors."""
    own = getattr(options, "log_severity_level", -1)
    return (_default_severity if own == -1 else own) in (3, 4)


def disable_telemetry_events() -> None:
    """Do nothing, since Tilewright has no telemetry."""


enable_telemetry_events = disable_telemetry_events
