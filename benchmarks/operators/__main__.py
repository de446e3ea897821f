"""Times every supported ONNX operator beside ONNX Runtime, untuned, and prints the slowest first.

A ratio is ONNX Runtime's time over ours, so above 1 Tilewright is faster. A pattern, such as
'Conv/*' or '*Pool', picks cases by their name or their operator.
"""

import argparse
import json
import logging
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from benchmarks.operators.case import FORMS, Case, normal, weight
from benchmarks.operators.cases import CASES
from benchmarks.operators.measure import Method, Result, measure, measure_apart

_FLOOR = 0.8


def _row(result: Result) -> str:
    figures = [
        (result.ratio, 1, ".2f"),
        (result.ours, 1e3, ".4f"),
        (result.theirs, 1e3, ".4f"),
        (result.build, 1, ".1f"),
    ]
    cells = (f"{'' if x is None else format(x * unit, style):>9}" for x, unit, style in figures)
    notes = [f"FAILED: {result.failure}"] * bool(result.failure)
    notes += [f"ONNX Runtime cannot run it: {result.refusal}"] * bool(result.refusal)
    return f"{result.name:44} {result.form:8}{''.join(cells)}  {'; '.join(notes)}".rstrip()


def _report(results: Sequence[Result]) -> None:
    compared = [x for x in results if x.ratio and not x.failure]
    failed = [x for x in results if x.failure]
    refused = [x for x in results if x.refusal and not x.failure]
    print(f"{'Case':44} {'Form':8}    Ratio Ours, ms  ORT, ms Build, s")
    for result in (*failed, *sorted(compared, key=lambda x: x.ratio), *refused):
        print(_row(result))
    print(f"\n| Form | Cases | Under {_FLOOR} | Geometric mean | Median |\n|---|--:|--:|--:|--:|")
    for form in (*FORMS, "all"):
        if ratios := [x.ratio for x in compared if form in (x.form, "all")]:
            mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
            slow = sum(x < _FLOOR for x in ratios)
            print(f"| {form} | {len(ratios)} | {slow} | {mean:.2f} | {median:.2f} |")
    print(f"\n{len(failed)} failed, and ONNX Runtime cannot run {len(refused)} others.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--form", action="append", choices=FORMS, help="may be repeated")
    parser.add_argument("--threads", type=int, default=Method.threads)
    parser.add_argument("--seconds", type=float, default=Method.seconds, help="to time each case")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    parser.add_argument("--json", type=Path, help="a file to append a line to for each case")
    args = parser.parse_args()
    if args.cpu_time and args.threads > 1:
        parser.error("--cpu-time would add up the times of the threads")
    chosen = [
        (case, form)
        for case in CASES
        if any(fnmatchcase(name, p) for name in (case.name, case.op) for p in args.patterns)
        for form in case.forms
        if form in (args.form or FORMS)
    ]
    if not chosen:
        parser.error("no case matches")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    method, results = Method(args.threads, args.seconds, args.cpu_time), list[Result]()
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
        # The forks inherit all that a first build imports and sets up.
        measure(Case("MatMul", normal("2 2"), weight("2 2")), "alone", Method(seconds=0))
        for case, form in chosen:
            results.append(result := measure_apart(case, form, method))
            print(_row(result), file=sys.stderr, flush=True)
            if args.json:
                with args.json.open("a") as lines:
                    print(json.dumps(asdict(result)), file=lines)
    _report(results)
    sys.exit(any(result.failure for result in results))


if __name__ == "__main__":
    main()
