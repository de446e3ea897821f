"""Times a new build in turn with the published one, and repeats a timing that looks bad."""

import time
from pathlib import Path

import numpy as np

from tilewright.bench.draws import with_fixed_draws
from tilewright.bench.peers import Feeds
from tilewright.bench.timing import paired_ratio, run_timer, time_in_turn
from tilewright.runtime.model import load, repeatable

_SECONDS = 3.0  # of one attempt
_ATTEMPTS = 3  # before a slower build is called a regression


def time_against_published(
    new: Path, old: Path, feeds: Feeds, allowance: float, deadline: float
) -> tuple[float, float]:
    """Return the new build's time over the old one's, and the old one's seconds.

    A build that seems too slow is timed again, unless the monotonic clock nears the `deadline`.
    """
    times = np.zeros((0, 2))
    for _ in range(_ATTEMPTS):
        start = time.monotonic()
        # Both from their files, and afresh, since where memory happens to lie affects speed.
        models = (with_fixed_draws(load(path)) for path in (new, old))  # noise may decide sizes
        timers = [run_timer(repeatable(model, feeds)) for model in models]
        times = np.concatenate([times, time_in_turn(timers, min(_SECONDS, (deadline - start) / 2))])
        if paired_ratio(*times.T) <= 1 + allowance or 2 * time.monotonic() - start > deadline:
            break
    return paired_ratio(*times.T), float(np.median(times[:, 1]))
