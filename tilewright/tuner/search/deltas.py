"""Expresses knobs as deltas from their defaults, so that they carry over to other tasks.

"Twice the usual row parts" means something for any convolution. "24 row parts" does not.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tilewright.schedule.knobs import ALGORITHM, Chooser, Knob, Knobs

# By a knob's stem: for a count, the factor on its default; for any other knob, its value. No factor
# leads to or from zero, so such a count is given as text.
Deltas: TypeAlias = Mapping[str, bool | float | str]


def stem(name: str, algorithm: Knob | None) -> str:
    """Return a knob's name without that of its algorithm."""
    return name.removeprefix(f"{algorithm}.")


def deltas_of(knobs: Knobs, defaults: Knobs) -> Deltas:
    def delta(value: Knob, default: Knob) -> bool | float | str:
        if isinstance(value, bool | str):
            return value
        return float(f"{value / int(default):.4g}") if value and default else str(value)

    changed = (name for name in knobs if knobs[name] != defaults[name])
    return {stem(n, knobs.get(ALGORITHM)): delta(knobs[n], defaults[n]) for n in changed}


def applying(deltas: Deltas) -> Chooser:
    """Return a chooser for one schedule, which takes the option nearest to each delta."""
    algorithm: Knob | None = None

    def choose(name: str, options: Sequence[Knob], default: Knob) -> Knob:
        nonlocal algorithm
        wanted, chosen = deltas.get(stem(name, algorithm)), default
        if isinstance(wanted, float) and not isinstance(default, bool | str) and default:
            counts = filter(None, options)
            chosen = min(counts, key=lambda n: abs(math.log(int(n) / (wanted * default))))
        elif isinstance(wanted, bool | str):
            chosen = next((option for option in options if str(option) == str(wanted)), default)
        algorithm = chosen if name == ALGORITHM else algorithm
        return chosen

    return choose
