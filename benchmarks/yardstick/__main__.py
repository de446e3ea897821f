"""Replays each search strategy on the recorded tables, and says how soon it nears the best.

    python -m benchmarks.yardstick [--seeds 20] [--trials 64]

It takes all the tables that `python -m benchmarks.yardstick.record` has written.
"""

import argparse
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice, product

import numpy as np
import optuna
import threadpoolctl

from benchmarks.yardstick import strategies
from benchmarks.yardstick.tables import FOLDER, TASKS, Table

NEAR = 0.05
NAMES = ("random", "plain TPE", "ours", "ours, warm start")
Gaps = Mapping[tuple[str, str], np.ndarray]  # by table and strategy: for each seed, each trial


@cache
def _tables() -> dict[str, Table]:
    return {path.stem: Table.load(path.stem) for path in sorted(FOLDER.glob("*.json"))}


@cache
def _strategies() -> dict[str, strategies.Strategy]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    threadpoolctl.threadpool_limits(1)
    warm_started = strategies.warm_started(list(_tables().values()))
    each = strategies.at_random, strategies.plain_tpe, strategies.ours, warm_started
    return dict(zip(NAMES, each, strict=True))


def _replay(seeds: int, trials: int, which: tuple[str, str]) -> np.ndarray:
    """Return how far the best so far is from the table's best, by seed and trial."""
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
    """Return the mean over the seeds. A search that never gets there counts one trial more."""
    return float((gaps > NEAR).sum(axis=1).mean() + 1)


def _table(gaps: Gaps, trials: int) -> str:
    def line(*cells: object) -> str:
        return f"| {' | '.join(f'{c:.1f}' if isinstance(c, float) else str(c) for c in cells)} |"

    lines = [line(f"Trials to come within {NEAR:.0%}", *NAMES), "|---" + "|--:" * len(NAMES) + "|"]
    needed = np.array([[_trials_needed(gaps[task, name]) for name in NAMES] for task in _tables()])
    lines += [line(TASKS.get(t, t), *row) for t, row in zip(_tables(), needed, strict=True)]
    lines.append(line("Mean", *needed.mean(axis=0)))
    means = np.array([np.mean([gaps[t, name] for t in _tables()], axis=(0, 1)) for name in NAMES])
    for count in (n for n in (4, 8, 16, 32) if n <= trials):
        lines.append(line(f"% slower than the best after {count}", *100 * means[:, count - 1]))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, default=64)
    args = parser.parse_args()
    if not _tables():
        parser.error(f"There are no tables in {FOLDER}.")
    pairs = list(product(_tables(), NAMES))
    with ProcessPoolExecutor() as pool:
        replays = pool.map(partial(_replay, args.seeds, args.trials), pairs)
        gaps = dict(zip(pairs, replays, strict=True))
    print(_table(gaps, args.trials))


if __name__ == "__main__":
    main()
