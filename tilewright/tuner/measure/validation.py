"""Picks each task's winner by timing its best schedules inside the whole model.

The best of many noisy trials was partly lucky, and a kernel finds other data in the caches when it
runs alone. So a few builds, each with different candidates, are timed in turn. Then a build of all
the winners is timed against a build of the incumbents, the schedules that they would replace.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from tilewright.bench.inputs import made_up_runs
from tilewright.bench.runs import Run
from tilewright.bench.timing import SIGNIFICANT, STRETCHES, paired_ratio, time_undisturbed
from tilewright.compiler.tasks.extraction import Task
from tilewright.database.records import Record, winner
from tilewright.ir.sizes import weighted_mean
from tilewright.runtime.model import Model, manifest_of
from tilewright.schedule.knobs import ALGORITHM, Knobs

Build: TypeAlias = Callable[[Mapping[Task, Knobs]], Model]

MOST_BUILDS = 4  # each holds all the weights
_MARGIN = 1.05  # a record this close to the best may be the best but for noise
_ALGORITHM_MARGIN = 1.2  # another algorithm's weights may cost more or less inside a model
SECONDS, FEWEST_ROUNDS = 4.5, 2 * STRETCHES  # of each stage
_QUICK = 0.05  # seconds; a faster model is run twice, so that its weights are in the cache


def shortlist(
    records: Sequence[Record], default: Record | None, last: Record | None
) -> list[Record]:
    """Return the records to validate, from a task's best, its default and its last winner.

    The incumbent comes first. It is the better of the default and the last winner, so that an
    unclear result does not undo an earlier gain.
    """

    def within(margin: float) -> list[Record]:
        return [r for r in records if (r.score or 0) <= (records[0].score or 0) * margin]

    known = sorted(filter(None, (default, last)), key=lambda r: r.score or 0)
    leading = [*known, *filter(None, [winner(records)])]
    algorithm = leading[-1].knobs.get(ALGORITHM) if leading else None
    others = [r for r in within(_ALGORITHM_MARGIN) if r.knobs.get(ALGORITHM) != algorithm]
    distinct = {r.fingerprint: r for r in (*leading, *others[:1], *within(_MARGIN))}
    return list(distinct.values())[:MOST_BUILDS]


def validate(
    shortlists: Mapping[Task, Sequence[Record]],
    build: Build,
    real: Sequence[Run] = (),
    seconds: float = SECONDS,
) -> list[Record]:
    """Return the winner of each task that has a choice. An incumbent must be clearly beaten."""
    shortlists = {task: records for task, records in shortlists.items() if records}
    count = max(map(len, shortlists.values()), default=0)
    if count < 2:
        return []
    picks = [{task: each[n % len(each)] for task, each in shortlists.items()} for n in range(count)]
    models = [build({task: record.knobs for task, record in each.items()}) for each in picks]
    manifest, incumbents = manifest_of(models[0]), picks[0]
    if not (points := real or made_up_runs(models[0])):
        return []
    calls = np.array([manifest.kernels[n].name for n in manifest.calls])
    times = _time_calls(models, points, seconds)
    del models[1:]

    def relative_time(task: Task, record: Record) -> float:
        """Return a pessimistic estimate of a record's time over the incumbent's."""
        if record is incumbents[task] or not _reaching(times, calls == task.name):
            return 1

        def spent(whose: Record) -> list[np.ndarray]:
            builds = [each[task] is whose for each in picks]
            own = calls == task.name
            return [t[:, builds][..., own].sum(axis=2).mean(axis=1) for t in _reaching(times, own)]

        usual, worst = _ratios(spent(record), spent(incumbents[task]))
        # Noise can favour a schedule throughout the validation, so its own trial must agree.
        # The default is exempt, or it could never replace an incumbent whose trial was lucky.
        alone = (record.score or 0) / (incumbents[task].score or 1) * (record.departures != {})
        return max(SIGNIFICANT * max(usual, alone), worst)

    winners = {}
    for task, records in shortlists.items():
        best = winner([replace(r, score=relative_time(task, r), verdict=None) for r in records])
        winners[task] = next(record for record in records if best and record.id == best.id)
    if changed := [task for task in winners if winners[task] is not incumbents[task]]:
        times = _time_calls(
            [*models, build({t: r.knobs for t, r in winners.items()})], points, seconds
        )
        is_unchanged = ~np.isin(calls, [task.name for task in changed])
        reverted = (t for t in changed if not _saves_time(times, calls == t.name, is_unchanged))
        winners |= {task: incumbents[task] for task in reverted}
    return [record for task, record in winners.items() if len(shortlists[task]) > 1]


def _reaching(times: Sequence[np.ndarray], own: np.ndarray) -> list[np.ndarray]:
    """Return the times of the sizes at which any of the calls marked in `own` ran."""
    return [t for t in times if t[..., own].any()]


def _saves_time(times: Sequence[np.ndarray], own: np.ndarray, is_unchanged: np.ndarray) -> bool:
    """Return whether a task's calls are faster in the second build than in the first.

    A kernel may gain by leaving its output in another core's cache. So if the next call's
    schedule is unchanged, any time that it loses is charged to this task.
    """
    times = _reaching(times, own)
    charged = own | (np.append(False, own[:-1]) & is_unchanged)
    before = [t[:, 0, own].sum(axis=1) for t in times]
    added = [(t[:, 1] - t[:, 0])[:, charged].sum(axis=1) for t in times]
    usual, worst = _ratios(list(map(np.add, before, added)), before)
    return usual < 1 and worst < SIGNIFICANT


def _ratios(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the ratio over all rounds and that in their worst stretch, averaged over sizes."""
    pairs = [np.column_stack(pair) for pair in zip(ours, theirs, strict=True)]
    worst = [max(paired_ratio(*s.T) for s in np.array_split(each, STRETCHES)) for each in pairs]
    return weighted_mean([paired_ratio(*each.T) for each in pairs]), weighted_mean(worst)


def _time_calls(models: Sequence[Model], points: Sequence[Run], seconds: float) -> list[np.ndarray]:
    """Return, for each run, the seconds by round, model and call."""

    def turn(profiler: Callable[[], np.ndarray]) -> np.ndarray:
        first = profiler()
        return profiler() if first.sum() < _QUICK else first

    times = []
    for point in points:
        profilers = list(map(point.profiler, models))
        # The first run takes memory, and BLAS's threads fall asleep meanwhile.
        for each in profilers:
            each()
        timers = [partial(turn, each) for each in profilers]
        times.append(time_undisturbed(timers, seconds / len(points), FEWEST_ROUNDS)[0])
    return times
