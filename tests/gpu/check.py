"""Tests and times the CUDA target on this machine's GPU. This is `make gpu-check`.

Each part runs in a process of its own, under a time limit, so that no failure, crash or hang costs
another part's result. It needs no network, and Tilewright need not be installed.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_GRACE = 10  # seconds for an interrupted part to report what it has found
_PYTEST = "pytest -q -ra --tb=short --maxfail=20 -p xdist -n auto --maxprocesses 8"
_ENVIRONMENT = {
    "REAL_GPU": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # a machine's other plugins would only slow the start
}
# The names of test files and of benchmarks. What all else stands on comes first.
TESTS = (
    "cuda_tensors models functions many_arguments schedules tensor_cores transforms pytorch "
    "commands assembly"
)
TIMINGS = (
    "matmul-float32 matmul-float16 bert-float32 bert-float16 resnet50-float16 attention-float16 "
    "causal-float16"
)
GROUPS = {"tests": ["machine", *TESTS.split()], "timings": TIMINGS.split()}
PARTS = {
    "machine": "tests.gpu.machine",
    **{name: f"{_PYTEST} tests/gpu/test_{name}.py" for name in TESTS.split()},
    **{name: f"benchmarks.gpu {name}" for name in TIMINGS.split()},
}


def outcome_of(command, limit):
    """Run one part, which prints as it goes, and return how it ended."""
    part = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, cwd=ROOT, env=os.environ | _ENVIRONMENT, process_group=0
    )
    try:
        status = part.wait(limit)
    except subprocess.TimeoutExpired:
        part.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            part.wait(_GRACE)
        return "TIMED OUT"
    finally:
        # A process that is stuck in the driver may never end, so the wait for it is bounded too.
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(part.pid, signal.SIGKILL)
            part.wait(_GRACE)
    if status < 0:
        return f"CRASHED ({signal.strsignal(-status)})"
    return "FAILED" if status else "passed"


def check(commands, limit):
    """Run the parts in turn, print a summary, and return whether all of them passed."""
    outcomes, lines = [], []
    for name, command in commands.items():
        print(f"\n=== {name}", flush=True)
        start = time.monotonic()
        outcomes.append(outcome_of(command, limit))
        lines.append(f"{name}: {outcomes[-1]} after {time.monotonic() - start:.0f} s")
        print(f"=== {lines[-1]}", flush=True)
    print(f"\n=== {outcomes.count('passed')} of {len(lines)} parts passed", *lines, sep="\n")
    return set(outcomes) == {"passed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join([*GROUPS, *PARTS])}")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each part")
    args = parser.parse_args()
    names = [name for word in args.parts or GROUPS for name in GROUPS.get(word, [word])]
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"There is no part {', '.join(unknown)}. See --help.")
    commands = {name: [sys.executable, "-m", *PARTS[name].split()] for name in names}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part ends too
    sys.exit(0 if check(commands, args.limit) else 1)


if __name__ == "__main__":
    main()
