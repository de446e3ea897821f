"""Large products, BERT and ResNet-50 on a GPU, briefly tuned, beside PyTorch at the same precision.

    python -m benchmarks.gpu [--seconds 40] [NAME ...]

All tensors stay on the GPU, and times are taken by events. Products are set beside cuBLAS with TF32
off. The networks have random weights and a batch of 1, and are set beside `torch.compile` with CUDA
graphs. Errors are against PyTorch in float32.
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
from tilewright.frontend.torch.node import array_of
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of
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
    ours: float  # seconds
    theirs: float
    error: float
    instructions: set[str]


class _Product(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left @ right


def _by_events(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_REPEATS):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _REPEATS


def _row(timers: Sequence[Callable[[], float]], error: float, instructions: set[str]) -> Row:
    ours, theirs = np.median(time_in_turn(timers, rounds=_ROUNDS), axis=0).tolist()
    return Row(ours, theirs, error, instructions - {""})


def matmul(setup: Setup, dtype: torch.dtype, size: int = 4096) -> Row:
    operands = tuple(torch.randn(size, size).to(dtype) for _ in range(2))
    module = tw.from_torch(_Product().eval(), operands)
    tw.tune(module, db=setup.db, target=setup.target, **setup.budget)
    compilation = Compilation(module, Settings.of(setup.target)).attached()
    knobs = stored_knobs(compilation, setup.db)
    ((task, kernel),) = compile_kernels(compilation.tasks, knobs).items()
    arrays = [array_of(operands[n]) for n in kernel.arguments]
    result = np.zeros((size, size), numpy_type(task.func.outputs[0].dtype))
    ours = task.backend.runner(kernel, Call(arrays, [result], []))
    left, right = (each.to(setup.peer) for each in operands)
    error = row_error(ours.run()[0], array_of(left.float() @ right.float()))
    timers = partial(ours.time, _REPEATS), partial(_by_events, lambda: left @ right)
    return _row(timers, error, {kernel.instruction})


@torch.no_grad()
def network(setup: Setup, dtype: torch.dtype, exact: torch.nn.Module, x: torch.Tensor) -> Row:
    narrow, given = (
        copy.deepcopy(exact.eval()).to(dtype),
        x.to(dtype) if x.is_floating_point() else x,
    )
    module = tw.from_torch(narrow, (given,))
    tw.tune(module, db=setup.db, target=setup.target, **setup.budget)
    built = tw.build(module, db=setup.db, target=setup.target)
    ours = partial(run_in_stream, built, [given := given.to(setup.peer)])
    theirs = partial(torch.compile(narrow.to(setup.peer), mode="reduce-overhead"), given)
    for _ in range(3):  # it compiles, and then records its graph
        theirs()
    error = row_error(array_of(ours()[0]), array_of(exact.to(setup.peer)(x.to(setup.peer))))
    instructions = {kernel.instruction for kernel in manifest_of(built).kernels}
    return _row([partial(_by_events, ours), partial(_by_events, theirs)], error, instructions)


Work = tuple[torch.dtype, Callable[[Setup, torch.dtype], Row]]
WORK: dict[str, Work] = {
    "matmul-float32": (torch.float32, matmul),
    "matmul-float16": (torch.float16, matmul),
    "bert-float16": (torch.float16, lambda *x: network(*x, Bert(), torch.randint(9999, (1, 128)))),
    "resnet50-float16": (
        torch.float16,
        lambda *x: network(*x, resnet50(), torch.randn(1, 3, 224, 224)),
    ),
}


def report(setup: Setup, work: Mapping[str, Work]) -> bool:
    """Print a row for each comparison as it ends, and return whether all results were right."""
    print("| | Ours, ms | PyTorch, ms | Its time over ours | Error | Instructions |")
    print("|---" + "|--:" * 4 + "|---|")
    are_right = []
    for name, (dtype, compare) in work.items():
        ours, theirs, error, instructions = compare(setup, dtype)
        are_right.append(error <= _MOST_ERROR[dtype])
        times = f"{1e3 * ours:.3f} | {1e3 * theirs:.3f} | {theirs / ours:.2f}"
        verdict = f"{error:.0e}" if are_right[-1] else f"{error:.0e}, WRONG"
        print(f"| {name} | {times} | {verdict} | {' '.join(instructions)} |", flush=True)
    return all(are_right)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(WORK)}")
    parser.add_argument("--seconds", type=float, default=40, help="of tuning, for each")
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
