"""The operators of `examples/custom_ops.py`, tuned, beside their unscheduled loops and PyTorch."""

import tempfile
from functools import partial

import numpy as np
import torch

import tilewright as tw
from examples.custom_ops import gated_mlp, l1_distance
from tilewright.backend.cpu import CpuBackend
from tilewright.bench.peers import output_error
from tilewright.bench.timing import latencies
from tilewright.compiler.assembly.assemble import Assembly
from tilewright.compiler.tasks.extraction import extract_tasks
from tilewright.ir import Constant, PrimFunc
from tilewright.options.settings import Settings
from tilewright.schedule.knobs import DEFAULTS, Chooser, Space
from tilewright.schedule.plan import Loop, Nest, Schedule


class _Unscheduled(CpuBackend):
    """This back end keeps the loops as they are written, with no vectors, tiles or packing."""

    def schedule(self, func: PrimFunc, chooser: Chooser = DEFAULTS) -> tuple[Schedule, Space]:
        nests = (Nest(s, tuple(map(Loop, (*s.axes, *s.reduce_axes)))) for s in func.stages)
        # The cache tells schedules apart by their knobs, so this one needs a knob of its own.
        return Schedule(func, tuple(nests)), Space(self.settings, chosen={"unscheduled": True})


def _unscheduled(module: tw.ir.IRModule) -> tw.Model:
    settings = Settings.of(threads=1)
    tasks = extract_tasks(module, {"cpu": _Unscheduled(settings)}, {})
    return tw.Model(Assembly(module, tasks, {}, settings).artifact())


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
        ours, loops, theirs = latencies(runners | {"eager": eager}, 3).values()
        ratios = f"{loops / ours:.0f} | {theirs / ours:.2f}"
        print(f"| {define.__name__} | {1e3 * ours:.1f} | {ratios} | {error:.0e} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/a.db")
