"""Reads a session's options. One that would change the result is honoured, or refused by name."""

import contextlib
import platform
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.session import probing
from tilewright.session.description import Description
from tilewright.session.options import WEIGHTS_FOLDER, Overrides, SessionOptions

# The config entries that change what ONNX Runtime computes by more than rounding, each with the
# value that changes nothing. The others concern only speed, memory, logs and checks.
_REFUSED_ENTRIES = {
    "mlas.use_lut_gemm": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.gqa_value_layout": "BNSH",
    "session.load_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}
if platform.machine() == "aarch64":
    _REFUSED_ENTRIES["mlas.enable_gemm_fastmath_arm64_bfloat16"] = "0"
# Unknown keywords are ignored, as in ONNX Runtime. These are refused, as a user expects an effect.
_BUILD_KEYWORDS = "dims error math place plugins precision shapes state strict target"


def refuse_unsupported(options: Any, keywords: Iterable[str]) -> None:
    if not hasattr(options, "intra_op_num_threads"):
        raise TilewrightError(
            f"sess_options is a {type(options).__name__}. Give SessionOptions or None, and name "
            "any providers as providers=."
        )
    for name in (name for name in keywords if name in _BUILD_KEYWORDS.split()):
        raise TilewrightError(
            f"A session takes no {name}=. Build a .tw file with it, and open a session on that."
        )
    for key, usual in _REFUSED_ENTRIES.items():
        if (value := _entry(options, key)) and value != usual:
            raise TilewrightError(
                f"The config entry {key!r} is {value!r}, which would change the result and is not "
                "supported. Leave it out."
            )


def refuse_unsupported_run(options: Any) -> None:
    if getattr(options, "terminate", False):
        raise TilewrightError("The run's options have `terminate` set. Clear it to run again.")
    if probing.is_theirs(options, "RunOptions") and probing.has_adapter(options):
        raise TilewrightError(
            "RunOptions.add_active_adapter is not supported. Feed the adapter's weights as inputs."
        )


def overrides_of(options: Any, model: Description) -> Overrides:
    """Return a copy of the weights and sizes with which the options replace the model's own."""
    if probing.is_theirs(options, "SessionOptions"):
        found = probing.overrides_of(options, model)
    else:
        found = options._overrides if isinstance(options, SessionOptions) else Overrides()
    arrays = {name: np.array(value) for name, value in found.initializers.items()}
    return replace(found, initializers=arrays, folder=_entry(options, WEIGHTS_FOLDER))


def _entry(options: Any, key: str) -> str:
    # ONNX Runtime cannot list the entries, and raises a RuntimeError for one that is not set.
    with contextlib.suppress(AttributeError, KeyError, RuntimeError):
        return str(options.get_session_config_entry(key))
    return ""
