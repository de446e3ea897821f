"""Opens other runtimes, each at its best settings for latency."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError, listed, nearest

Feeds = Mapping[str, np.ndarray]
Names = list[str] | None  # of the outputs to give, if not all
Runner = Callable[[], list[np.ndarray]]


def _onnxruntime(ort: Any, path: str, feeds: Feeds, threads: int, outputs: Names) -> Runner:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: list(session.run(outputs, feeds))


def _openvino(
    openvino: Any, path: str, feeds: Feeds, threads: int, outputs: Names, **hints: str
) -> Runner:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", **hints}
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def run() -> list[np.ndarray]:
        results = request.infer(feeds, share_inputs=True, share_outputs=True)
        return [results[name] for name in outputs] if outputs else list(results.to_tuple())

    return run


PEERS: dict[str, Callable[[Any, str, Feeds, int, Names], Runner]] = {
    "onnxruntime": _onnxruntime,
    "openvino": partial(_openvino, INFERENCE_PRECISION_HINT="f32"),
    "openvino-default": _openvino,  # it picks bfloat16 where the CPU has it
}


def open_peer(name: str, path: str, feeds: Feeds, threads: int, outputs: Names = None) -> Runner:
    """Return a call that runs the ONNX file at `path` on these inputs."""
    if name not in PEERS:
        raise TilewrightError(
            f"There is no peer {name!r}.{nearest(name, PEERS)} Use {listed(PEERS)}."
        )
    # Neither may report home. OpenVINO does without its telemetry package if that will not import.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    package = name.partition("-")[0]
    try:
        module = importlib.import_module(package)
    except ImportError as error:
        raise TilewrightError(
            f"{package} is not installed. Install it: pip install {package}"
        ) from error
    try:
        run = PEERS[name](module, path, feeds, threads, outputs)
        run()
    except Exception as error:  # each has exception types of its own
        raise TilewrightError(f"{name} cannot run {path}: {error}. Leave that peer out.") from error
    return run


def output_error(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """Return the worst difference, relative to the largest magnitude in the same output."""

    def relative(a: np.ndarray, b: np.ndarray) -> float:
        a, b = a.astype(np.float64), b.astype(np.float64)
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        largest = np.abs(b[np.isfinite(b)]).max(initial=0) or 1
        return float(np.abs(a[~same] - b[~same]).max(initial=0) / largest)

    return float(np.max(list(map(relative, found, expected))))
