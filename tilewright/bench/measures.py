"""Measures an error in the terms of a model's task, and estimates what fresh inputs will show.

`l2` and a user's metric are averages, `top1` counts rows, and `cosine` and `max` are worst cases.
"""

import math
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import numpy as np

from tilewright.bench.error import Outputs, PooledError, Rows, comparable, only_read
from tilewright.bench.runs import results
from tilewright.bench.samples import Samples
from tilewright.errors import TilewrightError
from tilewright.options.config import MEASURES, OWN_METRIC
from tilewright.runtime.artifact import TensorInfo
from tilewright.runtime.model import Model

Metric = Callable[[Outputs, Outputs], float]

_ROUNDING = 1e-3  # a metric such as 1 - cosine may come out a little below zero
_MARGIN = 2  # standard errors
_AIM = 0.9  # of a budget, which leaves room for fresh inputs to differ from the samples
_TAIL, _RARE = 1 / 4, 1 / 400  # shares of the samples: those that show the tail, and beyond a bound
_BEYOND_WORST = 1.25  # times the worst sample, the least that a worst case is taken to be
# A graph does not say what its outputs mean, so their names do.
_SCORES = re.compile("logit|score|prob|class|label", re.IGNORECASE)
_VECTORS = re.compile("hidden|embed|feature|pool|present|state|audio|wave|image", re.IGNORECASE)


class Estimate(NamedTuple):
    value: float  # on all the samples
    bound: float  # the least budget that fresh inputs of the same kind are unlikely to exceed
    limit: float  # what the bound would come to with ever more samples


@dataclass
class Difference:
    """Holds how the results for one sample differ from the reference's."""

    l2: PooledError = field(default_factory=PooledError)
    # Those that changed and all, by each output's position and whether it has floats.
    rows: dict[tuple[int, bool], np.ndarray] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)  # by the other measures
    is_broken: bool = False  # the run failed, or a shape, a mask or a NaN differs


def judged_outputs(outputs: Sequence[TensorInfo], measure: str) -> list[int]:
    """Return the positions of the outputs that a measure applies to."""
    floats = [n for n, info in enumerate(outputs) if "float" in info.dtype]
    wide = [n for n in floats if outputs[n].shape[-1:] not in ([], [1])]
    if measure == "cosine":
        return wide
    if measure == "top1":
        integers = [n for n in range(len(outputs)) if n not in floats]
        return sorted(([n for n in wide if _may_be_scores(outputs[n])] or wide) + integers)
    return list(range(len(outputs)))


def _may_be_scores(info: TensorInfo) -> bool:
    has_classes = "float" in info.dtype and isinstance(info.shape[-1], int)
    return bool(_SCORES.search(info.name) or (has_classes and not _VECTORS.search(info.name)))


def possible_measures(outputs: Sequence[TensorInfo]) -> list[str]:
    return [name for name in MEASURES if judged_outputs(outputs, name)]


def sensible_measures(outputs: Sequence[TensorInfo], chosen: str | None = None) -> list[str]:
    """Return the chosen measure, and the others that say something about these outputs."""
    if chosen and chosen not in possible_measures(outputs):
        raise TilewrightError(
            f"The measure {chosen} compares rows of two or more floats, and no output of this "
            "model has such rows. Use max or l2."
        )
    scores, vectors = ([outputs[n] for n in judged_outputs(outputs, m)] for m in ("top1", "cosine"))
    idle = {
        "top1": bool(vectors) and not any(map(_may_be_scores, scores)),
        "cosine": all(_SCORES.search(info.name) for info in vectors),
    }
    return [name for name in possible_measures(outputs) if name == chosen or not idle.get(name)]


