"""Times the whole `build` command, untuned: with an empty cache, and then again.

    python -m benchmarks.builds [NAME ...] [--against CHECKOUT] [--latency] [--repeats 1]

Each build is a new process, and each figure is the median of the repeats. The other checkout also
starts with an empty cache, and the ratios are our times over its time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import breadth
from benchmarks.breadth import Case
from benchmarks.models import MODELS, dim_flags
from tilewright.bench.timing import latencies

_OURS = Path(tw.__file__).parents[1]
_BUILD = "from tilewright.cli.main import build_main; build_main()"
_ROUNDS = 11
CASES = {name: Case(model.path, model.dims) for name, model in MODELS.items()} | breadth.CASES


def _build(checkout: Path, cache: Path, flags: list[str], output: Path) -> float:
    """Run one checkout's `build`, and return the seconds that it took."""
    env = os.environ | {"PYTHONPATH": str(checkout.resolve()), "TILEWRIGHT_CACHE": str(cache)}
    command, start = [sys.executable, "-P", "-c", _BUILD, *flags, "-o", output], time.perf_counter()
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def _row(case: Case, folder: Path, args: argparse.Namespace) -> list[str]:
    flags = [str(case.path()), *dim_flags(case.dims)]
    flags += [f"--threads={args.threads}"] if args.threads else []
    files = {"ours": folder / "ours.tw", "theirs": folder / "theirs.tw"}
    checkouts = [("ours", _OURS)] * 2 + ([("theirs", args.against)] if args.against else [])
    times = [
        [_build(checkout, folder / f"{who}{n}", flags, files[who]) for who, checkout in checkouts]
        for n in range(args.repeats)
    ]
    first, repeated, *other = np.median(times, axis=0)
    cells = [f"{first:.1f}", f"{repeated:.1f}"]
    for theirs in other:
        cells += [f"{theirs:.1f}", f"{first / theirs:.2f}", f"{repeated / theirs:.2f}"]
    if args.latency:
        with tw.load(files["ours"]) as ours, tw.load(files["theirs"]) as theirs:
            feeds = case.feeds_for(ours)
            runs = {"ours": partial(ours.run, feeds), "theirs": partial(theirs.run, feeds)}
            own, its = latencies(runs, _ROUNDS).values()
        cells += [f"{1e3 * own:.1f}", f"{own / its:.3f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(CASES)}")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--latency", action="store_true", help="also run the two builds in turn")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--threads", type=int, help="of the built models")
    args = parser.parse_args()
    if args.latency and not args.against:
        parser.error("--latency needs --against.")
    if args.against and not (args.against / "tilewright").is_dir():
        parser.error(f"{args.against} is not a checkout of Tilewright.")
    headings = ["First, s", "Repeated, s"]
    headings += ["The other, s", "Ratio, first", "Ratio, repeated"] if args.against else []
    headings += ["Run, ms", "Ratio, run"] if args.latency else []
    print(f"| Model | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    for name in args.names or ("resnet50", "piper", "kokoro"):
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {' | '.join(_row(CASES[name], Path(folder), args))} |", flush=True)


if __name__ == "__main__":
    main()
