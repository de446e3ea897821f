"""Times a new build in turn with the published one, and tries not to take noise for a verdict."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tilewright.bench.peers import Feeds
from tilewright.runtime.model import load
from tilewright.timing import race

_FEWEST_ROUNDS, _ROUNDS, _BOUTS = 3, 7, 3


@dataclass(frozen=True)
class Duel:
    rounds: Sequence[dict[str, float]]  # the seconds of "new" and of "old"

    @property
    def ratio(self) -> float:
        """Round by round, so that a machine which drifts favours neither."""
        return statistics.median(times["new"] / times["old"] for times in self.rounds)

    @property
    def old_seconds(self) -> float:
        return statistics.median(times["old"] for times in self.rounds)


def hold_duel(new: Path, old: Path, feeds: Feeds, allowance: float, deadline: float) -> Duel:
    """A build that seems too slow gets two more bouts. `deadline` is on the monotonic clock."""
    rounds: list[dict[str, float]] = []
    for _ in range(_BOUTS):
        # Both from their files, and afresh, since where memory happens to lie affects speed.
        models = {"new": load(new), "old": load(old)}
        runs = [(name, partial(model.run, feeds)) for name, model in models.items()]
        for _ in range(_ROUNDS):
            start = time.monotonic()
            rounds.append(race(dict(runs), 1, models["new"].threads))
            runs.reverse()
            now = time.monotonic()
            if len(rounds) >= _FEWEST_ROUNDS and now + 2 * (now - start) > deadline:
                return Duel(rounds)
        if Duel(rounds).ratio <= 1 + allowance:
            break
    return Duel(rounds)
