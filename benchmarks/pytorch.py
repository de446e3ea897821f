"""PyTorch models, untuned: eager mode, our `torch.compile` back end, `from_torch` and others.

python -m benchmarks.pytorch [--threads N] [--no-compile] [--no-onnx] NAME ...

The first table has the milliseconds of eager mode, and of the back end by default and with
`freeze`. The second compares `from_torch` with the ONNX route and with PyTorch's own back end.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._inductor.config

import tilewright as tw
from benchmarks.models import MODELS, example
from tilewright.bench.peers import output_error
from tilewright.bench.timing import latencies
from tilewright.compiler.compilation import Compilation

ROUNDS = 25


def loaded(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    torch.compiler.reset()
    model = MODELS[name].torch
    return model.module(), tuple(torch.from_numpy(example(*item)) for item in model.inputs.items())


def backend_row(name: str, threads: int) -> str:
    module, inputs = loaded(name)

    def compiled(**options: bool) -> Any:  # of a copy, or both forms would share their weights
        return torch.compile(copy.deepcopy(module), backend="tilewright", options=options)

    forms = {"eager": module, "default": compiled(), "freeze": compiled(freeze=True)}
    wanted, *found = (form(*inputs).numpy() for form in forms.values())
    error = output_error(found, [wanted] * 2)
    runners = {key: partial(form, *inputs) for key, form in forms.items()}
    eager, *ours = latencies(runners, ROUNDS).values()
    cells = [f"{1e3 * own:.1f}" for own in (eager, *ours)] + [f"{eager / own:.2f}" for own in ours]
    return f"| {name} | {' | '.join(cells)} | {error:.0e} |"


def import_row(name: str, threads: int, with_compile: bool) -> str:
    model, (module, inputs) = MODELS[name], loaded(name)
    routes = {
        "ours": tw.from_torch(module, inputs),
        "onnx": tw.from_onnx(model.path(), dims=model.dims),
    }
    ours, theirs = (Compilation(route).tasks for route in routes.values())
    keys = {task.key for task in theirs}
    shared = sum(t.flops * t.calls for t in ours if t.key in keys) / sum(
        t.flops * t.calls for t in ours
    )

    direct, by_onnx = (tw.build(route, threads=threads) for route in routes.values())
    feeds = {info.name: example(info.name, tuple(info.shape)) for info in by_onnx.inputs}
    runners: dict[str, Callable[[], Any]] = {
        "ours": partial(direct, *inputs),
        "onnx": partial(by_onnx.run, feeds),
    }
    if with_compile:
        compiled = torch.compile(module, mode="max-autotune")
        runners["compiled"] = partial(compiled, *inputs)
    error = output_error(direct(*inputs), [module(*inputs).numpy()])
    with torch._inductor.config.patch(freezing=True):
        own, *others = latencies(runners, ROUNDS).values()
    ratios = " | ".join(f"{seconds / own:.2f}" for seconds in others)
    return f"| {name} | {1e3 * own:.1f} | {ratios} | {shared:.0%} | {error:.0e} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-compile", action="store_true", help="leave out PyTorch's back end")
    parser.add_argument("--no-onnx", action="store_true", help="leave out the second table")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    print("| Model | Eager, ms | Default, ms | `freeze`, ms | Default | `freeze` | Error |")
    for name in options.names:
        print(backend_row(name, options.threads), flush=True)
    for name in () if options.no_onnx else options.names:
        print(import_row(name, options.threads, not options.no_compile), flush=True)
