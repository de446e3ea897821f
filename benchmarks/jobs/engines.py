"""Opens each engine on a job, in float32. An engine turns one batch into the model's output."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.jobs.workloads import Job
from benchmarks.models import FOLDER
from benchmarks.samples import Feed

Engine = Callable[[Feed], np.ndarray]

# Neither peer may report home.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)


def _session(runtime: Any, path: Path, threads: int, **keywords: Any) -> Any:
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return runtime.InferenceSession(path, options, **keywords)


def _engine(session: Any) -> Engine:
    return lambda feed: session.run(None, feed)[0]


def tilewright(job: Job, threads: int) -> Engine:
    return _engine(_session(tw, job.path, threads, **job.keywords))


def tilewright_untold(job: Job, threads: int) -> Engine:
    """Open Tilewright as the peers are opened, without saying what is read."""
    return _engine(_session(tw, job.cut or job.path, threads))


def onnxruntime_session(path: Path, threads: int) -> Any:
    import onnxruntime

    return _session(onnxruntime, path, threads, providers=["CPUExecutionProvider"])


def onnxruntime(job: Job, threads: int) -> Engine:
    return _engine(onnxruntime_session(job.cut or job.path, threads))


def openvino(job: Job, threads: int) -> Engine:
    import openvino

    core = openvino.Core()
    model = core.read_model(job.cut or job.path)
    shapes = [{name: list(array.shape) for name, array in feed.items()} for feed in job.batches]
    if all(each == shapes[0] for each in shapes):
        model.reshape(shapes[0])
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def converted(repo: str) -> Path:
    from ctranslate2.converters import TransformersConverter

    if not (folder := FOLDER / f"{repo.rpartition('/')[2]}-ctranslate2").exists():
        TransformersConverter(repo).convert(draft := tempfile.mkdtemp(dir=FOLDER), force=True)
        Path(draft).rename(folder)
    return folder


def _classifier(repo: str) -> Callable[[np.ndarray], np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(repo, "model.safetensors"), "numpy") as file:
        weight, bias = (file.get_tensor(f"classifier.{part}") for part in ("weight", "bias"))
    return lambda pooled: np.einsum("bc,lc->bl", pooled, weight) + bias


def ctranslate2(job: Job, threads: int) -> Engine:
    """Open CTranslate2's encoder, which has a pooler but no classifier, on unpadded ids."""
    import ctranslate2

    folder = str(converted(job.repo))
    encoder = ctranslate2.Encoder(folder, compute_type="float32", intra_threads=threads)
    classify = None if job.is_pooled else _classifier(job.repo)

    def run(feed: Feed) -> np.ndarray:
        lengths = feed["attention_mask"].sum(axis=1)
        ids, types = (
            [row[:length].tolist() for row, length in zip(feed[name], lengths, strict=True)]
            for name in ("input_ids", "token_type_ids")
        )
        found = encoder.forward_batch(ids, token_type_ids=types)
        if classify:
            return classify(np.asarray(found.pooler_output))
        return np.asarray(found.last_hidden_state)

    return run
