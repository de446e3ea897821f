"""Tunes each model from nothing, builds it, and times it in turn with its peers.

    python -m benchmarks.compare [NAME ...] [--threads 1 2] [--trials 500] [--no-torch]
                                 [--target x86-64-v3]

Each result is added to a JSON Lines file as it comes, and `benchmarks.table` renders that file.
If the target is a level, OpenVINO is held to its instructions. ONNX Runtime has no such setting.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.models import (
    FOLDER,
    HEADLINE,
    MODELS,
    OTHERS,
    QUANTIZED,
    REDUCED,
    Benchmark,
    Quantized,
    dim_flags,
    example,
)
from benchmarks.table import render
from tilewright.bench.kernels import time_kernels
from tilewright.bench.peers import PEERS, open_peer, output_error
from tilewright.bench.timing import latencies
from tilewright.runtime.model import manifest_of

_UNSEEN = 100  # the seed of inputs on which no file was calibrated
_ONEDNN_LEVELS = {"x86-64-v2": "SSE41", "x86-64-v3": "AVX2", "x86-64-v4": "AVX512_CORE"}
# Run in a new interpreter, since imports are part of the cost.
_LOAD = """
import sys, time
start = time.perf_counter()
import tilewright
model = tilewright.load(sys.argv[1])
seconds = time.perf_counter() - start
import numpy
model(*(numpy.zeros(info.shape, info.dtype) for info in model.inputs))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(seconds, int(peak.split()[1]) * 1024)
"""


def _command(cache: str, *words: object) -> float:
    """Run `tilewright` as a user would, and return the seconds that it took."""
    start = time.perf_counter()
    program = Path(sys.executable).with_name("tilewright")
    env = os.environ | {"TILEWRIGHT_CACHE": cache}
    done = subprocess.run([program, *map(str, words)], capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def _torch_runners(model: Benchmark, feeds: dict[str, np.ndarray], threads: int) -> dict[str, Any]:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module = model.torch.module()
    inputs = [torch.from_numpy(feeds[name]) for name in model.torch.inputs]
    compiled = torch.compile(module, options={"freezing": True})
    return {"eager": partial(module, *inputs), "torch.compile": partial(compiled, *inputs)}


def measure(name: str, threads: int, trials: int, with_torch: bool, target: str) -> dict[str, Any]:
    model = MODELS[name]
    path, result = model.path(), {"model": name, "threads": threads, "trials": trials}
    result["target"] = target
    built = {"untuned": tw.build(model.imported(), threads=threads, target=target)}
    if trials:
        with tempfile.TemporaryDirectory() as folder:
            db, file = Path(folder, "bench.db"), Path(folder, "model.tw")
            flags = *dim_flags(model.dims), "--trials", trials, "--threads", threads
            flags += "--target", target
            result["tune_s"] = _command(folder, "tune", path, *flags, "--db", db)
            _command(folder, "build", "--db", db, "--target", target, "-o", file)
            loading = subprocess.check_output([sys.executable, "-c", _LOAD, file])
            result["load_s"], result["resident"] = map(float, loading.split())
            built["tuned"] = tw.load(file)
    best = built.get("tuned", built["untuned"])
    result["weights"], result["arena"] = (
        manifest_of(best).weight_bytes,
        manifest_of(best).arena_bytes,
    )

    feeds = {info.name: example(info.name, tuple(info.shape), _UNSEEN) for info in best.inputs}
    runners: dict[str, Callable[[], Any]] = {n: partial(m.run, feeds) for n, m in built.items()}
    for peer in PEERS:
        try:
            runners[peer] = open_peer(peer, str(path), feeds, threads)
        except tw.TilewrightError:  # OpenVINO reads no QOperator file
            print(f"{peer} refuses {name}", file=sys.stderr)
    expected = runners["onnxruntime"]()
    result["error"] = max(output_error(m.run(feeds), expected) for m in built.values())
    if default := runners.get("openvino-default"):
        result["default_error"] = output_error(default(), expected)
    if isinstance(model.file, Quantized):
        exact = open_peer("onnxruntime", str(model.file.source.path()), feeds, threads)()[0]
        gaps = {who: np.linalg.norm(run()[0] - exact) for who, run in runners.items()}
        result["distance"] = {who: float(gap / np.linalg.norm(exact)) for who, gap in gaps.items()}
        result["file"] = path.stat().st_size
    elif with_torch:
        runners |= _torch_runners(model, feeds, threads)
    result["ms"] = {n: 1e3 * s for n, s in latencies(runners).items()}
    kernels = time_kernels(best, feeds).kernels
    return result | {"kernels": [vars(kernel) for kernel in kernels]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", help=f"'others', 'quantized', 'reduced', or some of: {' '.join(MODELS)}"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--trials", type=int, default=500, help="0 times the defaults alone")
    parser.add_argument("--target", default="host", help="one that this machine can run")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--output", type=Path, default=FOLDER / "results.jsonl")
    args = parser.parse_args()
    groups = {"others": OTHERS, "quantized": QUANTIZED, "reduced": REDUCED}
    if args.target in _ONEDNN_LEVELS:
        os.environ["ONEDNN_MAX_CPU_ISA"] = _ONEDNN_LEVELS[args.target]
    names = [m.name for name in args.names for m in groups.get(name) or [MODELS[name]]]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    results = []
    for name in names or [model.name for model in HEADLINE + QUANTIZED]:
        for threads in args.threads:
            # A process for each, so that no runtime's threads or memory linger into the next.
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                options = args.trials, not args.no_torch, args.target
                results.append(fresh.submit(measure, name, threads, *options).result())
            with args.output.open("a") as file:
                print(json.dumps(results[-1]), file=file)
            times = ", ".join(f"{who} {ms:.2f}" for who, ms in results[-1]["ms"].items())
            print(f"{name} on {threads}: {times} ms", file=sys.stderr, flush=True)
    print(render(results))


if __name__ == "__main__":
    main()
