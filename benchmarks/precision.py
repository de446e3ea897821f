"""Tunes models within an error, and judges the plans on fresh inputs.

    python -m benchmarks.precision [NAME ...] [--threads 1] [--trials 200]
                                   [--target host] [--error 0.01]

Each model is tuned in `l2`, then once more to see how soon a second run begins its trials, and
then in the measure of its own task. The peers are ONNX Runtime on the file that its quantiser
writes, and OpenVINO as it runs by default; for another target than the host, only the first
tuning is made, with no peers. Times are in turn, and relative to our tuned float32 build.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.models import MODELS, Benchmark, Quantized, dim_flags
from benchmarks.samples import Feed, samples
from tilewright.bench.error import PooledError
from tilewright.bench.measures import errors_on, sensible_measures
from tilewright.bench.peers import open_peer
from tilewright.bench.samples import Samples
from tilewright.bench.timing import latencies
from tilewright.runtime.model import manifest_of
from tilewright.tuner.progress import SEARCHING

# The measure of each model's task, a budget in it, and the samples that such a budget needs.
TASKS = {
    "minilm": ("cosine", 0.002, 24),
    "bert": ("cosine", 0.002, 24),
    "distilgpt2": ("top1", 0.02, 24),
    "vit": ("max", 0.1, 24),
    "resnet50": ("top1", 0.1, 64),
    "reranker": ("max", 0.1, 24),
    "whisper-encoder": ("cosine", 0.01, 12),
}
BUDGETS = 0.003, 0.01, 0.05
_FRESH = 40


def _tune(model: Benchmark, *flags: object) -> tuple[dict[str, Any], float | None]:
    """Run `tune`. Return its result, and the seconds until its search began."""
    command = [sys.executable, "-c", "from tilewright.cli.main import tune_main; tune_main()"]
    command += map(str, [model.path(), *dim_flags(model.dims), *flags, "--json"])
    start, waited, pipes = time.monotonic(), None, {"stdout": -1, "stderr": -1, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        for line in process.stderr:
            print(line, end="", file=sys.stderr)
            waited = waited or (time.monotonic() - start if SEARCHING in line else None)
        return json.loads(process.stdout.read()), waited


def _peer(peer: str, path: Path, feed: Feed, threads: int) -> Callable[[Feed], Any]:
    run = open_peer(peer, str(path), own := {n: x.copy() for n, x in feed.items()}, threads)
    return lambda given: [np.copyto(own[name], x) for name, x in given.items()] and run()


def _peers(model: Benchmark, inputs: list[Feed], threads: int) -> dict[str, Callable[[Feed], Any]]:
    form = "qdq" if model.name == "resnet50" else "dynamic"
    small = replace(model, name=f"{model.name}-real-{form}", file=Quantized(model, form, inputs))
    return {
        "ONNX Runtime, int8": _peer("onnxruntime", small.path(), inputs[0], threads),
        "OpenVINO by default": _peer("openvino-default", model.path(), inputs[0], threads),
    }


def measure(name: str, threads: int, trials: int, target: str, error: float) -> None:
    model, (own, budget, count) = MODELS[name], TASKS[name]
    module, inputs = model.imported(), samples(name, count)
    with tempfile.TemporaryDirectory() as folder:
        for number, feed in enumerate(inputs):
            np.savez(Path(folder, f"{number:03}.npz"), **feed)
        options = {"threads": threads, "target": target, "db": Path(folder, "bench.db")}
        flags = [f"--{key}={value}" for key, value in (options | {"inputs": folder}).items()]
        result, _ = _tune(model, *flags, "--error", error, "--trials", trials)
        built = {"float32": tw.build(module, **options)}
        built |= {f"l2 {each:g}": tw.build(module, error=each, **options) for each in BUDGETS}
        again = ""
        if target == "host":
            _, waited = _tune(model, *flags, "--error", error, "--trials", 1)
            again = f"A second run began its trials after {waited:.1f} s. "
            _tune(model, *flags, "--error", budget, "--measure", own, "--trials", 1)
            built[f"{own} {budget:g}"] = tw.build(module, error=budget, **options)
    runs = {who: each.run for who, each in built.items()}
    runs |= _peers(model, inputs, threads) if target == "host" else {}
    times = latencies({who: partial(run, inputs[0]) for who, run in runs.items()})
    strict = tw.build(module, threads=threads, math="strict")
    names = sensible_measures(strict.outputs, own)
    print(
        f"\n{name}, tuned in {result['seconds']:.0f} s with {result['failed']} failed trials. "
        f"{again}On fresh inputs:\n\n"
        f"| Build | ms | Speed | Promised | {' | '.join(names)} |\n|---|{'--:|' * (3 + len(names))}"
    )
    with Samples(samples(name, _FRESH, fresh=True), strict) as fresh:
        for who, run in runs.items():
            cells = [who, f"{1e3 * times[who]:.1f}", f"{times['float32'] / times[who]:.2f}"]
            if who in built:
                errors = errors_on(built[who], fresh, names).values()
                cells += [
                    f"{x:.2g}"
                    for x in (manifest_of(built[who]).error or 0, *(e.value for e in errors))
                ]
            else:
                pooled = PooledError()
                for (feed,), expected in map(fresh.__getitem__, range(len(fresh))):
                    pooled.add(run(feed), expected)
                cells += ["", f"{pooled.value:.2g}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(TASKS)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--target", default="host")
    parser.add_argument("--error", type=float, default=0.01, help="of the first tuning")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*no record", tw.TilewrightWarning)
    for name in args.names or TASKS:
        measure(name, args.threads, args.trials, args.target, args.error)


if __name__ == "__main__":
    main()
