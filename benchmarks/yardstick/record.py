"""Records tables of real tasks.

    python -m benchmarks.yardstick.record [MODEL.TASK ...] [--rows 300] [--passes 24] [--leaders 24]

A third of each table is drawn evenly from the whole space. The rest are random changes to the best
rows so far and to each algorithm's default, so that a table's best is close to its task's.
Each pass times the leading rows of every table again, and the mean counts. For small tables in
about five minutes on two cores, use --rows 50 --passes 3 --leaders 8.
"""

import argparse
import random
import sys
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice

from benchmarks.models import MODELS
from benchmarks.yardstick.tables import FOLDER, TASKS, Table
from tilewright.base.workers import Failure, Workers, worker_count
from tilewright.bench.noise import BUSY
from tilewright.compiler.assembly.kernels import COMPILE_TIMEOUT, compile_job
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import Task, find_task
from tilewright.options.settings import Settings
from tilewright.schedule.knobs import ALGORITHM, DEFAULTS, replaying
from tilewright.tuner.measure.trial import Workload, measure
from tilewright.tuner.search.candidates import Candidate, Resolver, resolve

_BATCH, _TIMEOUT = 20, 120
_ATTEMPTS = 2  # at a timing that nothing disturbs
_DOUBT = 0.25  # how much better than its one timing a row may be


@cache
def _tasks(name: str, settings: Settings) -> list[Task]:
    return Compilation(MODELS[name].imported(), settings).tasks


def _draws(table: Table, resolver: Resolver, rows: int) -> Iterator[Candidate]:
    dice = random.Random(0)
    default = resolver(DEFAULTS)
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
        tasks = _tasks(model, settings)
        task = self._task = find_task(tasks, task_name)
        self.table, self._workers, self._kernels = Table(name, task.features, [], {}), workers, {}
        weight_bytes = sum(each.constant_bytes * each.calls for each in tasks)
        self._work = Workload(task.key, task.func, task.backend, weight_bytes)
        self._default = compile_job(task, resolve(task, DEFAULTS).knobs)()

    def draw(self, rows: int) -> None:
        table, kernels = self.table, self._kernels
        draws = _draws(table, partial(resolve, self._task), rows)
        fresh = (c for c in draws if kernels.setdefault(c.fingerprint, c) is c)
        while batch := list(islice(fresh, min(_BATCH, rows - len(table.candidates)))):
            jobs = [compile_job(self._task, candidate.knobs) for candidate in batch]
            compiled = self._workers.map(jobs, COMPILE_TIMEOUT)
            for candidate, kernel in zip(batch, compiled, strict=True):
                if not isinstance(kernel, Failure):
                    kernels[candidate.fingerprint] = kernel
                    self._time(candidate, table.best())

    def time_again(self, leaders: int) -> None:
        """Time the rows that may be the best again, or the best would only be the luckiest."""
        table, best = self.table, self.table.best()

        def at_best(row: Candidate) -> float:
            return table.score(row) / (1 + _DOUBT / len(table.scores[row.fingerprint]) ** 0.5)

        rows = sorted(table.candidates, key=at_best)[:leaders]
        for candidate in random.sample(rows, len(rows)):  # so that like rows do not share a drift
            self._time(candidate, 1.1 * best)

    def _time(self, candidate: Candidate, to_beat: float) -> None:
        kernel = self._kernels[candidate.fingerprint]
        job = partial(measure, self._work, self._default, kernel, to_beat)
        for _ in range(_ATTEMPTS):
            (timing,) = self._workers.map([job], _TIMEOUT)
            if isinstance(timing, Failure):
                return
            if timing.lost < BUSY:
                break
        self.table.add(candidate, timing.ratio)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(TASKS))
    parser.add_argument("--rows", type=int, default=300, help="schedules in each table")
    parser.add_argument("--passes", type=int, default=24, help="of timing the leaders again")
    parser.add_argument("--leaders", type=int, default=24, help="rows in each pass")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with Workers(worker_count()) as workers:
        settings = Settings.of(threads=args.threads)
        recordings = [_Recording(name, settings, workers) for name in args.names]
        for recording in recordings:
            recording.draw(args.rows)
            recording.table.save()
        for recording in recordings * args.passes:
            recording.time_again(args.leaders)
            recording.table.save()
    for table in (recording.table for recording in recordings):
        gap, rows = table.score(table.candidates[0]) / table.best() - 1, len(table.candidates)
        print(f"{table.name}: {rows} rows; the default is {gap:.1%} off the best", file=sys.stderr)


if __name__ == "__main__":
    main()
