"""The operators of `examples/custom_ops.py`, tuned, beside their unscheduled loops and PyTorch."""

import tempfile
from functools import partial

import numpy as np
import torch

import tilewright as tw
from examples.custom_ops import gated_mlp, l1_distance
from tilewright.bench.peers import output_error
from tilewright.compiler.assemble import Assembly
from tilewright.compiler.single import compile_kernel
from tilewright.ir import Constant
from tilewright.schedule.plan import Loop, Nest, Schedule
from tilewright.settings import Settings
from tilewright.tasks import extract_tasks
from tilewright.timing import race


def _unscheduled(module: tw.ir.IRModule) -> tw.Model:
    """The loops as they are written, with no vectors, tiles or packing."""
    (task,) = extract_tasks(module)
    nests = (Nest(s, tuple(map(Loop, (*s.axes, *s.reduce_axes)))) for s in task.func.stages)
    settings = Settings.of(threads=1)
    kernel = compile_kernel(Schedule(task.func, tuple(nests)), settings.target)
    return tw.Model(Assembly(module, {task: kernel}, settings).artifact())


def main(db: str) -> None:
    torch.set_num_threads(1)
    shapes = (128, 512), (1000, 512), (512, 1376), (512, 1376), (1376, 512)
    x, y, gate, up, down = (torch.randn(shape) / 20 for shape in shapes)
    weights = [Constant(np.asarray(w)) for w in (gate, up, down)]
    cases = [
        (l1_distance, (x, y), [], partial(torch.cdist, x, y, p=1)),
        (gated_mlp, (x,), weights, lambda: (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down),
    ]
    for define, inputs, constants, eager in cases:
        module = tw.from_te(define, *inputs, *constants)
        tw.tune(module, trials=40, db=db, threads=1)
        builds = {"ours": tw.build(module, db=db, threads=1), "loops": _unscheduled(module)}
        error = max(output_error(model(*inputs), [eager().numpy()]) for model in builds.values())
        runners = {name: partial(model, *inputs) for name, model in builds.items()}
        ours, loops, theirs = race(runners | {"eager": eager}, 3, 1).values()
        ratios = f"{loops / ours:.0f} | {theirs / ours:.2f}"
        print(f"| {define.__name__} | {1e3 * ours:.1f} | {ratios} | {error:.0e} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/a.db")
