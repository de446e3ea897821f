"""A large matmul and a BERT-sized encoder on a GPU, briefly tuned, beside PyTorch in float32.

    python -m benchmarks.gpu [--seconds 45]

The matmul is timed by events, with its operands on the device. The encoder is timed by the host's
clock, from arrays in the host's memory to arrays there. PyTorch's TF32 is off.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import tilewright as tw
from tilewright.compiler.building import compile_task, stored_knobs
from tilewright.runtime.cuda import UNTRIED, open_device
from tilewright.settings import Settings
from tilewright.target import latest_gpu_target
from tilewright.tasks import extract_tasks
from tilewright.timing import race
from tilewright.transform.pipeline import optimize
from tilewright.tuner.runners import GpuRunner
from tilewright.tuner.sample import ERROR_BUDGET, Sample, row_error

Row = tuple[float, float, float]  # our seconds, PyTorch's, and our error
_REPEATS = 10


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


def matmul(
    target: str, db: str, budget: dict[str, float], size: int = 4096, peer: str = "cuda"
) -> Row:
    operands = torch.randn(size, size), torch.randn(size, size)
    module, settings = tw.from_torch(_Product().eval(), operands), Settings.of(target)
    tw.tune(module, db=db, target=target, **budget)
    (task,) = tasks = extract_tasks(optimize(module, settings))
    compiled = compile_task(task, stored_knobs(db, tasks, settings).knobs[task], settings)
    theirs = partial(torch.matmul, *(each.to(peer) for each in operands))
    sample = Sample([], [each.numpy() for each in operands], [theirs().cpu().numpy()], 0)
    arrays = [sample.inputs[n] for n in compiled.arguments]
    ours = GpuRunner(compiled, arrays, sample, task.own(settings))
    error, rounds = ours.error(), [(ours.time(_REPEATS), _by_events(theirs)) for _ in range(9)]
    return *map(statistics.median, zip(*rounds, strict=True)), error


def encoder(
    target: str,
    db: str,
    budget: dict[str, float],
    width: int = 768,
    layers: int = 12,
    peer: str = "cuda",
) -> Row:
    """Of 8 sequences of 128 tokens."""
    sizes, style = (
        (width, max(width // 64, 1), 4 * width),
        {"activation": "gelu", "batch_first": True},
    )
    network = torch.nn.Sequential(
        *(torch.nn.TransformerEncoderLayer(*sizes, **style) for _ in range(layers))
    ).eval()
    tokens = torch.randn(8, 128, width)
    module = tw.from_torch(network, (tokens,))
    tw.tune(module, db=db, target=target, **budget)
    ours = partial(tw.build(module, db=db, target=target), tokens.numpy())
    network.to(peer)

    @torch.no_grad()
    def theirs() -> np.ndarray:
        return network(tokens.to(peer)).cpu().numpy()

    times = race({"ours": ours, "theirs": theirs}, threads=1)
    return times["ours"], times["theirs"], row_error(ours()[0], theirs())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=45, help="of tuning, for each")
    parser.add_argument("--probe", action="store_true", help="only see that all is here")
    args = parser.parse_args()
    try:
        device = open_device("sm_80")
    except tw.TilewrightError as error:
        sys.exit(f"{error}\n{UNTRIED}")
    if not torch.cuda.is_available():
        sys.exit("This PyTorch cannot use the GPU. Install one that is built for CUDA.")
    target = latest_gpu_target(device.capability)
    print(f"{device.name}, as {target}. PyTorch {torch.__version__}.")
    if args.probe:
        return print(UNTRIED)
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    print(
        "\n| | Ours, ms | PyTorch, ms | Its time over ours | Aim | Error |\n|---" + "|--:" * 5 + "|"
    )
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for name, bout, aim in [("4096³ matmul", matmul, 0.8), ("Encoder", encoder, 1.0)]:
            ours, theirs, error = bout(target, f"{folder}/a.db", {"time": args.seconds})
            times = f"{1e3 * ours:.3f} | {1e3 * theirs:.3f} | {theirs / ours:.2f}"
            print(f"| {name} | {times} | {aim} | {error:.0e} |", flush=True)
            errors.append(error)
    return sys.exit(None if max(errors) <= ERROR_BUDGET else "A result is wrong.")


if __name__ == "__main__":
    main()
