"""Knobs: the named choices through which one rule gives a whole space of schedules."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar, cast

from tilewright.ir import index as ix
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.types import itemsize
from tilewright.settings import Settings
from tilewright.target import Target

Knob: TypeAlias = bool | int | str
Knobs: TypeAlias = Mapping[str, Knob]
# Given a knob's name, its options and its default, picks one: a search, a record or the default.
Chooser: TypeAlias = Callable[[str, Sequence[Knob], Knob], Knob]
K = TypeVar("K", bound=Knob)

ALGORITHM, DIRECT = "algorithm", "direct"
_LENGTHS = (128, 1, 13, 512)


def replaying(knobs: Knobs) -> Chooser:
    """Stored knobs. One that is absent, or no longer an option, gets its default."""

    def choose(name: str, options: Sequence[Knob], default: Knob) -> Knob:
        return options[options.index(knobs[name])] if knobs.get(name) in options else default

    return choose


DEFAULTS = replaying({})


@dataclass(frozen=True)
class Space:
    """What a rule is given: the machine, and a way to choose. Options are fixed for each task."""

    settings: Settings
    chooser: Chooser = DEFAULTS
    prefix: str = ""
    chosen: dict[str, Knob] = field(default_factory=dict)
    options: dict[str, Sequence[Knob]] = field(default_factory=dict)
    defaults: dict[str, Knob] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.settings.target

    @property
    def threads(self) -> int:
        return self.settings.threads

    @property
    def is_strict(self) -> bool:
        """Whether what has been chosen computes just as the definition does."""
        return self.chosen.get(ALGORITHM, DIRECT) == DIRECT

    def choose(self, name: str, options: Sequence[K], default: K) -> K:
        name = self.prefix + name
        if name not in self.chosen:
            self.options[name], self.defaults[name] = options, default
            self.chosen[name] = self.chooser(name, options, default)
        return cast(K, self.chosen[name])

    def flag(self, name: str, default: bool) -> bool:
        return self.choose(name, (False, True), default)

    def count(self, name: str, options: Sequence[int], near: float) -> int:
        """One of some positive numbers; by default the one nearest in ratio to `near`."""
        nearest = min(options, key=lambda n: abs(math.log(n / max(near, 1e-9))))
        return self.choose(name, options, nearest)

    def within(self, name: str) -> "Space":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def fixed(self) -> "Space":
        """A space with no choices, for a stage too slight to spend trials on."""
        return Space(self.settings)

    def lanes(self, dtype: str, extent: Dim) -> int:
        """The vector width along an axis. Half width is a choice where it leaves fewer idle."""
        widest = self.target.vector_bytes // max(itemsize(dtype), 4)
        size = max(typical(extent), 1)
        while widest >= 2 * size and widest > 1:
            widest //= 2
        if widest < 8 or (size % widest == 0 and widest < 16):
            return widest
        return self.choose("lanes", (widest // 2, widest), widest)


def likely_sizes(symbol: Symbol) -> Sequence[int]:
    """The sizes to plan and time a free dimension for. A narrow range is taken for a batch size."""
    if symbol.likely:
        return symbol.likely
    wanted = _LENGTHS if symbol.high > 32 else (1, symbol.high)
    return list({min(max(symbol.low, size), symbol.high): None for size in wanted})


def sample_points(symbols: Sequence[Symbol]) -> list[dict[Symbol, int]]:
    """All symbols at their chief sizes, and then each in turn at its others."""
    chief = {symbol: likely_sizes(symbol)[0] for symbol in symbols}
    return [chief, *(chief | {s: size} for s in symbols for size in likely_sizes(s)[1:])]


def blended(ratios: Sequence[float]) -> float:
    """One figure for all the sample points: a geometric mean in which the chief weighs half."""
    chief, *others = ratios
    return math.sqrt(chief * statistics.geometric_mean(others or [chief]))


def sampled(*extents: Dim) -> list[tuple[int, ...]]:
    return [ix.concrete(extents, point) for point in sample_points(ix.leaves(*extents))]


def typical(extent: Dim) -> int:
    if isinstance(extent, int):
        return extent
    return int(ix.evaluate(extent, {s: likely_sizes(s)[0] for s in ix.leaves(extent)}))


def ladder(limit: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ... and last the limit itself."""
    rungs = {n for power in range(limit.bit_length()) for n in (1 << power, 3 << power)}
    return sorted({n for n in rungs if n < limit} | {max(limit, 1)})
