"""Ways to search a table. Each gives the trials that it makes, and is shown their noisy scores."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import optuna

from benchmarks.yardstick.tables import Table
from tilewright.schedule.departures import departing, departure, stem
from tilewright.schedule.knobs import Knob
from tilewright.schedule.traits import distance
from tilewright.tuner.candidates import Candidate
from tilewright.tuner.forecast import Experience, likeness
from tilewright.tuner.search import Relatives, Search

Trials = Iterator[tuple[Candidate, float]]
Strategy = Callable[[Table, int], Trials]
_PAST_TRIALS = 24
_MOST_REPEATS = 200  # in a row, after which a strategy has nothing new


def _timer(table: Table, seed: int) -> Callable[[Candidate], float]:
    noise = random.Random(seed)
    return lambda candidate: noise.choice(table.scores[candidate.fingerprint])


def _sampled(table: Table, seed: int, sampler: optuna.samplers.BaseSampler) -> Trials:
    """A schedule that comes again costs no trial, for any strategy."""
    study, time = optuna.create_study(sampler=sampler), _timer(table, seed)
    known, repeats = dict[Candidate, float](), 0

    def suggest(name: str, options: Sequence[Knob], default: Knob) -> Knob:
        return options[options.index(trial.suggest_categorical(name, tuple(options)))]

    while repeats < _MOST_REPEATS:
        trial = study.ask()
        candidate, repeats = table.resolve(suggest), repeats + 1
        if candidate not in known:
            known[candidate], repeats = time(candidate), 0
            yield candidate, known[candidate]
        study.tell(trial, known[candidate])


def at_random(table: Table, seed: int) -> Trials:
    return _sampled(table, seed, optuna.samplers.RandomSampler(seed))


def plain_tpe(table: Table, seed: int) -> Trials:
    return _sampled(table, seed, optuna.samplers.TPESampler(seed=seed))


def coordinate_descent(table: Table, seed: int) -> Trials:
    """From the default, every value of one knob after another, until none is better."""
    order, time = random.Random(seed), _timer(table, seed)
    best, start = table.candidates[0], None
    known = {best: time(best)}
    yield best, known[best]
    while best is not start:
        start = best
        for name in order.sample(list(start.options), len(start.options)):
            base = best
            for value in base.options.get(name, ()):
                move = {stem(name, base.algorithm): departure(value, base.defaults[name])}
                candidate = table.resolve(departing({**base.departures, **move}))
                if candidate not in known:
                    known[candidate] = time(candidate)
                    yield candidate, known[candidate]
                    best = min(best, candidate, key=lambda c: known.get(c, math.inf))


def ours(
    table: Table, seed: int, relatives: Relatives = (), experience: Experience | None = None
) -> Trials:
    search = Search(table.resolve, str(seed), experience=experience, relatives=relatives)
    time = _timer(table, seed)
    while candidate := search.ask():
        search.tell(candidate, score := time(candidate))
        yield candidate, score


def ours_after(tables: Sequence[Table]) -> Strategy:
    """With a database that holds a few trials of each of the other tasks."""
    past = {table.name: Experience() for table in tables}
    for table in tables:
        list(islice(ours(table, -1, experience=past[table.name]), _PAST_TRIALS))

    def strategy(table: Table, seed: int) -> Trials:
        others = sorted(
            (distance(table.traits, t.traits), t.name) for t in tables if t is not table
        )
        kin = [(likeness(gap), past[name]) for gap, name in others[:4] if gap < math.inf]
        return ours(table, seed, kin)

    return strategy
