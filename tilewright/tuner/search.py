"""The search over one task's knobs.

A task gets a few dozen trials, too few for TPE to learn from nothing. So the trials of its Optuna
study are seeded. After the default and any hints, each is the one that the cost model expects most
of, among the neighbours of the best so far and the winners of similar tasks. TPE takes over for a
turn whenever the model expects nothing of those.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution

from tilewright.database.records import Record
from tilewright.schedule.departures import Departures, departing, departure, stem
from tilewright.schedule.knobs import ALGORITHM, DEFAULTS, Knob, Knobs, replaying
from tilewright.tuner.candidates import Candidate, Resolver
from tilewright.tuner.forecast import Experience, Point, expected_gains

PROGRESS = 0.99  # of the best score; a smaller gain may be noise
_FAILED = 10.0  # a score, because TPE learns nothing from a trial that is marked as failed
Q = dict(hopeless=1.25, bases=3, pairs=40, dull=1e-4, far=9)
_MOST_TRIALS = 96

Relatives: TypeAlias = Sequence[tuple[float, Experience]]  # each with its likeness, up to 1


class Search:
    def __init__(
        self,
        resolve: Resolver,
        seed: str,
        records: Sequence[Record] = (),
        seen: Iterable[str] = (),
        hints: Sequence[Knobs] = (),
        experience: Experience | None = None,
        relatives: Relatives = (),
    ) -> None:
        """`records` and `seen` are what earlier runs measured. `hints` are knobs worth trying."""
        self.resolve, self.seen = resolve, set(seen)
        self.default = resolve(DEFAULTS)
        self.since_progress = 0
        self._experience, self._relatives = experience or Experience(), relatives
        self._random = random.Random(f"{seed} {len(self.seen)}")
        sampler = optuna.samplers.TPESampler(seed=self._random.getrandbits(32), n_startup_trials=5)
        self._study = optuna.create_study(sampler=sampler)
        self._asked: dict[str, tuple[optuna.Trial, Point]] = {}
        self._leaders: dict[str, tuple[float, Candidate]] = {}
        self._dismissed: set[frozenset[object]] = set()
        self._seeds: list[Knobs] = [{}, *hints]
        self._history = list(records)

    def ask(self) -> Candidate | None:
        """A schedule that was never measured, or None if none can be found."""
        self._recall()
        while self._seeds:
            candidate = self.resolve(replaying(self._seeds.pop(0)))
            if candidate.fingerprint not in self.seen:
                return self._enqueue(candidate)
        turn_of_tpe = True
        for gain, point in self._ranked():
            if gain < Q["dull"] and turn_of_tpe:
                if suggested := self._from_tpe():
                    return suggested
                turn_of_tpe = False
            self._dismissed.add(frozenset(point.departures.items()))
            if self._is_worth_a_trial(candidate := self.resolve(departing(point.departures))):
                return self._enqueue(candidate)
        return next(filter(None, (self._from_tpe() for _ in range(20))), None)

    def tell(self, candidate: Candidate, score: float | None) -> None:
        """A candidate that is told again gets its new score."""
        value, key = score or _FAILED, candidate.fingerprint
        if key in self._asked:
            self._study.tell(self._asked.pop(key)[0], value)
            best = min((lead for lead, _ in self._leaders.values()), default=_FAILED)
            self.since_progress = 0 if value < best * PROGRESS else self.since_progress + 1
        self._experience.add(key, Point(candidate.algorithm, candidate.departures), value)
        self._leaders[key] = value, candidate
        ranked = sorted(self._leaders.items(), key=lambda item: item[1][0])
        first = {c.algorithm: key for key, (_, c) in reversed(ranked)}
        self._leaders = {k: v for n, (k, v) in enumerate(ranked) if n < 8 or k in first.values()}
        self._forget()

    def _recall(self) -> None:
        """Refill the study from earlier runs. Only when needed, so that a run starts soon."""
        fruitless = self.since_progress
        while self._history:
            record = self._history.pop(0)
            self.tell(self._enqueue(self.resolve(replaying(record.knobs))), record.score)
        self.since_progress = fruitless

    def _forget(self) -> None:
        """Keep the study small, or its memory and TPE's time would grow with every trial."""
        trials = self._study.get_trials(deepcopy=False)
        if len(trials) > _MOST_TRIALS and not self._asked:
            self._study = optuna.create_study(sampler=self._study.sampler)
            self._study.add_trials(sorted(trials, key=lambda t: t.value or 0)[: _MOST_TRIALS // 2])

    def _is_worth_a_trial(self, candidate: Candidate) -> bool:
        usual = max(c.strain.total for c in (self.default, *self._bases()[:1]))
        return (
            candidate.fingerprint not in self.seen
            and candidate.strain.total <= Q["hopeless"] * usual
        )

    def _enqueue(self, candidate: Candidate) -> Candidate:
        self._study.enqueue_trial(dict(candidate.knobs))
        options = candidate.options.items()
        trial = self._study.ask({name: CategoricalDistribution(each) for name, each in options})
        return self._begin(candidate, trial)

    def _begin(self, candidate: Candidate, trial: optuna.Trial) -> Candidate:
        self.seen.add(candidate.fingerprint)
        self._dismissed.add(frozenset(candidate.departures.items()))
        self._asked[candidate.fingerprint] = trial, Point(candidate.algorithm, candidate.departures)
        return candidate

    def _from_tpe(self) -> Candidate | None:
        trial = self._study.ask()

        def suggest(name: str, options: Sequence[Knob], default: Knob) -> Knob:
            return options[options.index(trial.suggest_categorical(name, tuple(options)))]

        if self._is_worth_a_trial(candidate := self.resolve(suggest)):
            return self._begin(candidate, trial)
        self._study.tell(trial, self._leaders.get(candidate.fingerprint, (_FAILED,))[0])
        return None

    def _bases(self) -> list[Candidate]:
        """The best few, the best of each algorithm, and the default."""
        ranked = [candidate for _, candidate in self._leaders.values()]
        first = {candidate.algorithm: candidate for candidate in reversed(ranked)}
        return list(dict.fromkeys([*ranked[: Q["bases"]], *reversed(first.values()), self.default]))

    def _ranked(self) -> Iterator[tuple[float, Point]]:
        usual = self.default.algorithm
        offered = self.default.options.get(ALGORITHM, [usual])
        pool = {frozenset(each.items()): each for each in self._proposals()}
        fresh = (each for key, each in pool.items() if key not in self._dismissed)
        points = [Point(str(each.get(ALGORITHM, usual)), each) for each in fresh]
        points = [point for point in points if point.algorithm in offered]
        gains = expected_gains(points, self._experience, self._relatives) if points else np.zeros(0)
        shuffled = gains * np.exp([self._random.gauss(0, 0.1) for _ in points])
        return ((gains[n], points[n]) for n in np.argsort(-shuffled))

    def _proposals(self) -> Iterator[Departures]:
        bases = self._bases()
        best, moves = bases[0], list(_moves(bases[0]))
        for base in bases:
            yield from (_changed(base.departures, move) for move in _moves(base))
            yield {**best.departures, **base.departures}
        for _ in range(Q["pairs"] * (len(moves) > 1)):
            yield _changed(best.departures, *self._random.sample(moves, 2))
        for _, experience in self._relatives:
            for point, _ in sorted(experience.outcomes.values(), key=lambda o: o[1])[:2]:
                named = point.algorithm if point.algorithm != self.default.algorithm else None
                yield _changed(point.departures, (ALGORITHM, named))


_Move: TypeAlias = tuple[str, bool | float | str | None]  # None goes back to the default


def _moves(base: Candidate) -> Iterator[_Move]:
    """Each change of one knob."""
    for name, options in base.options.items():
        default, own = base.defaults[name], stem(name, base.algorithm)
        for value in options:
            if value != base.knobs[name]:
                yield own, None if value == default else departure(value, default)


def _changed(departures: Departures, *moves: _Move) -> Departures:
    return {k: v for k, v in {**departures, **dict(moves)}.items() if v is not None}
