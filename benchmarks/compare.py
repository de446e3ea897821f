"""Tunes each model from nothing, builds it, and times it in turn with its peers.

    python -m benchmarks.compare [NAME ...] [--threads 1 2] [--trials 500] [--no-torch]

Each result is added to a JSON Lines file as it comes, and `benchmarks.table` renders that file.
"""

import argparse
import json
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
from benchmarks.models import CACHE, HEADLINE, MODELS, OTHERS, Benchmark, example
from benchmarks.table import render
from tilewright.bench import report
from tilewright.bench.peers import PEERS, open_peer, output_error
from tilewright.runtime.model import manifest_of
from tilewright.timing import race
from tilewright.tuner.peaks import measure_peaks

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


def _command(*words: object) -> float:
    """Runs `tilewright` as a user would, and returns the seconds that it took."""
    start = time.perf_counter()
    program = Path(sys.executable).with_name("tilewright")
    done = subprocess.run([program, *map(str, words)], capture_output=True, text=True)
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


def measure(name: str, threads: int, trials: int, with_torch: bool) -> dict[str, Any]:
    model = MODELS[name]
    path, result = model.path(), {"model": name, "threads": threads, "trials": trials}
    built = {"untuned": tw.build(tw.from_onnx(path, dims=model.dims), threads=threads)}
    if trials:
        with tempfile.TemporaryDirectory() as folder:
            db, file = Path(folder, "bench.db"), Path(folder, "model.tw")
            dims = [f"--dim={dim}={size}" for dim, size in model.dims.items()]
            result["tune_s"] = _command(
                "tune", path, *dims, "--trials", trials, "--threads", threads, "--db", db
            )
            result["build_s"] = _command("build", "--db", db, "-o", file)
            loading = subprocess.check_output([sys.executable, "-c", _LOAD, file])
            result["load_s"], result["resident"] = map(float, loading.split())
            built["tuned"] = tw.load(file)
    best = built.get("tuned", built["untuned"])
    result["weights"], result["arena"] = (
        manifest_of(best).weight_bytes,
        manifest_of(best).arena_bytes,
    )

    feeds = {info.name: example(info.name, tuple(info.shape)) for info in best.inputs}
    runners: dict[str, Callable[[], Any]] = {n: partial(m.run, feeds) for n, m in built.items()}
    runners |= {peer: open_peer(peer, str(path), feeds, threads) for peer in PEERS}
    expected = runners["onnxruntime"]()
    result["error"] = max(output_error(m.run(feeds), expected) for m in built.values())
    runners |= _torch_runners(model, feeds, threads) if with_torch else {}
    result["ms"] = {n: 1e3 * s for n, s in race(runners, 7, threads).items()}
    kernels = report.per_kernel(best, feeds, measure_peaks(threads), runs=5)
    return result | {"kernels": [vars(kernel) for kernel in kernels]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"'others', or some of: {' '.join(MODELS)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--trials", type=int, default=500, help="0 times the defaults alone")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--output", type=Path, default=CACHE / "results.jsonl")
    args = parser.parse_args()
    names = [m.name for m in OTHERS] if args.names == ["others"] else args.names
    args.output.parent.mkdir(parents=True, exist_ok=True)
    results = []
    for name in names or [model.name for model in HEADLINE]:
        for threads in args.threads:
            # A process for each, so that no runtime's threads or memory linger into the next.
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                job = fresh.submit(measure, name, threads, args.trials, not args.no_torch)
                results.append(job.result())
            with args.output.open("a") as file:
                print(json.dumps(results[-1]), file=file)
            times = ", ".join(f"{who} {ms:.2f}" for who, ms in results[-1]["ms"].items())
            print(f"{name} on {threads}: {times} ms", file=sys.stderr, flush=True)
    print(render(results))


if __name__ == "__main__":
    main()
