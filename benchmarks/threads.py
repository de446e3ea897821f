"""ResNet-50 and BERT with default schedules on more and more threads, in turn with ONNX Runtime.

    python -m benchmarks.threads [--threads 1 2 4 8 16] [FILE.onnx ...]

The networks have random weights and a batch of 1. The FMA column is the measured peak of so many
threads over that of one. Where it stops growing, the further threads share cores.
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tilewright as tw
from tilewright.backend.peaks import measure_peaks
from tilewright.bench.inputs import sample_inputs
from tilewright.bench.peers import open_peer, output_error
from tilewright.bench.timing import latencies

_ROUNDS = 5


def exported(folder: Path) -> list[Path]:
    """Write both networks as ONNX files, and return their paths."""
    import torch

    from benchmarks.networks import Bert, resnet50

    torch.manual_seed(0)
    networks = {
        folder / "resnet50.onnx": (resnet50(), torch.randn(1, 3, 224, 224)),
        folder / "bert.onnx": (Bert(), torch.randint(9999, (1, 128))),
    }
    for path, (network, x) in networks.items():
        torch.onnx.export(network.eval(), (x,), path, external_data=False, verbose=False)
    return list(networks)


def report(paths: Sequence[Path], counts: Sequence[int]) -> None:
    print(
        "| | Threads | FMA | Ours, ms | Speed-up | ONNX Runtime, ms | Its time over ours | Error |"
    )
    print("|---" + "|--:" * 7 + "|")
    for path in paths:
        module, first = tw.from_onnx(path), None
        for threads in counts:
            with tw.build(module, threads=threads) as built:
                feeds = sample_inputs(built)
                peer = open_peer("onnxruntime", str(path), feeds, threads)
                error = output_error(built.run(feeds), peer())
                runs = {"ours": partial(built.run, feeds), "theirs": peer}
                ours, theirs = latencies(runs, _ROUNDS).values()
            first = first or ours
            peak = measure_peaks(threads).flops / measure_peaks(counts[0]).flops
            times = f"{1e3 * ours:.1f} | {first / ours:.1f} | {1e3 * theirs:.1f}"
            print(
                f"| {path.stem} | {threads} | {peak:.1f} | {times} | {theirs / ours:.2f} "
                f"| {error:.0e} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="other models, with fixed shapes")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report(args.files or exported(Path(folder)), args.threads)


if __name__ == "__main__":
    main()
