"""Knobs are the named choices through which one rule gives a whole space of schedules."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar, cast

from tilewright.base.target import Target
from tilewright.ir import index as ix
from tilewright.ir.index import Axis, Dim
from tilewright.ir.sizes import typical
from tilewright.ir.types import itemsize
from tilewright.options.settings import Settings

Knob: TypeAlias = bool | int | str
Knobs: TypeAlias = Mapping[str, Knob]
# A chooser picks a knob's value, given its name, its options and its default.
Chooser: TypeAlias = Callable[[str, Sequence[Knob], Knob], Knob]
K = TypeVar("K", bound=Knob)
T = TypeVar("T")

ALGORITHM, DIRECT = "algorithm", "direct"
# Knobs that were tuned for another range of sizes hold the sizes timed, as JSON under this name.
TIMED_AT = "timed_at"
_FEWEST_TO_HALVE = 8  # with this many lanes or more, half width is offered if lanes would idle
_WIDE_LANES = 16  # with this many or more, half width is always offered


def replaying(knobs: Knobs) -> Chooser:
    """Return a chooser that gives stored knobs, and the default for one absent or out of range."""

    def choose(name: str, options: Sequence[Knob], default: Knob) -> Knob:
        return options[options.index(knobs[name])] if knobs.get(name) in options else default

    return choose


DEFAULTS = replaying({})


@dataclass(frozen=True)
class Space:
    """A space gives a rule its target, and records its choices. A knob's options never vary."""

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
    def float_lanes(self) -> int:
        return self.target.vector_bytes // itemsize("float32")

    @property
    def cache_budget(self) -> int:
        """One block of a product may take this many float32 elements, which is half of L2."""
        return self.target.l2_bytes // 2 // itemsize("float32")

    def choose(self, name: str, options: Sequence[K], default: K) -> K:
        name = self.prefix + name
        if name not in self.chosen:
            self.options[name], self.defaults[name] = options, default
            self.chosen[name] = self.chooser(name, options, default)
        return cast(K, self.chosen[name])

    def pick(self, name: str, options: Mapping[str, T]) -> T:
        """Choose one of some named objects, by default the first. The knob holds its name."""
        return options[self.choose(name, list(options), next(iter(options)))]

    def flag(self, name: str, default: bool) -> bool:
        return self.choose(name, (False, True), default)

    def count(self, name: str, options: Sequence[int], near: float) -> int:
        """Choose one of some positive numbers, by default the one nearest in ratio to `near`."""
        nearest = min(options, key=lambda n: abs(math.log(n / max(near, 1e-9))))
        return self.choose(name, options, nearest)

    def within(self, name: str) -> "Space":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def fixed(self) -> "Space":
        """Return a space that always gives defaults, for a stage too cheap to spend trials on."""
        return Space(self.settings)

    def lanes(self, dtype: str, extent: Dim) -> int:
        """Choose the vector width along an axis. Half width is an option if fewer lanes idle."""
        widest = self.target.vector_bytes // max(itemsize(dtype), itemsize("float32"))
        size = max(typical(extent), 1)
        while widest >= 2 * size and widest > 1:
            widest //= 2
        if widest < _FEWEST_TO_HALVE or (size % widest == 0 and widest < _WIDE_LANES):
            return widest
        return self.choose("lanes", (widest // 2, widest), widest)


def part_counts(limit: int) -> list[int]:
    """Return the options for a number of parts: 1, 2, 3, 4, 6, 8, 12, ... and the limit itself."""
    counts = {n for power in range(limit.bit_length()) for n in (1 << power, 3 << power)}
    return sorted({n for n in counts if n < limit} | {max(limit, 1)})


def typical_points(axes: Iterable[Axis]) -> int:
    """Return how many points some axes span, with each free dimension at its primary size."""
    return typical(ix.product(axis.extent for axis in axes))
