"""Other runtimes, each at its best settings for float32 latency."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError, listed, nearest

Feeds = Mapping[str, np.ndarray]
Runner = Callable[[], list[np.ndarray]]


def _onnxruntime(ort: Any, path: str, feeds: Feeds, threads: int) -> Runner:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: list(session.run(None, feeds))


def _openvino(openvino: Any, path: str, feeds: Feeds, threads: int) -> Runner:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # else it picks bfloat16 where the CPU has it
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple())


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def open_peer(name: str, path: str, feeds: Feeds, threads: int) -> Runner:
    """A call that runs the ONNX file at `path` on these inputs."""
    if name not in PEERS:
        raise TilewrightError(
            f"There is no peer {name!r}.{nearest(name, PEERS)} Use {listed(PEERS)}."
        )
    # Neither may report home. OpenVINO does without its telemetry package if that will not import.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise TilewrightError(f"{name} is not installed. Install it: pip install {name}") from error
    try:
        run = PEERS[name](module, path, feeds, threads)
        run()
    except Exception as error:  # each has exception types of its own
        raise TilewrightError(f"{name} cannot run {path}: {error}. Leave that peer out.") from error
    return run


def output_error(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The worst difference, relative to the largest magnitude in the same output."""

    def relative(a: np.ndarray, b: np.ndarray) -> float:
        a, b = a.astype(np.float64), b.astype(np.float64)
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        largest = np.abs(b[np.isfinite(b)]).max(initial=0) or 1
        return float(np.abs(a[~same] - b[~same]).max(initial=0) / largest)

    return float(np.max(list(map(relative, found, expected))))
