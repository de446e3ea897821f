"""Draws the curve from the measured plans, and says what more samples would let it offer."""

from collections.abc import Mapping, Sequence

from tilewright.bench.measures import Estimate, samples_needed, sensible_measures
from tilewright.bench.timing import SIGNIFICANT
from tilewright.database.measurements import MeasuredPlan
from tilewright.database.plans import INFINITE, Curve, Point
from tilewright.options.config import OWN_METRIC
from tilewright.transform.quantization.layers import Layer
from tilewright.tuner.precision.candidates import Candidates
from tilewright.tuner.precision.knapsack import Option

_APART = SIGNIFICANT**2  # in time, for the points beside the one that serves the budget
_MOST_ADVISED = 10_000  # samples; a plan that needs more lies at the very edge of its budget


def curve_of(
    candidates: Candidates, budget: float, options: Mapping[Layer, Sequence[Option]]
) -> Curve:
    """Return float32, and the plans that beat all more accurate ones."""
    first, *others = sorted(
        (_point(candidates, known) for known in candidates.measured),
        key=lambda point: (bool(point.variants), point.error, point.ms),
    )
    front = [first]
    for point in others:
        if point.error < INFINITE and point.ms * SIGNIFICANT < front[-1].ms:
            front.append(point)
    chosen, points = Curve(front, 0).within(budget), [first]
    for point in front[1:]:
        if point is chosen or point.ms * _APART < points[-1].ms:
            points.append(point)
    effects = {x.key: {option.variant: option.error for option in options[x]} for x in options}
    is_own = candidates.measure == OWN_METRIC
    measure = "l2" if is_own else candidates.measure
    return Curve(points, len(candidates.samples), is_own, effects, measure, budget)


def _point(candidates: Candidates, known: MeasuredPlan) -> Point:
    error, ms = candidates.error(known), known.time * candidates.measurements.default_ms
    shown = sensible_measures(candidates.samples.outputs, candidates.compilation.precision.measure)
    values = {name: known.errors[name][0] for name in shown}
    # float32 serves any budget, and so needs no margin.
    each = {name: Estimate(*known.errors[name]) for name in known.errors.keys() - {OWN_METRIC}}
    bounds = {
        name: each[name].bound if known.variants else each[name].value for name in sorted(each)
    }
    return Point(error.bound if known.variants else error.value, ms, known.variants, values, bounds)


def advice_on_samples(candidates: Candidates, budget: float, time: float) -> str | None:
    """Say how many samples could confirm a plan that takes clearly less than some time."""
    count, offers = len(candidates.samples), []
    for known in (known for known in candidates.measured if known.time * _APART < time):
        error = candidates.error(known)
        needed = samples_needed(candidates.measure, error, count, budget)
        if needed and needed <= _MOST_ADVISED:
            offers.append((needed, time / known.time, error.value))
    if not offers:
        return None
    needed, speed, value = min(offers, key=lambda offer: (offer[0], -offer[1]))
    return (
        f"A plan that is {speed:.2f} times as fast errs by {value:.2g} on these {count} samples, "
        f"but they are too few to show that fresh inputs stay within {budget:g}. About {needed} "
        "are needed."
    )
