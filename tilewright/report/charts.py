"""Computes the report's charts, as lines and dots in the units of their axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.base.units import format_ms
from tilewright.bench.kernels import Remark
from tilewright.database.nights import Outcome
from tilewright.report import axes
from tilewright.report.profile import Profile

Point: TypeAlias = tuple[float, float]
_NUMBERED = 10  # of the slowest kernels get a number on the roofline
_APART = 0.07  # the least distance between two numbers, as a fraction of the chart
_OFF_THE_ROOFLINE = Remark.GPU, Remark.NO_PEAK
_CROWDED = 45  # with this many nights or more, ordinary nights get smaller dots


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
    other_lines: Mapping[str, Sequence[Point]] = field(default_factory=dict)  # by their labels


def latency_by_night(nights: Sequence[Outcome]) -> Chart | None:
    """Chart the served build's latency as a line, and each night's own build as a dot."""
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
        radius = 4.5 if len(nights) < _CROWDED or night.status not in ("published", "kept") else 2.5
        return Dot((number, night.ms or y.low), night.status + " new" * is_new, hint, radius)

    return Chart(x, y, served, [dot(*each) for each in enumerate(nights)])


def best_against_trials(profile: Profile) -> Chart | None:
    if not any(ms for _, ms in profile.curve):
        return None
    ends = [*profile.curve[1:], (profile.trials, 0)]
    pairs = zip(profile.curve, ends, strict=True)
    stairs = [(x, ms) for (start, ms), (end, _) in pairs for x in (start, end)]
    dots = [Dot(at, "kernel", f"After {at[0]:,} trials: {format_ms(at[1])}") for at in stairs]
    y = axes.linear("ms", [ms for _, ms in stairs])
    return Chart(axes.counting("trials", profile.trials), y, stairs, [dots[0], dots[-1]])


def time_against_error(profile: Profile) -> Chart | None:
    """Chart the stored plans. float32 has no error, so it is drawn at a tenth of the least one."""
    if not profile.plans or len(points := profile.plans.points) < 2:
        return None
    least = min((point.error for point in points[1:] if point.error), default=1) / 10
    line = [(max(point.error, least), point.ms) for point in points]
    dots = []
    for at, point in zip(line, points, strict=True):
        hint = f"Error {point.error:.2g}: {format_ms(point.ms)}"
        dots.append(Dot(at, "kernel", hint, radius=7 if point.error == profile.error else 4))
    x = axes.logarithmic(f"error by {profile.plans.measured_by}", [error for error, _ in line])
    return Chart(x, axes.linear("ms", [ms for _, ms in line]), line, dots)


def roofline(profile: Profile) -> Chart | None:
    """Chart the CPU's kernels that do arithmetic. A dot's area grows with its share of time."""
    timed, points = [], []
    for rank, time in enumerate((kernel.time for kernel in profile.kernels), 1):
        if time and time.gflops and time.gbytes and time.remark not in _OFF_THE_ROOFLINE:
            timed.append((rank, time))
            points.append((time.gflops / time.gbytes, time.gflops))
    if not (timed and profile.peaks):
        return None
    peak, bandwidth = profile.peaks.flops / 1e9, profile.peaks.bytes / 1e9
    ridge, others = peak / bandwidth, profile.peaks.instructions.items()
    corners = {name: (ops / 1e9 / bandwidth, ops / 1e9) for name, ops in others}
    x = axes.logarithmic("FLOP per byte", [ridge, *(x for x, _ in (*points, *corners.values()))])
    y = axes.logarithmic("GFLOP/s", [peak, peak / 4, *(y for _, y in (*points, *corners.values()))])
    start = max(x.low, y.low / bandwidth)

    def roof(corner: Point) -> list[Point]:
        return [(start, start * bandwidth), corner, (x.high, corner[1])]

    dots, numbered = [], list[Point]()
    for (rank, time), at in zip(timed, points, strict=True):
        place = x.place(at[0]), y.place(at[1])
        has_room = rank <= _NUMBERED and all(math.dist(place, p) > _APART for p in numbered)
        numbered += [place] * has_room
        bound = "at most " * (time.remark is Remark.AT_MOST)
        hint = (
            f"{rank}. {time.name}: {bound}{at[1]:,.1f} GFLOP/s, "
            f"{time.gbytes:,.1f} GB/s{' from a cache' * (at[1] > at[0] * bandwidth)}, "
            f"{time.share:.1%} of the time{time.instruction and f', on {time.instruction}'}"
        )
        radius = max(3.5 + 14 * math.sqrt(time.share), 8 * has_room)
        kind = "kernel numbered" if has_room else "kernel minor"
        dots.append(Dot(at, kind, hint, radius, rank, str(rank) * has_room))
    dots.sort(key=lambda dot: bool(dot.label))  # those with numbers are drawn on top
    return Chart(x, y, roof((ridge, peak)), dots, {name: roof(at) for name, at in corners.items()})
