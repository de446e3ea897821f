"""A strategy yields the trials that it makes on a table, and is shown their noisy scores."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import optuna

from benchmarks.yardstick.tables import Table
from tilewright.compiler.tasks.features import distance
from tilewright.schedule.knobs import Chooser, Knob
from tilewright.tuner.search import warm_start
from tilewright.tuner.search.candidates import Candidate
from tilewright.tuner.search.deltas import applying
from tilewright.tuner.search.descent import Search

Trials = Iterator[tuple[Candidate, float]]
Strategy = Callable[[Table, int], Trials]
_PAST_TRIALS = 24  # about what a task gets of the default budget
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


def ours(table: Table, seed: int, hints: Sequence[Chooser] = ()) -> Trials:
    search, time = Search(table.resolve, str(seed), hints=hints), _timer(table, seed)
    while candidate := search.ask():
        search.tell(candidate, score := time(candidate))
        yield candidate, score


def warm_started(tables: Sequence[Table]) -> Strategy:
    """Return our search as it starts on a database that holds a few trials of the other tasks."""
    winners = {
        table.name: min(islice(ours(table, -1), _PAST_TRIALS), key=lambda trial: trial[1])[0]
        for table in tables
    }

    def strategy(table: Table, seed: int) -> Trials:
        others = (t for t in tables if t is not table and winners[t.name].deltas)
        gaps = sorted((distance(table.features, t.features), t.name) for t in others)
        similar = [name for gap, name in gaps[: warm_start._HINTS] if gap <= warm_start._FARTHEST]
        return ours(table, seed, [applying(winners[name].deltas) for name in similar])

    return strategy
