"""Lays out a chart's axes: where a value lies, from 0 to 1, and which round values get a tick."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_TICKS = 5  # about so many labels fit along an axis
_LOG_MARGIN = 1.6  # the factor beyond the outermost values, which keeps their dots inside
_WIDE_RANGE = 300  # beyond this ratio, there is room for ticks only at the powers of ten


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_log: bool = False

    def place(self, value: float) -> float:
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def linear(title: str, values: Sequence[float]) -> Axis:
    """Return an axis that spans at least a tenth of the largest value, so noise looks small."""
    slack = max(max(values) / 10 - (max(values) - min(values)), 0) / 2
    low, high = max(min(values) - slack, 0), max(values) + slack
    step = _round_step((high - low) / _TICKS)
    ticks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    digits = max(-math.floor(math.log10(step)), 0)
    return Axis(title, ticks[0], ticks[-1], [(tick, f"{tick:,.{digits}f}") for tick in ticks])


def counting(title: str, count: int) -> Axis:
    step = max(round(_round_step(count / _TICKS)), 1)
    return Axis(title, 0, count, [(n, f"{n:,}") for n in range(0, count + 1, step)])


def logarithmic(title: str, values: Sequence[float]) -> Axis:
    low, high = min(values) / _LOG_MARGIN, max(values) * _LOG_MARGIN
    leads = (1,) if high / low > _WIDE_RANGE else (1, 3)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    ticks = [lead * 10.0**power for power in powers for lead in leads]
    return Axis(title, low, high, [(t, f"{t:,g}") for t in ticks if low <= t <= high], is_log=True)


def labelled(title: str, labels: Sequence[str]) -> Axis:
    """Return an axis of evenly spaced items, numbered from 0. The last always has its label."""
    shown = range(len(labels) - 1, -1, -math.ceil(len(labels) / _TICKS))
    return Axis(title, -0.5, len(labels) - 0.5, [(n, labels[n]) for n in shown])


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(lead * power for lead in (1, 2, 5, 10, 20) if lead * power >= least)
