"""The report's three charts, as lines and dots in the units of their axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.database.nights import Outcome
from tilewright.report import axes
from tilewright.report.portrait import Portrait
from tilewright.units import format_ms

Point: TypeAlias = tuple[float, float]
_NUMBERED, _APART = 10, 0.07  # kernels on the roofline; the fraction of a chart between numbers


@dataclass(frozen=True)
class Dot:
    at: Point
    kind: str  # a class in the style sheet
    hint: str
    radius: float = 4
    rank: int | None = None  # of the kernel that it stands for
    label: str = ""


@dataclass(frozen=True)
class Chart:
    x: axes.Axis
    y: axes.Axis
    line: Sequence[Point]
    dots: Sequence[Dot]


def latency_by_night(nights: Sequence[Outcome]) -> Chart | None:
    """The line follows the build that was served, and each dot is a night's own build."""
    served = [(n, night.served_ms) for n, night in enumerate(nights) if night.served_ms]
    times = [night.ms for night in nights if night.ms] + [ms for _, ms in served]
    if not times:
        return None
    x = axes.labelled("night", [f"{n.measured_at:%b} {n.measured_at.day}" for n in nights])
    y = axes.linear("ms", times)

    def dot(number: int, night: Outcome) -> Dot:
        facts = [night.status, night.ms and format_ms(night.ms)]
        is_new = night.changed or night.options != nights[max(number - 1, 0)].options
        facts += [is_new and "another model or other options"]
        hint = f"{night.measured_at:%Y-%m-%d %H:%M} UTC: {', '.join(map(str, filter(None, facts)))}"
        radius = 4.5 if len(nights) < 45 or night.status not in ("published", "kept") else 2.5
        return Dot((number, night.ms or y.low), night.status + " new" * is_new, hint, radius)

    return Chart(x, y, served, [dot(*each) for each in enumerate(nights)])


def best_against_trials(portrait: Portrait) -> Chart | None:
    if not any(ms for _, ms in portrait.curve):
        return None
    ends = [*portrait.curve[1:], (portrait.trials, 0)]
    pairs = zip(portrait.curve, ends, strict=True)
    steps = [(x, ms) for (start, ms), (end, _) in pairs for x in (start, end)]
    dots = [Dot(at, "kernel", f"After {at[0]:,} trials: {format_ms(at[1])}") for at in steps]
    y = axes.linear("ms", [ms for _, ms in steps])
    return Chart(axes.counting("trials", portrait.trials), y, steps, [dots[0], dots[-1]])


def roofline(portrait: Portrait) -> Chart | None:
    """Of the CPU's kernels that do arithmetic. A dot's area grows with its share of the time."""
    timed = [(rank, k.time) for rank, k in enumerate(portrait.kernels, 1) if k.time]
    timed = [(rank, time) for rank, time in timed if time.of_peak_flops and time.gbytes]
    if not (timed and portrait.peaks):
        return None
    points = [(time.gflops / time.gbytes, time.gflops) for _, time in timed]
    peak, bandwidth = portrait.peaks.flops / 1e9, portrait.peaks.bytes / 1e9
    ridge = peak / bandwidth
    x = axes.logarithmic("FLOP per byte", [ridge, *(x for x, _ in points)])
    y = axes.logarithmic("GFLOP/s", [peak, peak / 4, *(y for _, y in points)])
    start = max(x.low, y.low / bandwidth)

    dots, numbered = [], list[Point]()
    for (rank, time), at in zip(timed, points, strict=True):
        place = x.place(at[0]), y.place(at[1])
        has_room = rank <= _NUMBERED and all(math.dist(place, p) > _APART for p in numbered)
        numbered += [place] * has_room
        hint = (
            f"{rank}. {time.name}: {time.gflops:,.1f} GFLOP/s, {time.gbytes:,.1f} GB/s, "
            f"{time.share:.1%} of the time"
        )
        radius = max(3.5 + 14 * math.sqrt(time.share), 8 * has_room)
        kind = "kernel numbered" if has_room else "kernel minor"
        dots.append(Dot(at, kind, hint, radius, rank, str(rank) * has_room))
    dots.sort(key=lambda dot: bool(dot.label))  # those with numbers are drawn on top
    return Chart(x, y, [(start, start * bandwidth), (ridge, peak), (x.high, peak)], dots)
