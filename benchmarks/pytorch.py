"""Untuned builds straight from PyTorch, beside eager, their ONNX route and `torch.compile`.

python -m benchmarks.pytorch [--no-compile] NAME ...
"""

import sys
from functools import partial

import torch
import torch._inductor.config

import tilewright as tw
from benchmarks.models import MODELS, example
from tilewright.bench.peers import output_error
from tilewright.tasks import extract_tasks
from tilewright.timing import race
from tilewright.transform.pipeline import optimize


def row(name: str, with_compile: bool) -> str:
    model = MODELS[name]
    module = model.torch.module()
    inputs = tuple(torch.from_numpy(example(*item)) for item in model.torch.inputs.items())
    routes = {
        "ours": tw.from_torch(module, inputs),
        "onnx": tw.from_onnx(model.path(), dims=model.dims),
    }
    ours, theirs = (extract_tasks(optimize(route)) for route in routes.values())
    keys = {task.key for task in theirs}
    shared = sum(t.flops * t.calls for t in ours if t.key in keys) / sum(
        t.flops * t.calls for t in ours
    )

    direct, by_onnx = (tw.build(route, threads=1) for route in routes.values())
    feeds = {info.name: example(info.name, tuple(info.shape)) for info in by_onnx.inputs}
    runners = {"ours": partial(direct, *inputs), "onnx": partial(by_onnx.run, feeds)}
    if with_compile:
        compiled = torch.compile(module, mode="max-autotune")
        runners["compiled"] = partial(compiled, *inputs)
    error = output_error(direct(*inputs), [module(*inputs).numpy()])
    own, *others = race(runners, 25, 1).values()
    ratios = " | ".join(f"{seconds / own:.2f}" for seconds in others)
    return f"| {name} | {1e3 * own:.1f} | {ratios} | {shared:.0%} | {error:.0e} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with torch._inductor.config.patch(freezing=True):
        for name in (word for word in sys.argv[1:] if word != "--no-compile"):
            print(row(name, "--no-compile" not in sys.argv), flush=True)
