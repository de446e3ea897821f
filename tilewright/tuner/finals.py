"""Settles each task's winner inside the whole model.

The least of many noisy times is a lucky one, and a kernel alone meets other caches than it does
between its neighbours. So a few builds, each with another finalist of every task, take turns.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.database.records import Record, winner
from tilewright.runtime.model import Model, manifest_of, profile
from tilewright.schedule.knobs import ALGORITHM, Knobs, blended
from tilewright.tasks import Task
from tilewright.timing import repeated, runs_on_samples, sample_inputs
from tilewright.tuner.conditions import CROWDED, Queueing, a_core_each, stalled

_FINALISTS, _MARGIN, _RIVAL_MARGIN = 4, 1.05, 1.2
_MOST_ROUNDS, _SECONDS = 60, 6.0
_HANDICAP = 1.02
_QUICK = 0.05  # a model this fast may find its weights in the cache, so each turn warms it first


def finalists(
    records: Sequence[Record], default: Record | None, champion: Record | None = None
) -> list[Record]:
    """From a task's best records, best first. The default and the last winner have places.

    So has another algorithm, whose weights may cost more or less inside a model than alone.
    """

    def within(margin: float) -> list[Record]:
        return [r for r in records if (r.score or 0) <= (records[0].score or 0) * margin]

    seeded = [record for record in (default, champion, winner(records)) if record]
    leading = seeded[-1].knobs.get(ALGORITHM) if seeded else None
    rivals = [r for r in within(_RIVAL_MARGIN) if r.knobs.get(ALGORITHM) != leading]
    entrants = {r.fingerprint: r for r in (*seeded, *rivals[:1], *within(_MARGIN))}
    return list(entrants.values())[:_FINALISTS]


def hold_finals(
    entrants: Mapping[Task, Sequence[Record]], build: Callable[[Mapping[Task, Knobs]], Model]
) -> list[Record]:
    """The finalists of each task, with new scores. The first stays unless it is clearly beaten."""
    count = max(map(len, entrants.values()), default=0)
    if count < 2:
        return []
    teams = [
        {task: each[n % len(each)] for task, each in entrants.items() if each} for n in range(count)
    ]
    models = [build({task: record.knobs for task, record in team.items()}) for team in teams]
    queueing, samples = Queueing(), manifest_of(models[0]).samples
    if not (points := [p for p, _ in enumerate(samples) if runs_on_samples(models[0], p)]):
        return []
    with a_core_each(queueing.sleepers):
        turns = {point: _take_turns(models, point, _SECONDS / len(points)) for point in points}
    times: defaultdict[tuple[str, int], list[np.ndarray]] = defaultdict(list)
    for number, (team, model) in enumerate(zip(teams, models, strict=True)):
        manifest = manifest_of(model)
        names = np.array([manifest.kernels[kernel].name for kernel in manifest.calls])
        for (task, record), point in itertools.product(team.items(), points):
            calls = turns[point][number][:, names == task.name]
            times[record.id, point].append(calls.sum(axis=1) + 1e-9)

    def ratio(record: Record, first: Record, point: int) -> float:
        ours, theirs = (np.mean(times[r.id, point], axis=0) for r in (record, first))
        return float(np.median(ours / theirs))

    def standing(record: Record, first: Record) -> float:
        """A machine has moods that outlast the finals, so the trials must agree with them."""
        in_model = blended([ratio(record, first, point) for point in points])
        alone = (record.score or 0) / (first.score or 1)
        return 1 if record is first else _HANDICAP * max(in_model, alone)

    revised = []
    for each in (each for each in entrants.values() if len(each) > 1):
        ratios = [standing(record, each[0]) for record in each]
        # The winner takes the best score, which keeps it ahead of those that were not timed again.
        scale = min(record.score or 0 for record in each) / min(ratios)
        revised += [replace(r, score=scale * own) for r, own in zip(each, ratios, strict=True)]
    return revised


def _take_turns(models: Sequence[Model], point: int, seconds: float) -> list[np.ndarray]:
    """For each model, the seconds of each call in each round."""
    inputs = list(sample_inputs(models[0], point=point).values())
    quick = min(profile(model, inputs).sum() for model in models) < _QUICK

    def one_round() -> list[np.ndarray]:
        return [[profile(model, inputs) for _ in range(1 + quick)][-1] for model in models]

    take = partial(repeated, one_round, seconds, _MOST_ROUNDS)
    queueing, rounds = Queueing(), take()
    if max(queueing.share, stalled(np.sum(rounds, axis=2))) > CROWDED:
        # No whole run escapes another program, but each call does in time.
        rounds = [np.min(rounds + take(), axis=0)]
    return list(np.transpose(rounds, (1, 0, 2)))
