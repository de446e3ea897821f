"""Tunes models within an error, and judges every plan on fresh inputs, beside the peers.

    python -m benchmarks.precision [NAME ...] [--threads 1] [--trials 500]

The peers are ONNX Runtime on the file that its quantiser writes, and OpenVINO as it runs by
default. Times are in turn, and relative to our tuned float32 build.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.models import MODELS, Quantized
from benchmarks.samples import Feed, samples
from tilewright.bench.error import PooledError
from tilewright.bench.peers import open_peer
from tilewright.bench.timing import latencies
from tilewright.runtime.model import manifest_of

NAMES = "minilm", "bert", "distilgpt2", "vit", "resnet50"
BUDGETS = 0.003, 0.01, 0.05
_TUNED_FOR, _SAMPLES, _FRESH = 0.01, 24, 40


def _meaning(name: str, feeds: list[Feed], found: list[np.ndarray], exact: list[np.ndarray]) -> str:
    """Return what an error comes to in the model's own terms."""
    if name not in ("minilm", "bert"):
        same = np.mean([a.argmax(-1) == b.argmax(-1) for a, b in zip(found, exact, strict=True)])
        return f"top-1 {same:.1%}"

    def embedded(states: list[np.ndarray]) -> np.ndarray:
        means = np.array(
            [f["attention_mask"][0] @ x[0] for f, x in zip(feeds, states, strict=True)]
        )
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    ours, theirs = embedded(found), embedded(exact)
    nearest = [(each @ each.T - np.eye(len(each))).argmax(1) for each in (ours, theirs)]
    cosine, same = (ours * theirs).sum(1).min(), np.mean(nearest[0] == nearest[1])
    return f"least cosine {cosine:.5f}, nearest neighbour {same:.1%}"


def _peer(peer: str, path: Path, feed: Feed, threads: int) -> Callable[[Feed], Any]:
    run = open_peer(peer, str(path), own := {n: x.copy() for n, x in feed.items()}, threads)
    return lambda given: [np.copyto(own[name], x) for name, x in given.items()] and run()


def measure(name: str, threads: int, trials: int) -> None:
    model, fresh = MODELS[name], samples(name, _FRESH, fresh=True)
    module, options = model.imported(), {"threads": threads}
    with tempfile.TemporaryDirectory() as folder:
        options["db"] = Path(folder, "bench.db")
        inputs = samples(name, _SAMPLES)
        result = tw.tune(module, trials=trials, inputs=inputs, error=_TUNED_FOR, **options)
        built = {f"{budget:g}": tw.build(module, error=budget, **options) for budget in BUDGETS}
        built = {"float32": tw.build(module, **options)} | built
    form = "qdq" if name == "resnet50" else "dynamic"
    quantized = replace(model, name=f"{name}-real-{form}", file=Quantized(model, form, inputs))
    runs = {who: each.run for who, each in built.items()} | {
        "ONNX Runtime, int8": _peer("onnxruntime", quantized.path(), fresh[0], threads),
        "OpenVINO by default": _peer("openvino-default", model.path(), fresh[0], threads),
    }
    times = latencies({who: partial(run, fresh[0]) for who, run in runs.items()})
    strict = tw.build(module, threads=threads, math="strict")
    exact = [strict.run(feed)[0] for feed in fresh]
    print(f"\n{name}, tuned in {result.seconds:.0f} s with {result.failed} failed trials:\n")
    print("| Build | ms | Speed | Error held out | Fresh | That is |\n|---|--:|--:|--:|--:|---|")
    for who, run in runs.items():
        found, error = [np.array(run(feed)[0]) for feed in fresh], PooledError()
        for ours, theirs in zip(found, exact, strict=True):
            error.add([ours], [theirs])
        held_out = manifest_of(built[who]).error if who in built else None
        cells = f"{1e3 * times[who]:.1f}", f"{times['float32'] / times[who]:.2f}"
        errors = f"{held_out:.2g}" if held_out else "", f"{error.value:.2g}"
        print(
            f"| {' | '.join((who, *cells, *errors, _meaning(name, fresh, found, exact)))} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(NAMES)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, default=500)
    args = parser.parse_args()
    for name in args.names or NAMES:
        measure(name, args.threads, args.trials)


if __name__ == "__main__":
    main()
