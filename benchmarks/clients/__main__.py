"""Runs published libraries as they are and under `tw.patch_onnxruntime`, and compares the results.

    make clients ARGS="[--threads N] [--classes | --manual] [NAME ...]"

It times each library's whole call. `--classes` checks every model class of Optimum instead, and
`--manual` runs the examples of docs/libraries.md. It exits with 1 if a result differs, or if a
session stays on ONNX Runtime.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from functools import partial
from typing import Any
from unittest import mock

import tilewright as tw
from benchmarks.clients import hugging_face, packages
from benchmarks.clients.work import Client, checked_error, expecting_builds
from tilewright.base.host import usable_cores
from tilewright.bench.timing import latencies

_ROUNDS = 5


def _timed(client: Client) -> str:
    expected = (theirs := client.load())()
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TILEWRIGHT_CACHE=empty),
    ):
        start = time.perf_counter()
        with expecting_builds() as builds:
            with tw.patch_onnxruntime(client.padding):
                found = (ours := client.load())()
            first = time.perf_counter() - start
            error = checked_error(found, expected, client.tolerance)
            times = latencies({"ours": ours, "theirs": theirs}, _ROUNDS)
    ratio, seconds = times["theirs"] / times["ours"], times["ours"]
    return f"{ratio:.2f} | {seconds:.3f} | {error:.0e} | {builds.call_count} | {first:.0f}"


def _use_threads(threads: int) -> None:
    """Give every session so many threads, since some libraries have no setting for that."""
    import onnxruntime
    import torch

    torch.set_num_threads(threads)
    tw.patch_onnxruntime().undo()  # so that this wrapper comes before the patch's
    construct = onnxruntime.InferenceSession.__init__

    def limited(self: Any, model: Any, sess_options: Any = None, *args: Any, **others: Any) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.intra_op_num_threads or threads
        construct(self, model, options, *args, **others)

    onnxruntime.InferenceSession.__init__ = limited


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--classes", action="store_true")
    parser.add_argument("--manual", action="store_true")
    args = parser.parse_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}
    _use_threads(args.threads)
    if args.classes:
        from benchmarks.clients import classes

        checks, columns = classes.checks(), "Class | Error | Bindings"
    elif args.manual:
        from benchmarks.clients import manual

        checks, columns = manual.checks(), "Example | Prints"
    else:
        clients = hugging_face.CLIENTS | packages.CLIENTS
        checks = {name: partial(_timed, client) for name, client in clients.items()}
        columns = "Client | Ratio | Tilewright, s | Error | Builds | Loading and first call, s"
    if unknown := set(args.names) - set(checks):
        parser.error(f"there is no {', '.join(unknown)}; choose from: {', '.join(checks)}")
    print(f"| {columns} |\n|---|{'--:|' * columns.count('|')}")
    failures = 0
    for name in args.names or checks:
        try:
            print(f"| {name} | {checks[name]()} |", flush=True)
        except Exception:
            print(f"| {name} | FAILED |\n{traceback.format_exc()}", flush=True)
            failures += 1
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
