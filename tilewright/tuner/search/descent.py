"""Searches one task's knobs with an Optuna study whose trials begin as coordinate descent.

A task gets a few dozen trials, too few for TPE to learn from nothing. So the default comes first,
then the warm start, then changes of one knob in the best schedule so far. When none of those is
left, TPE continues from the trials so far.
"""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import optuna
from optuna.distributions import CategoricalDistribution

from tilewright.bench.timing import SIGNIFICANT
from tilewright.database.records import Record
from tilewright.schedule.knobs import ALGORITHM, DEFAULTS, DIRECT, Chooser, Knob, replaying
from tilewright.tuner.search.candidates import Candidate, Resolver
from tilewright.tuner.search.deltas import applying, deltas_of, stem

_FAILED = 10.0  # the score of a failure, since TPE learns nothing from a trial marked as failed
_MOST_TRIALS = 96  # in a study, or its memory and TPE's time would grow with every trial
_MOST_REPEATS = 20  # the search ends once TPE proposes this many known schedules in a row


class Search:
    def __init__(
        self,
        resolve: Resolver,
        seed: str,
        records: Sequence[Record] = (),
        seen: Iterable[str] = (),
        hints: Sequence[Chooser] = (),
    ) -> None:
        """Start from the `records` and `seen` schedules of earlier runs, and try `hints` first."""
        self.resolve, self.seen, self.default = resolve, set(seen), resolve(DEFAULTS)
        self.since_progress = 0
        self._random = random.Random(f"{seed} {len(self.seen)}")
        sampler = optuna.samplers.TPESampler(seed=self._random.getrandbits(32), n_startup_trials=0)
        self._study = optuna.create_study(sampler=sampler)
        self._asked: dict[str, optuna.Trial] = {}
        # The algorithm that is expected to be quickest may be one that cannot be a default.
        quickest = [
            replaying({ALGORITHM: name}) for name in self.default.options.get(ALGORITHM, ())[:1]
        ]
        self._hints, self._history = [DEFAULTS, *quickest, *hints], list(records)
        self._best_score = _FAILED
        self._moves: Counter[tuple[str, Knob]] = Counter()  # how often each change was made
        self._neighbours = self._neighbours_of(self.default)

    def ask(self) -> Candidate | None:
        """Return a schedule that was never measured, or None if none can be found."""
        while self._history:  # replayed on first use, so that a run with many tasks starts soon
            record = self._history.pop(0)
            self._learn(self._enqueue(self.resolve(replaying(record.knobs))), record.score)
        while chooser := self._hints.pop(0) if self._hints else next(self._neighbours, None):
            if (candidate := self.resolve(chooser)).fingerprint not in self.seen:
                return self._enqueue(candidate)
        return next(filter(None, (self._from_tpe() for _ in range(_MOST_REPEATS))), None)

    def tell(self, candidate: Candidate, score: float | None) -> None:
        """Take a candidate's score, which is None if it failed."""
        has_gained = (score or _FAILED) * SIGNIFICANT < self._best_score
        self.since_progress = 0 if has_gained else self.since_progress + 1
        if score is None and not candidate.deltas:  # the default algorithm may be too inexact
            self._hints.insert(0, replaying({ALGORITHM: DIRECT}))
        self._learn(candidate, score)

    def _learn(self, candidate: Candidate, score: float | None) -> None:
        self._study.tell(self._asked.pop(candidate.fingerprint), score or _FAILED)
        if score and score < self._best_score:
            self._best_score, self._neighbours = score, self._neighbours_of(candidate)
        trials = self._study.get_trials(deepcopy=False)
        if len(trials) > _MOST_TRIALS and not self._asked:
            self._study = optuna.create_study(sampler=self._study.sampler)
            self._study.add_trials(sorted(trials, key=lambda t: t.value or 0)[: _MOST_TRIALS // 2])

    def _neighbours_of(self, base: Candidate) -> Iterator[Chooser]:
        """Yield each change of one knob: those never made come first, and small before large."""
        moves = []
        for name, options in base.options.items():
            own, here = stem(name, base.algorithm), options.index(base.knobs[name])
            for n, value in enumerate(options):
                rank = self._moves[own, value], abs(n - here), self._random.random()
                moves += [(rank, name, own, value)] * (n != here)
        for _, name, own, value in sorted(moves):
            self._moves[own, value] += 1
            if name == ALGORITHM:  # another algorithm has other knobs, and starts from its defaults
                yield replaying({name: value})
            else:
                yield applying(deltas_of({**base.knobs, name: value}, base.defaults))

    def _from_tpe(self) -> Candidate | None:
        trial = self._study.ask()

        def suggest(name: str, options: Sequence[Knob], default: Knob) -> Knob:
            return options[options.index(trial.suggest_categorical(name, tuple(options)))]

        if (candidate := self.resolve(suggest)).fingerprint not in self.seen:
            return self._begin(candidate, trial)
        self._study.tell(trial, _FAILED)  # so that it looks elsewhere
        return None

    def _enqueue(self, candidate: Candidate) -> Candidate:
        self._study.enqueue_trial(dict(candidate.knobs))
        options = candidate.options.items()
        trial = self._study.ask({name: CategoricalDistribution(each) for name, each in options})
        return self._begin(candidate, trial)

    def _begin(self, candidate: Candidate, trial: optuna.Trial) -> Candidate:
        self.seen.add(candidate.fingerprint)
        self._asked[candidate.fingerprint] = trial
        return candidate
