"""Settles each task's winner inside the whole model.

The least of many noisy times is a lucky one, and a kernel alone meets other caches than it does
between its neighbours. So a few builds, each with another finalist of every task, take turns.
Then a build of all the winners takes turns with that of the holders, which they would replace.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from tilewright.database.records import Record, winner
from tilewright.runtime.model import Model, manifest_of, profile
from tilewright.schedule.knobs import ALGORITHM, Knobs, blended
from tilewright.tasks import Task
from tilewright.timing import repeated, runs_on_samples, sample_inputs
from tilewright.tuner.conditions import CROWDED, Queueing, a_core_each, stalled

Build: TypeAlias = Callable[[Mapping[Task, Knobs]], Model]

_FINALISTS, _MARGIN, _RIVAL_MARGIN = 4, 1.05, 1.2
_MOST_ROUNDS, _SECONDS, _STRETCHES = 120, 4.5, 3
_HANDICAP = 1.02
_QUICK = 0.05  # a model this fast may find its weights in the cache, so each turn warms it first


def finalists(
    records: Sequence[Record], default: Record | None, champion: Record | None = None
) -> list[Record]:
    """From a task's best records, best first. The default and the last winner have places.

    So has another algorithm, whose weights may cost more or less inside a model than alone.
    The last winner comes first while it leads the default, so that doubt does not undo a gain.
    """

    def within(margin: float) -> list[Record]:
        return [r for r in records if (r.score or 0) <= (records[0].score or 0) * margin]

    champion = next((r for r in records if champion and r.id == champion.id), champion)
    known = sorted(filter(None, (default, champion)), key=lambda r: r.score or 0)
    seeded = [*known, *filter(None, [winner(records)])]
    leading = seeded[-1].knobs.get(ALGORITHM) if seeded else None
    rivals = [r for r in within(_RIVAL_MARGIN) if r.knobs.get(ALGORITHM) != leading]
    entrants = {r.fingerprint: r for r in (*seeded, *rivals[:1], *within(_MARGIN))}
    return list(entrants.values())[:_FINALISTS]


def hold_finals(entrants: Mapping[Task, Sequence[Record]], build: Build) -> list[Record]:
    """The finalists of each task, with new scores. The first stays unless it is clearly beaten."""
    entrants = {task: each for task, each in entrants.items() if each}
    count = max(map(len, entrants.values()), default=0)
    if count < 2:
        return []
    teams = [{task: each[n % len(each)] for task, each in entrants.items()} for n in range(count)]
    holders, *others = (_Team.of(records, build) for records in teams)
    samples = manifest_of(holders.model).samples
    if not (points := [p for p, _ in enumerate(samples) if runs_on_samples(holders.model, p)]):
        return []
    standings = _heats([holders, *others], points)
    del others  # each holds all the weights

    def revised(each: Sequence[Record]) -> list[Record]:
        # The winner takes the best score, which keeps it ahead of those that were not timed again.
        scale = min(r.score or 0 for r in each) / min(standings[r.id] for r in each)
        return [replace(r, score=scale * standings[r.id]) for r in each]

    winners = {task: winner(revised(each)) or each[0] for task, each in entrants.items()}
    if changed := [task for task in entrants if winners[task].id != entrants[task][0].id]:
        for task in _unconfirmed(changed, holders, _Team.of(winners, build), points):
            standings |= {r.id: max(standings[r.id], _HANDICAP) for r in entrants[task][1:]}
    return [record for each in entrants.values() if len(each) > 1 for record in revised(each)]


def outsiders(records: Sequence[Record], revised: Sequence[Record]) -> list[Record]:
    """Those of a task's records that missed its finals, put back so far that they win no tie.

    They come best first, and keep that order for later searches.
    """
    entered = {record.fingerprint for record in revised}
    behind = _HANDICAP * min((record.score or 0 for record in revised), default=0)
    close = (r for r in records if r.fingerprint not in entered and (r.score or 0) < behind)
    return [replace(record, score=behind * (1 + 1e-4 * n)) for n, record in enumerate(close)]


@dataclass(frozen=True, eq=False)
class _Team:
    records: Mapping[Task, Record]
    model: Model
    calls: np.ndarray  # the name of the task that each call belongs to

    @staticmethod
    def of(records: Mapping[Task, Record], build: Build) -> "_Team":
        model = build({task: record.knobs for task, record in records.items()})
        manifest = manifest_of(model)
        return _Team(records, model, np.array([manifest.kernels[n].name for n in manifest.calls]))


def _heats(teams: Sequence[_Team], points: Sequence[int]) -> dict[str, float]:
    """How each record stands against that of the first team, by its id. Less than 1 beats it."""
    turns, standings = _at_each(points, teams), {}
    for task, holder in teams[0].records.items():
        times: defaultdict[str, list[list[np.ndarray]]] = defaultdict(list)
        for number, team in enumerate(teams):
            calls = team.calls == task.name
            times[team.records[task].id].append([t[number][:, calls].sum(axis=1) for t in turns])
        for record in (team.records[task] for team in teams):
            usual, worst = _ratios(*(_means(times[r.id]) for r in (record, holder)))
            # A machine has moods that outlast the finals, so the trials must agree with them.
            # The default is excused, or it could not unseat a holder whose trials were lucky.
            alone = 0 if record.departures == {} else (record.score or 0) / (holder.score or 1)
            standings[record.id] = max(_HANDICAP * max(usual, alone), worst)
        standings[holder.id] = 1
    return standings


def _unconfirmed(
    changed: Sequence[Task], holders: _Team, winners: _Team, points: Sequence[int]
) -> Iterator[Task]:
    """The tasks whose winners, timed afresh among one another, do not save the model time.

    A kernel may gain by leaving its output in another core's cache. So each is charged with what
    the next call loses, if that one is unchanged.
    """
    turns, calls = _at_each(points, [holders, winners]), holders.calls
    is_unchanged = ~np.isin(calls, [task.name for task in changed])
    for task in changed:
        own = calls == task.name
        after = np.append(False, own[:-1]) & is_unchanged
        before = [old[:, own].sum(axis=1) for old, _ in turns]
        added = [(new - old)[:, own | after].sum(axis=1) for old, new in turns]
        usual, worst = _ratios(list(map(np.add, before, added)), before)
        if usual >= 1 or worst >= _HANDICAP:
            yield task


def _means(teams: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.mean(at_point, axis=0) for at_point in zip(*teams, strict=True)]


def _ratios(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> tuple[float, float]:
    """Over all rounds, and in the worst stretch of them. Each side has an array for each point.

    For seconds on end a shared machine may slow one core, and small parts then win by far.
    """
    ratios = [np.maximum(a, 1e-9) / np.maximum(b, 1e-9) for a, b in zip(ours, theirs, strict=True)]
    worst = [max(map(np.median, np.array_split(each, _STRETCHES))) for each in ratios]
    return blended([float(np.median(each)) for each in ratios]), blended(list(map(float, worst)))


def _at_each(points: Sequence[int], teams: Sequence[_Team]) -> list[list[np.ndarray]]:
    models = [team.model for team in teams]
    for model in models[:-1]:
        runs_on_samples(model, points[0])
    queueing = Queueing()  # BLAS's threads are asleep by now, so the last run shows the pool's
    runs_on_samples(models[-1], points[0])
    with a_core_each(queueing.sleepers):
        return [_take_turns(models, point, _SECONDS / len(points)) for point in points]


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
        rounds = [each.min(axis=0) for each in np.array_split(rounds + take(), _STRETCHES)]
    return list(np.transpose(rounds, (1, 0, 2)))
