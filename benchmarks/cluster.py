"""Trials per minute on one Dask worker and on two, each pinned to a core as a machine of its own.

python -m benchmarks.cluster [NAME] [TRIALS]
"""

import os
import sys
import tempfile
import time

from benchmarks.models import MODELS
from tests.tuner.dask_cluster import Cluster
from tilewright.compiler.compilation import Compilation
from tilewright.options.settings import Settings
from tilewright.tuner.budget import Budget
from tilewright.tuner.tuning import Tuning


def _rate(compilation: Compilation, workers: int, trials: int) -> float:
    ends = {}

    def watch(progress) -> None:
        ends.setdefault(progress.budget.used, time.monotonic())

    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE"] = folder  # or the second run would compile less
        cluster.add_workers(*"ab"[:workers], cores=sorted(os.sched_getaffinity(0)))
        budget = Budget.of(trials, None)
        Tuning(budget, f"{folder}/a.db", 0, cluster.address, watch).run(compilation)
    return 60 * (trials - 1) / (ends[trials] - ends[1])


def main(name: str = "minilm", trials: str = "150") -> None:
    compilation = Compilation(MODELS[name].imported(), Settings.of(threads=1))
    one, two = (_rate(compilation, workers, int(trials)) for workers in (1, 2))
    print(f"Trials per minute: {one:.0f} on one worker, {two:.0f} on two ({two / one:.2f}×)")


if __name__ == "__main__":
    main(*sys.argv[1:])
