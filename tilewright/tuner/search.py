"""The search over one task's knobs.

A task gets a few dozen trials, too few for TPE to learn from nothing. So the Optuna study is
seeded: with the default, with earlier winners, with each algorithm, and then with neighbours of the
best so far. TPE takes every fourth trial, and all of them once no neighbour is left.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import optuna

from tilewright.database.records import Record
from tilewright.schedule.knobs import ALGORITHM, Chooser, Knob, Knobs, Space, replaying
from tilewright.settings import Settings
from tilewright.tasks import Task

_FAILED = 1e3  # a score, because TPE learns nothing from a trial that is marked as failed
_TPE_TURN, _TPE_FROM = 4, 12
_CONTENDER = 1.06  # an algorithm this close to the best is explored too
PROGRESS = 0.99  # of the best score; a smaller gain may be noise
_MOST_TRIALS = 96


@dataclass(frozen=True)
class Candidate:
    space: Space
    fingerprint: str
    trial: optuna.Trial | None = None

    @property
    def knobs(self) -> Knobs:
        return self.space.chosen

    @property
    def departures(self) -> Knobs:
        """The knobs that are not at their defaults. The rest follow when one of these changes."""
        return {k: v for k, v in self.knobs.items() if v != self.space.defaults[k]}


class Search:
    def __init__(
        self,
        task: Task,
        settings: Settings,
        seed: int,
        records: Sequence[Record] = (),
        seen: Sequence[str] | set[str] = (),
        hints: Sequence[Knobs] = (),
    ) -> None:
        """`records` and `seen` are what earlier runs measured. `hints` are knobs worth trying."""
        self.task, self.settings = task, settings
        self.seen = set(seen)
        self.since_progress = 0
        self._random = random.Random(f"{seed} {task.key} {len(self.seen)}")
        sampler = optuna.samplers.TPESampler(seed=self._random.getrandbits(32), n_startup_trials=5)
        self._study = optuna.create_study(sampler=sampler)
        self._scores: dict[str, float] = {}
        self._leaders: dict[Knob | None, tuple[float, Candidate]] = {}  # by algorithm
        self._tried: set[str] = set()
        self.default = self.resolve({})
        algorithms = self.default.space.options.get(ALGORITHM, ())
        self._seeds: list[Knobs] = [{}, *hints, *({ALGORITHM: name} for name in algorithms)]
        self._history = list(records)

    def resolve(self, knobs: Knobs) -> Candidate:
        return self._apply(replaying(knobs))

    def ask(self) -> Candidate | None:
        """A schedule that was never measured, or None if none can be found."""
        self._recall()
        while self._seeds:
            if candidate := self._if_new(self._seeds.pop(0)):
                return candidate
        tpe_first = len(self.seen) >= _TPE_FROM and len(self.seen) % _TPE_TURN == 0
        for source in (self._from_tpe, self._neighbour)[:: 1 if tpe_first else -1]:
            if candidate := source():
                return candidate
        return next(filter(None, (self._if_new(self._leap()) for _ in range(40))), None)

    def tell(self, candidate: Candidate, score: float | None) -> None:
        assert candidate.trial is not None
        value = self._scores[candidate.fingerprint] = score or _FAILED
        self._study.tell(candidate.trial, value)
        self._forget()
        best = min((lead for lead, _ in self._leaders.values()), default=_FAILED)
        self.since_progress = 0 if value < best * PROGRESS else self.since_progress + 1
        algorithm = candidate.knobs.get(ALGORITHM)
        if value < self._leaders.get(algorithm, (_FAILED,))[0]:
            self._leaders[algorithm] = value, candidate

    def _recall(self) -> None:
        """Refill the study from earlier runs. Only when needed, so that a run starts soon."""
        fruitless = self.since_progress
        while self._history:
            record = self._history.pop(0)
            self.tell(self._enqueue(record.knobs), record.score)
        self.since_progress = fruitless

    def _forget(self) -> None:
        """Keep the study small, or its memory and TPE's time would grow with every trial."""
        trials = self._study.get_trials(deepcopy=False)
        if len(trials) > _MOST_TRIALS and all(trial.state.is_finished() for trial in trials):
            self._study = optuna.create_study(sampler=self._study.sampler)
            self._study.add_trials(sorted(trials, key=lambda t: t.value or 0)[: _MOST_TRIALS // 2])
            self._tried.clear()

    def _apply(self, chooser: Chooser) -> Candidate:
        space = Space(self.settings, chooser)
        return Candidate(space, self.task.rule.apply(self.task.func, space).fingerprint())

    def _enqueue(self, knobs: Knobs) -> Candidate:
        self._study.enqueue_trial(dict(self.resolve(knobs).knobs))
        return self._draw()

    def _draw(self) -> Candidate:
        trial = self._study.ask()

        def suggest(name: str, options: Sequence[Knob], default: Knob) -> Knob:
            chosen = trial.suggest_categorical(name, tuple(options))
            return options[options.index(chosen)]

        return replace(self._apply(suggest), trial=trial)

    def _if_new(self, knobs: Knobs) -> Candidate | None:
        key = repr(sorted(knobs.items()))
        if key in self._tried:
            return None
        self._tried.add(key)
        fingerprint = self.resolve(knobs).fingerprint
        if fingerprint in self.seen:
            return None
        self.seen.add(fingerprint)
        return self._enqueue(knobs)

    def _from_tpe(self) -> Candidate | None:
        candidate = self._draw()
        if candidate.fingerprint not in self.seen:
            self.seen.add(candidate.fingerprint)
            return candidate
        assert candidate.trial is not None
        self._study.tell(candidate.trial, self._scores.get(candidate.fingerprint, _FAILED))
        return None

    def _base(self) -> Candidate:
        """The best so far, or now and then the best of an algorithm that comes close."""
        leaders = sorted(self._leaders.values(), key=lambda entry: entry[0])
        close = [candidate for score, candidate in leaders if score <= leaders[0][0] * _CONTENDER]
        return self._random.choice([*close[:1], *close]) if close else self.default

    def _neighbour(self) -> Candidate | None:
        base = self._base()
        moves = sorted(_moves(base), key=lambda move: move[0] + 1.5 * self._random.random())
        found = (self._if_new({**base.departures, name: value}) for _, name, value in moves)
        return next(filter(None, found), None)

    def _leap(self) -> Knobs:
        base = self._base()
        changed = (item for item in base.space.options.items() if self._random.random() < 0.4)
        return {**base.departures, **{name: self._random.choice(each) for name, each in changed}}


def _moves(base: Candidate) -> Iterator[tuple[float, str, Knob]]:
    """Each change of one knob, with its distance. Rules list options in order."""
    for name, options in base.space.options.items():
        here = options.index(base.knobs[name])
        for there, value in enumerate(options):
            distance = abs(there - here) if isinstance(value, int) else 0.5 + there / 4
            if there != here and distance <= 2:
                yield distance, name, value
