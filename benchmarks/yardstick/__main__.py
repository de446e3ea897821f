"""Replays each way to search on the recorded tables, and says how soon it nears the best.

    python -m benchmarks.yardstick [--seeds 20] [--trials 64] [--plot docs/tuning.svg]

Record the tables first, with `python -m benchmarks.yardstick.record`.
"""

import argparse
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import optuna
import threadpoolctl

from benchmarks.yardstick import strategies
from benchmarks.yardstick.tables import HELD_OUT, TRAINING, Table

NEAR = 0.05
GROUPS = {"Training tasks": TRAINING, "Held-out tasks": HELD_OUT}
NAMES = ("random", "plain TPE", "coordinate descent", "ours", "ours, after similar tasks")
Gaps = Mapping[tuple[str, str], np.ndarray]  # by table and strategy: for each seed, each trial


@cache
def _tables() -> dict[str, Table]:
    return {name: Table.load(name) for name in (*TRAINING, *HELD_OUT)}


@cache
def _strategies() -> dict[str, strategies.Strategy]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    threadpoolctl.threadpool_limits(1)
    plain = strategies.at_random, strategies.plain_tpe, strategies.coordinate_descent
    each = *plain, strategies.ours, strategies.ours_after(list(_tables().values()))
    return dict(zip(NAMES, each, strict=True))


def _replay(seeds: int, trials: int, which: tuple[str, str]) -> np.ndarray:
    """How far the best so far is from the table's best. A search that has ended stays there."""
    table, strategy = _tables()[which[0]], _strategies()[which[1]]
    rows, best = [], table.best()
    for seed in range(seeds):
        gaps = np.full(trials, np.inf)
        for n, (candidate, _) in enumerate(islice(strategy(table, seed), trials)):
            gaps[n] = table.score(candidate) / best - 1
            if gaps[n] == 0:
                break
        rows.append(np.minimum.accumulate(gaps))
    return np.array(rows)


def _trials_needed(gaps: np.ndarray) -> float:
    """The mean over the seeds. A search that never gets there counts as one trial more than all."""
    return float((gaps > NEAR).sum(axis=1).mean() + 1)


def _table(gaps: Gaps) -> str:
    def line(*cells: object) -> str:
        return f"| {' | '.join(f'{c:.1f}' if isinstance(c, float) else str(c) for c in cells)} |"

    lines = [line(f"Trials to come within {NEAR:.0%}", *NAMES), "|---" + "|--:" * len(NAMES) + "|"]
    for title, tasks in GROUPS.items():
        needed = np.array([[_trials_needed(gaps[task, name]) for name in NAMES] for task in tasks])
        lines += [line(f"{t}: {tasks[t]}", *row) for t, row in zip(tasks, needed, strict=True)]
        lines.append(line(f"**{title}, mean**", *needed.mean(axis=0)))
    return "\n".join(lines)


def _plot(gaps: Gaps, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "yardstick"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, (title, tasks) in zip(panels, GROUPS.items(), strict=True):
        for name in NAMES:
            mean = 100 * np.mean([gaps[task, name] for task in tasks], axis=(0, 1))
            panel.plot(np.arange(len(mean)) + 1, mean, label=name)
        panel.set(title=title, xlabel="trials", ylim=(0, 25), xlim=(1, len(mean)))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("slower than the table's best, %")
    panels[1].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    pairs = list(product(_tables(), NAMES))
    with ProcessPoolExecutor() as pool:
        replays = pool.map(partial(_replay, args.seeds, args.trials), pairs)
        gaps = dict(zip(pairs, replays, strict=True))
    print(_table(gaps))
    if args.plot:
        _plot(gaps, args.plot)


if __name__ == "__main__":
    main()
