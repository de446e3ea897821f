"""The search over one task's knobs.

A task gets a few dozen trials, too few for TPE to learn from nothing. So the trials of its Optuna
study are seeded. After the default and any hints, each is the one that the cost model expects most
of, among the neighbours of the best so far and the winners of similar tasks. TPE takes over for a
turn whenever the model expects nothing of those.
"""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

import cachetools
import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution

from tilewright.database.records import Record
from tilewright.schedule.departures import Departures, departing, departure, stem
from tilewright.schedule.knobs import ALGORITHM, DEFAULTS, DIRECT, Chooser, Knob, Knobs, replaying
from tilewright.schedule.strain import HOPELESS
from tilewright.tuner.candidates import Candidate, Resolver
from tilewright.tuner.forecast import Experience, Point, expected_gains

PROGRESS = 0.99  # of the best score; a smaller gain may be noise
_LEAP = 0.85  # of the best score; it is worth trials to learn which knobs gained so much
_FAILED = 10.0  # a score, because TPE learns nothing from a trial that is marked as failed
_DULL = 1e-4  # an expected gain so small that TPE may as well look elsewhere
_BASES, _PAIRS, _SHORTLIST = 3, 40, 3
_MOST_RESOLVED = 256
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
        self._lessons = experience or Experience(), relatives
        self._random = random.Random(f"{seed} {len(self.seen)}")
        sampler = optuna.samplers.TPESampler(seed=self._random.getrandbits(32), n_startup_trials=5)
        self._study = optuna.create_study(sampler=sampler)
        self._asked: dict[str, optuna.Trial] = {}
        self._leaders: dict[str, tuple[float, Candidate]] = {}
        self._resolved = cachetools.LRUCache[frozenset[object], Candidate](_MOST_RESOLVED)
        self._dismissed: set[int] = set()  # hashes of departures that are worth no trial
        self._seeds: list[Chooser] = [DEFAULTS, *map(replaying, hints)]
        self._history = list(records)

    def ask(self) -> Candidate | None:
        """A schedule that was never measured, or None if none can be found."""
        self._recall()
        if self._has_only_failed():  # perhaps for being inexact, which the direct method is not
            self._seeds.append(replaying({ALGORITHM: DIRECT}))
        while self._seeds:
            candidate = self.resolve(self._seeds.pop(0))
            if candidate.fingerprint not in self.seen:
                return self._enqueue(candidate)
        if shortlist := self._shortlist():
            gains = expected_gains(list(map(self._point, shortlist)), *self._lessons)
            suggested = self._from_tpe() if gains.max() < _DULL else None
            return suggested or self._enqueue(shortlist[gains.argmax()])
        return next(filter(None, (self._from_tpe() for _ in range(20))), None)

    def tell(self, candidate: Candidate, score: float | None) -> None:
        """A candidate that is told again gets its new score."""
        value, key = score or _FAILED, candidate.fingerprint
        if key in self._asked:
            self._study.tell(self._asked.pop(key), value)
            best, leader = next(iter(self._leaders.values()), (_FAILED, candidate))
            if value < best * _LEAP:
                self._seeds += _ablations(candidate, leader)
            self.since_progress = 0 if value < best * PROGRESS else self.since_progress + 1
        self._lessons[0].add(key, self._point(candidate), value)
        self._leaders[key] = value, candidate
        ranked = sorted(self._leaders.items(), key=lambda item: item[1][0])
        first = {c.algorithm: key for key, (_, c) in reversed(ranked)}
        self._leaders = {k: v for n, (k, v) in enumerate(ranked) if n < 8 or k in first.values()}
        self._forget()

    def _recall(self) -> None:
        """Refill the study from earlier runs. Only when needed, so that a run starts soon."""
        fruitless, seeds = self.since_progress, list(self._seeds)
        while self._history:
            record = self._history.pop(0)
            self.tell(self._enqueue(self.resolve(replaying(record.knobs))), record.score)
        self.since_progress, self._seeds = fruitless, seeds

    def _forget(self) -> None:
        """Keep the study small, or its memory and TPE's time would grow with every trial."""
        trials = self._study.get_trials(deepcopy=False)
        if len(trials) > _MOST_TRIALS and not self._asked:
            self._study = optuna.create_study(sampler=self._study.sampler)
            self._study.add_trials(sorted(trials, key=lambda t: t.value or 0)[: _MOST_TRIALS // 2])

    def _has_only_failed(self) -> bool:
        is_over = (key := self.default.fingerprint) in self.seen and key not in self._asked
        return is_over and all(score == _FAILED for score, _ in self._leaders.values())

    def _is_worth_a_trial(self, candidate: Candidate) -> bool:
        """No algorithm's own default is hopeless: its forecast may not suit this machine."""
        leaders = (leader for _, leader in islice(self._leaders.values(), 1))
        usual = max(each.strain.total for each in (self.default, *leaders))
        has_hope = candidate.strain.total <= HOPELESS * usual
        is_rival = candidate.departures.keys() == {ALGORITHM}
        return candidate.fingerprint not in self.seen and (has_hope or is_rival)

    def _enqueue(self, candidate: Candidate) -> Candidate:
        self._study.enqueue_trial(dict(candidate.knobs))
        options = candidate.options.items()
        trial = self._study.ask({name: CategoricalDistribution(each) for name, each in options})
        return self._begin(candidate, trial)

    def _begin(self, candidate: Candidate, trial: optuna.Trial) -> Candidate:
        self.seen.add(candidate.fingerprint)
        self._dismissed.add(hash(frozenset(candidate.departures.items())))
        self._asked[candidate.fingerprint] = trial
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
        return list(dict.fromkeys([*ranked[:_BASES], *reversed(first.values()), self.default]))

    def _point(self, candidate: Candidate) -> Point:
        strain = math.log(candidate.strain.total / self.default.strain.total)
        return Point(candidate.algorithm, candidate.departures, strain)

    def _shortlist(self) -> list[Candidate]:
        """Resolving a point takes much longer than ranking it, so only the first few are."""
        usual = self.default.algorithm
        offered = self.default.options.get(ALGORITHM, [usual])
        pool = {frozenset(each.items()): (each, base) for each, base in self._proposals()}
        points = []
        for key, (each, base) in pool.items():
            algorithm = str(each.get(ALGORITHM, usual))
            if algorithm in offered and hash(key) not in self._dismissed:
                strain = self._point(self._resolved.get(key, base)).strain
                points.append(Point(algorithm, each, strain))
        gains = expected_gains(points, *self._lessons) if points else np.zeros(0)
        shuffled = gains * np.exp([self._random.gauss(0, 0.1) for _ in points])
        ranked = (self._candidate(points[n].departures) for n in np.argsort(-shuffled))
        return list(islice(filter(None, ranked), _SHORTLIST))

    def _candidate(self, departures: Departures) -> Candidate | None:
        if (key := frozenset(departures.items())) not in self._resolved:
            self._resolved[key] = self.resolve(departing(departures))
        if self._is_worth_a_trial(self._resolved[key]):
            return self._resolved[key]
        self._dismissed.add(hash(key))
        del self._resolved[key]
        return None

    def _proposals(self) -> Iterator[tuple[Departures, Candidate]]:
        """Each with the candidate that it is most like."""
        bases = self._bases()
        best, moves = bases[0], list(_moves(bases[0]))
        for base in reversed(bases):
            yield from ((_changed(base.departures, move), base) for move in _moves(base))
            yield {**best.departures, **base.departures}, base
        for _ in range(_PAIRS * (len(moves) > 1)):
            yield _changed(best.departures, *self._random.sample(moves, 2)), best
        for _, experience in self._lessons[1]:
            for point, _ in sorted(experience.outcomes.values(), key=lambda o: o[1])[:2]:
                named = point.algorithm if point.algorithm != self.default.algorithm else None
                yield _changed(point.departures, (ALGORITHM, named)), self.default


_Move: TypeAlias = tuple[str, bool | float | str | None]  # None goes back to the default


def _moves(base: Candidate) -> Iterator[_Move]:
    """Each change of one knob."""
    for name, options in base.options.items():
        default, own = base.defaults[name], stem(name, base.algorithm)
        for value in options:
            if value != base.knobs[name]:
                yield own, None if value == default else departure(value, default)


def _ablations(new: Candidate, old: Candidate) -> list[Chooser]:
    """The model credits all of a winner's changes alike, though one of them may do harm."""
    changes = [name for name, value in new.departures.items() if value != old.departures.get(name)]
    undone = (_changed(new.departures, (name, old.departures.get(name))) for name in changes)
    return list(map(departing, undone)) if len(changes) == 2 else []


def _changed(departures: Departures, *moves: _Move) -> Departures:
    return {k: v for k, v in {**departures, **dict(moves)}.items() if v is not None}