def errors_on(
    model: Model,
    samples: Samples,
    measures: Collection[str],
    metric: Metric | None = None,
    numbers: Iterable[int] | None = None,
) -> dict[str, Estimate]:
    """Return a model's error by each measure, and by any metric, on all or some of the samples."""
    numbers = range(len(samples)) if numbers is None else numbers
    each = [_difference(model, samples, number, measures, metric) for number in numbers]
    return {name: _estimate(each, name) for name in (*measures, *[OWN_METRIC] * bool(metric))}


def _difference(
    model: Model, samples: Samples, number: int, measures: Collection[str], metric: Metric | None
) -> Difference:
    (feeds, expected), count, difference = samples[number], len(model.outputs), Difference()
    try:
        found = results(model, feeds)
    except TilewrightError:  # as when a narrower layer leads to an index out of range
        return Difference(is_broken=True)
    runs = [slice(count), slice(-count, None)][: len(feeds)]  # the last, and the first
    if metric:
        values = (_as_error(metric(found[run], expected[run])) for run in runs)
        difference.values[OWN_METRIC] = statistics.fmean(values)
    ours, theirs = only_read(found, expected, samples.positions_read(feeds))
    difference.l2.add(ours, theirs)
    judged = {name: judged_outputs(model.outputs, name) for name in measures if name != "l2"}
    for run in runs if judged else ():
        for position, pair in enumerate(zip(ours[run], theirs[run], strict=True)):
            _compare(difference, position, *pair, [m for m in judged if position in judged[m]])
    return difference


def _compare(
    difference: Difference, output: int, found: np.ndarray, expected: np.ndarray, names: list[str]
) -> None:
    """Add what some measures find in one output to a sample's difference."""
    if (rows := comparable(found, expected)) is None:
        difference.is_broken = True
        return
    for name in names if expected.size else ():
        if name == "top1":
            key = output, "float" in expected.dtype.name
            changed = _changed(rows) if key[1] else found != expected
            counts = np.array([np.count_nonzero(changed), changed.size])
            difference.rows[key] = difference.rows.get(key, 0) + counts
        elif name == "max" or rows.found.shape[1] > 1:  # a single element has no direction
            gaps = np.abs(rows.found - rows.expected) if name == "max" else _cosine_gaps(rows)
            difference.values[name] = max(difference.values.get(name, 0), float(gaps.max()))


def _changed(rows: Rows) -> np.ndarray:
    """Return whether each row that has a choice now has another largest element. Ties are equal."""
    found, expected, kept = rows
    if kept is not None:
        has_choice = kept.sum(1) > 1
        found, expected = (np.where(kept, x, -math.inf)[has_choice] for x in (found, expected))
    if found.shape[1] < 2:
        return np.zeros(0, bool)
    ours = np.take_along_axis(expected, found.argmax(1, keepdims=True), 1)
    return np.asarray(ours[:, 0] < expected.max(1))


def _cosine_gaps(rows: Rows) -> np.ndarray:
    """Return 1 less each row's cosine similarity. A row of zeros is similar only to zeros."""
    found, expected, _ = rows
    dots, ours, theirs = (
        np.einsum("ij,ij->i", *pair)
        for pair in ((found, expected), (found, found), (expected, expected))
    )
    norms = np.sqrt(ours * theirs)
    cosines = np.divide(dots, norms, out=(ours == theirs).astype(float), where=norms > 0)
    return np.asarray(np.maximum(1 - cosines, 0))


def _as_error(value: object) -> float:
    number = np.asarray(value)
    if number.size != 1 or not isinstance(number.item(), Real) or number.item() < -_ROUNDING:
        raise TilewrightError(
            f"The metric gave {value!r:.60}. It must give one number, which is 0 for equal outputs "
            "and grows with their difference."
        )
    return math.inf if math.isnan(number.item()) else max(float(number.item()), 0)


