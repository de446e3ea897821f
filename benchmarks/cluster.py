"""Trials per minute on one Dask worker and on two, each pinned to a core as a machine of its own.

python -m benchmarks.cluster [NAME] [TRIALS]
"""

import os
import sys
import tempfile
import time

import tilewright as tw
from benchmarks.models import MODELS
from tests.tuner.dask_cluster import Cluster
from tilewright.settings import Settings
from tilewright.tuner.budget import Budget
from tilewright.tuner.tuning import run_tuning


def _rate(module: tw.ir.IRModule, workers: int, trials: int) -> float:
    ends = {}

    def watch(progress) -> None:
        ends.setdefault(progress.budget.used, time.monotonic())

    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.add_workers(*"ab"[:workers], cores=sorted(os.sched_getaffinity(0)))
        work = module, Settings.of(threads=1), Budget.of(trials, None)
        run_tuning(*work, f"{folder}/a.db", 0, watch, cluster.address)
    return 60 * (trials - 1) / (ends[trials] - ends[1])


def main(name: str = "minilm", trials: str = "150") -> None:
    module = tw.from_onnx(MODELS[name].path(), dims=MODELS[name].dims)
    one, two = (_rate(module, workers, int(trials)) for workers in (1, 2))
    print(f"Trials per minute: {one:.0f} on one worker, {two:.0f} on two ({two / one:.2f}×)")


if __name__ == "__main__":
    main(*sys.argv[1:])
