"""Products, attention, BERT and ResNet-50 on a GPU, beside PyTorch at the same precision.

    python -m benchmarks.gpu [--seconds 40] [NAME ...]

All tensors stay on the GPU, and times are taken by events. Products are set beside cuBLAS with TF32
off, and the rest beside `torch.compile` with CUDA graphs. The networks have random weights and a
batch of 1. Attention has 4 × 16 heads of 64, and 2,048 tokens. Errors are against float32.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import tilewright as tw
from benchmarks.networks import Bert, resnet50
from tilewright.backend.interface import Call
from tilewright.base.dtypes import numpy_type
from tilewright.bench.timing import time_in_turn
from tilewright.compiler.assembly.kernels import compile_kernels
from tilewright.compiler.building import stored_knobs
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import Task
from tilewright.frontend.torch.node import array_of
from tilewright.ir import IRModule
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of
from tilewright.schedule.knobs import Knobs
from tilewright.torch_backend.devices import gpu_target, run_in_stream
from tilewright.tuner.measure.sample import ERROR_BUDGET, row_error

_REPEATS, _ROUNDS = 10, 9
_MOST_ERROR = {torch.float32: ERROR_BUDGET, torch.float16: 0.02}


class Setup(NamedTuple):
    target: str
    db: str
    budget: Mapping[str, float]
    peer: str = "cuda"  # PyTorch's device


class Row(NamedTuple):
    seconds: list[float]  # untuned, tuned, and PyTorch's
    error: float
    instructions: set[str]


class _Product(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left @ right


class _Attention(torch.nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)


def _by_events(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_REPEATS):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _REPEATS


def _row(timers: Sequence[Callable[[], float]], errors: list[float], instructions: set[str]) -> Row:
    seconds = np.median(time_in_turn(timers, rounds=_ROUNDS), axis=0).tolist()
    return Row(seconds, max(errors), instructions - {""})


def _tuned(setup: Setup, module: IRModule) -> tuple[Compilation, dict[Task, Knobs]]:
    compilation = Compilation(module, Settings.of(setup.target)).attached()
    if not all(setup.budget.values()):
        return compilation, {}
    tw.tune(module, db=setup.db, target=setup.target, **setup.budget)
    return compilation, stored_knobs(compilation, setup.db)


def matmul(setup: Setup, dtype: torch.dtype, size: int = 4096) -> Row:
    operands = tuple(torch.randn(size, size).to(dtype) for _ in range(2))
    compilation, best = _tuned(setup, tw.from_torch(_Product().eval(), operands))
    left, right = (each.to(setup.peer) for each in operands)
    exact, timers, errors = array_of(left.float() @ right.float()), [], []
    for knobs in ({}, best):
        ((task, kernel),) = compile_kernels(compilation.tasks, knobs).items()
        arrays = [array_of(operands[n]) for n in kernel.arguments]
        result = np.zeros((size, size), numpy_type(task.func.outputs[0].dtype))
        ours = task.backend.runner(kernel, Call(arrays, [result], []))
        errors.append(row_error(ours.run()[0], exact))
        timers.append(partial(ours.time, _REPEATS))
    return _row([*timers, partial(_by_events, lambda: left @ right)], errors, {kernel.instruction})


@torch.no_grad()
def network(setup: Setup, dtype: torch.dtype, exact: torch.nn.Module, *xs: torch.Tensor) -> Row:
    narrow = copy.deepcopy(exact.eval()).to(dtype)
    given = [x.to(dtype) if x.is_floating_point() else x for x in xs]
    compilation, best = _tuned(setup, tw.from_torch(narrow, tuple(given)))
    builds, given = list(map(compilation.build, ({}, best))), [x.to(setup.peer) for x in given]
    ours = [partial(run_in_stream, built, given) for built in builds]
    theirs = partial(torch.compile(narrow.to(setup.peer), mode="reduce-overhead"), *given)
    for _ in range(3):  # it compiles, and then records its graph
        theirs()
    expected = array_of(exact.to(setup.peer)(*(x.to(setup.peer) for x in xs)))
    errors = [row_error(array_of(run()[0]), expected) for run in ours]
    instructions = {kernel.instruction for kernel in manifest_of(builds[-1]).kernels}
    return _row([partial(_by_events, run) for run in (*ours, theirs)], errors, instructions)


def _bert(setup: Setup, dtype: torch.dtype) -> Row:
    return network(setup, dtype, Bert(), torch.randint(9999, (1, 128)))


def _resnet50(setup: Setup, dtype: torch.dtype) -> Row:
    return network(setup, dtype, resnet50(), torch.randn(1, 3, 224, 224))


def _attention(setup: Setup, dtype: torch.dtype, is_causal: bool) -> Row:
    return network(setup, dtype, _Attention(is_causal), *torch.randn(3, 4, 16, 2048, 64))


Work = tuple[torch.dtype, Callable[[Setup, torch.dtype], Row]]
WORK: dict[str, Work] = {
    "matmul-float32": (torch.float32, matmul),
    "matmul-float16": (torch.float16, matmul),
    "bert-float32": (torch.float32, _bert),
    "bert-float16": (torch.float16, _bert),
    "resnet50-float16": (torch.float16, _resnet50),
    "attention-float16": (torch.float16, partial(_attention, is_causal=False)),
    "causal-float16": (torch.float16, partial(_attention, is_causal=True)),
}


def report(setup: Setup, work: Mapping[str, Work]) -> bool:
    """Print a row for each comparison as it ends, and return whether all results were right."""
    print("| | Untuned, ms | Tuned, ms | PyTorch, ms | Its time over ours | Error | Instructions |")
    print("|---" + "|--:" * 5 + "|---|")
    are_right = []
    for name, (dtype, compare) in work.items():
        (untuned, ours, theirs), error, instructions = compare(setup, dtype)
        are_right.append(error <= _MOST_ERROR[dtype])
        times = f"{1e3 * untuned:.3f} | {1e3 * ours:.3f} | {1e3 * theirs:.3f} | {theirs / ours:.2f}"
        verdict = f"{error:.0e}" if are_right[-1] else f"{error:.0e}, WRONG"
        print(f"| {name} | {times} | {verdict} | {' '.join(instructions)} |", flush=True)
    return all(are_right)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(WORK)}")
    parser.add_argument("--seconds", type=float, default=40, help="of tuning each; 0 for none")
    args = parser.parse_args()
    if not (torch.cuda.is_available() and (target := gpu_target())):
        sys.exit("This needs a GPU of sm_80 or later, and a PyTorch that is built for CUDA.")
    print(f"{torch.cuda.get_device_name()}, as {target}. PyTorch {torch.__version__}.\n")
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(target, f"{folder}/a.db", {"time": args.seconds})
        sys.exit(0 if report(setup, {name: WORK[name] for name in args.names or WORK}) else 1)


if __name__ == "__main__":
    main()
