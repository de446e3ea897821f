"""Follows the resident memory of the tuner and its workers over a long run.

python -m benchmarks.memory [NAME] [TRIALS]
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.models import MODELS
from tilewright.compiler.compilation import Compilation
from tilewright.tuner.budget import Budget
from tilewright.tuner.tuning import Progress, Tuning


def _resident_mb(pid: object) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main(name: str = "mobilenetv2", trials: str = "5000") -> None:
    def watch(progress: Progress) -> None:
        used = progress.budget.used
        if progress.states and used % max(int(trials) // 10, 1) == 0:
            workers = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            sizes = ", ".join(f"{_resident_mb(pid):.0f}" for pid in workers)
            print(
                f"{used} trials: tuner {_resident_mb('self'):.0f} MB, workers {sizes} MB",
                flush=True,
            )

    compilation, budget = Compilation(MODELS[name].imported()), Budget.of(int(trials), None)
    with tempfile.TemporaryDirectory() as folder:
        print(Tuning(budget, f"{folder}/a.db", seed=0, watch=watch).run(compilation))


if __name__ == "__main__":
    main(*sys.argv[1:])
