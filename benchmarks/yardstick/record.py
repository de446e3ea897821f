"""Records tables of real tasks.

    python -m benchmarks.yardstick.record [MODEL.TASK ...] [--rows 300] [--threads N]

A third of each table is drawn evenly from the whole space. The rest are random changes to the best
rows so far and to each algorithm's default, so that a table's best is close to its task's.
The rows that may be the best are timed again and again, minutes apart, and the mean counts.
"""

import argparse
import random
import sys
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice

import tilewright as tw
from benchmarks.models import MODELS
from benchmarks.yardstick.tables import FOLDER, HELD_OUT, TRAINING, Table
from tilewright.schedule.knobs import ALGORITHM, replaying
from tilewright.settings import Settings
from tilewright.tasks import Task, extract_tasks, find_task
from tilewright.transform.pipeline import optimize
from tilewright.tuner.candidates import Candidate, Resolver, resolve
from tilewright.tuner.conditions import CROWDED
from tilewright.tuner.fleet import worker_count
from tilewright.tuner.measure import Bench, compile_candidate, measure
from tilewright.tuner.opening import is_cold
from tilewright.tuner.workers import Failure, Workers

_BATCH, _TIMEOUT = 20, 120
_ATTEMPTS = 2  # at a timing that nothing disturbs
_PASSES, _HOPEFULS = 24, 24  # rows timed again in each pass, or the best would be the luckiest
_DOUBT = 0.25  # how much better than its one timing a row may be


@cache
def _tasks(name: str) -> list[Task]:
    return extract_tasks(optimize(tw.from_onnx(MODELS[name].path(), dims=MODELS[name].dims)))


def _draws(table: Table, resolver: Resolver, rows: int) -> Iterator[Candidate]:
    dice = random.Random(0)
    default = resolver(replaying({}))
    algorithms = default.options.get(ALGORITHM, ())
    yield from (starts := [default, *(resolver(replaying({ALGORITHM: a})) for a in algorithms)])
    for _ in range(10 * rows):
        if len(table.candidates) < rows / 6 or dice.random() < 0.2:
            yield resolver(lambda name, options, default: dice.choice(options))
            continue
        ranked = sorted(table.candidates, key=table.score)
        elite = ranked[min(int(dice.expovariate(1 / 6)), len(ranked) - 1)]
        base = dice.choice(starts) if dice.random() < 0.35 else elite
        knobs = {name: value for name, value in base.knobs.items() if value != base.defaults[name]}
        for name in dice.choices(list(base.options), k=dice.choice((1, 1, 1, 2, 2, 3))):
            knobs[name] = dice.choice(base.options[name])
        yield resolver(replaying(knobs))


class _Recording:
    def __init__(self, name: str, settings: Settings, workers: Workers) -> None:
        model, _, task_name = name.partition(".")
        task = self._task = find_task(_tasks(model), task_name)
        self.table, self._workers, self._kernels = Table(name, task.traits, [], {}), workers, {}
        self._bench = Bench(task.key, task.func, settings, is_cold(_tasks(model), settings))
        self._default = compile_candidate(task.func, settings, {})

    def draw(self, rows: int) -> None:
        table, kernels, settings = self.table, self._kernels, self._bench.settings
        draws = _draws(table, partial(resolve, self._task, settings), rows)
        fresh = (c for c in draws if kernels.setdefault(c.fingerprint, c) is c)
        while batch := list(islice(fresh, min(_BATCH, rows - len(table.candidates)))):
            jobs = [partial(compile_candidate, self._task.func, settings, c.knobs) for c in batch]
            for candidate, kernel in zip(batch, self._workers.map(jobs, _TIMEOUT), strict=True):
                if not isinstance(kernel, Failure):
                    kernels[candidate.fingerprint] = kernel
                    self._time(candidate, table.best())

    def time_again(self) -> None:
        """In another order, so that rows that are alike do not share the machine's moods."""
        table, best = self.table, self.table.best()

        def at_best(row: Candidate) -> float:
            return table.score(row) / (1 + _DOUBT / len(table.scores[row.fingerprint]) ** 0.5)

        rows = sorted(table.candidates, key=at_best)[:_HOPEFULS]
        for candidate in random.sample(rows, len(rows)):
            self._time(candidate, 1.1 * best)

    def _time(self, candidate: Candidate, to_beat: float) -> None:
        kernel = self._kernels[candidate.fingerprint]
        job = partial(measure, self._bench, self._default, kernel, to_beat)
        for _ in range(_ATTEMPTS):
            (timing,) = self._workers.map([job], _TIMEOUT)
            if isinstance(timing, Failure):
                return
            if timing.waited < CROWDED:
                break
        self.table.add(candidate, timing.score)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[*TRAINING, *HELD_OUT])
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with Workers(worker_count()) as workers:
        settings = Settings.of(threads=args.threads)
        recordings = [_Recording(name, settings, workers) for name in args.names]
        for recording in recordings:
            recording.draw(args.rows)
        for recording in recordings * _PASSES:
            recording.time_again()
    for table in (recording.table for recording in recordings):
        table.save()
        gap, rows = table.score(table.candidates[0]) / table.best() - 1, len(table.candidates)
        print(f"{table.name}: {rows} rows; the default is {gap:.1%} off the best", file=sys.stderr)


if __name__ == "__main__":
    main()