def _estimate(each: Sequence[Difference], measure: str) -> Estimate:
    values = [one.values[measure] for one in each if measure in one.values]
    # A metric has the last word on any outputs that it was given.
    has_gaps = len(values) < len(each) if measure == OWN_METRIC else any(x.is_broken for x in each)
    if has_gaps or math.inf in values:
        return Estimate(math.inf, math.inf, math.inf)
    if measure == "l2":
        return _average(lambda part: PooledError.of(one.l2 for one in each[part]).value, len(each))
    if measure == OWN_METRIC:
        return _average(lambda part: statistics.fmean(values[part]), len(each))
    if measure == "top1":
        return _share([one.rows for one in each])
    # The gap of a cosine is the square of an angle, and it is angles that spread as errors do.
    power = 2 if measure == "cosine" else 1
    bound = _worst_case(np.array(values) ** (1 / power)) ** power if values else math.inf
    return Estimate(max(values, default=0), bound, bound)


def halves(count: int) -> tuple[range, range]:
    """Return the samples that rank the layers, and those that are held out from that."""
    return range(0, count, 2), range(1, count, 2)


def _average(pooled: Callable[[slice], float], count: int) -> Estimate:
    """Estimate an average, given a function that pools a slice of the samples."""
    middles, bounds = [], []
    for half in halves(count):
        own = [x for n in half if math.isfinite(x := pooled(slice(n, n + 1)))]
        # Pooling weighs a sample by its size, so the mean keeps large outputs from hiding others.
        middle = (
            max(pooled(slice(half.start, None, 2)), statistics.fmean(own or [0])) if half else 0
        )
        spread = statistics.stdev(own) / math.sqrt(len(own)) if len(own) > 1 else 0
        middles.append(middle)
        bounds.append(middle + _MARGIN * spread)
    least = pooled(slice(0, None, 2)) / _AIM
    return Estimate(pooled(slice(None)), max(least, *bounds), max(least, *middles))


def _share(each: Sequence[Mapping[tuple[int, bool], np.ndarray]]) -> Estimate:
    """Estimate the share of changed rows in the worst output, by Wilson's upper bound."""
    value, bounds, outputs = 0.0, [], {output for rows in each for output in rows}
    has_scores = any(is_float for _, is_float in outputs)
    for output in outputs:
        changed, rows = np.array([one[output] for one in each if output in one]).T
        # Integers beside scores, such as lengths, may be few. They count once one changes.
        if not (count := float(rows.sum())) or (has_scores and not (output[1] or changed.any())):
            continue
        share = float(changed.sum()) / count
        # The rows of one sample may change together, and then count as fewer.
        if variance := float(np.square(changed - share * rows).sum()) / count**2:
            count = min(count, share * (1 - share) / variance)
        room = _MARGIN**2 / count
        spread = math.sqrt(room * share * (1 - share) + room**2 / 4)
        value = max(value, share)
        bounds.append((share + room / 2 + spread) / (1 + room))
    return Estimate(value, max(bounds, default=math.inf), value)


def _worst_case(values: np.ndarray) -> float:
    """Return a value that is rarely exceeded, if the largest ones thin out exponentially."""
    if len(values) < 2:
        return float(values.max())
    count = math.ceil(_TAIL * len(values))
    threshold, *tail = np.sort(values)[-count - 1 :]
    # A few samples tell the tail's length only roughly, and it may be longer than they show.
    length = (np.mean(tail) - threshold) * (1 + _MARGIN * count**-0.5)
    return float(max(threshold + length * math.log(_TAIL / _RARE), _BEYOND_WORST * tail[-1]))


def samples_needed(measure: str, estimate: Estimate, count: int, budget: float) -> int | None:
    """Return about how many samples would bring a bound within a budget, if any number would."""
    _, bound, limit = estimate
    if not limit < budget < bound < (1 if measure == "top1" else math.inf):
        return None

    def samples_for(level: float) -> float:
        return (level * (1 - level) if measure == "top1" else 1) / (level - limit) ** 2

    return math.ceil(min(count * samples_for(budget) / samples_for(bound), 1e15) - 1e-6)
