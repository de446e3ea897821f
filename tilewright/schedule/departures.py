"""Knobs told as departures from their defaults, which is the form that carries to other tasks.

"Twice the usual row parts" means something for any convolution. "24 row parts" does not.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tilewright.schedule.knobs import ALGORITHM, Chooser, Knob, Knobs

# By a knob's stem: for a count, the factor on its default; for any other knob, its value.
Departures: TypeAlias = Mapping[str, bool | float | str]

_DETAILS = frozenset({"accumulators", "group", "lanes", "unroll", "vectors", "warm"})


def is_detail(name: str) -> bool:
    """Whether a knob only trims a schedule. The large gains come from tiles, parts and orders."""
    return name.rpartition(".")[2] in _DETAILS


def stem(name: str, algorithm: Knob | None) -> str:
    """A knob's name without that of its algorithm."""
    return name.removeprefix(f"{algorithm}.")


def departure(value: Knob, default: Knob) -> bool | float | str:
    if isinstance(value, bool | str):
        return value
    return float(f"{value / int(default):.4g}")


def departures_of(knobs: Knobs, defaults: Knobs) -> Departures:
    algorithm = knobs.get(ALGORITHM)
    changed = (name for name in knobs if knobs[name] != defaults[name])
    return {stem(name, algorithm): departure(knobs[name], defaults[name]) for name in changed}


def departing(departures: Departures) -> Chooser:
    """Takes the option nearest to each departure. Good for one schedule."""
    algorithm: Knob | None = None

    def choose(name: str, options: Sequence[Knob], default: Knob) -> Knob:
        nonlocal algorithm
        wanted, chosen = departures.get(stem(name, algorithm)), default
        if isinstance(wanted, float) and not isinstance(default, bool | str):
            chosen = min(options, key=lambda n: abs(math.log(int(n) / (wanted * default))))
        elif type(wanted) is type(default) and wanted in options:
            chosen = options[options.index(wanted)]
        algorithm = chosen if name == ALGORITHM else algorithm
        return chosen

    return choose
