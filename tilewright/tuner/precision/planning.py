"""Tunes a model's precision and its schedules, and stores the curve of error against time.

The stages come in the order of what they gain, and each may be cut short by the time limit.
Whatever has been measured by then gives the curve, and a later run goes on from it.
"""

import contextlib
import logging
import math
from dataclasses import dataclass, replace

from tilewright.base.deadline import stopping_after
from tilewright.base.version import release
from tilewright.bench.measures import Metric, samples_needed, sensible_measures
from tilewright.bench.samples import Given, Samples
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.compiler.plans import explain_choice, plan_key, stored_curve
from tilewright.database.measurements import Subject, find_measurements, store_measurements
from tilewright.database.plans import INFINITE, Curve, Point, store_curve
from tilewright.errors import TilewrightError
from tilewright.options.config import OWN_METRIC
from tilewright.tuner.precision.candidates import Candidates, Plan
from tilewright.tuner.precision.curve import advice_on_samples, curve_of
from tilewright.tuner.precision.knapsack import Moves
from tilewright.tuner.precision.search import PlanSearch
from tilewright.tuner.precision.survey import Survey
from tilewright.tuner.precision.timing import Timer
from tilewright.tuner.result import TuneResult
from tilewright.tuner.tuning import Tuning

_FEWEST_SAMPLES = 8
_FOR_THE_CURVE = "the curve"
_CONFIRMING = 1 / 5  # of the time that is left for trials, the most that is kept back from them
_log = logging.getLogger(__name__)


def tune_within(
    tuning: Tuning,
    compilation: Compilation,
    given: Given,
    error: float,
    measure: str | None = None,
    metric: Metric | None = None,
) -> TuneResult:
    measure = None if metric else measure or "l2"
    compilation = compilation.narrowed(Precision(budget=error, measure=measure))
    with tuning.database() as database:
        earlier = stored_curve(compilation, database)
    with contextlib.ExitStack() as stack:
        planner = None
        with tuning.budget.enforced():
            tuning.show("reading the samples")
            samples = stack.enter_context(enough_samples(given, tuning.runnable(compilation)))
            tuning = replace(tuning, runs=samples.representative())
            timer = Timer(tuning, compilation, stack)
            planner = _Planner(tuning, compilation, samples, timer, error, metric)
            stack.callback(planner.save)
            planner.find_plans(earlier)
        if planner and planner.has_begun:
            result, curve = planner.finish()
            explain_choice(curve, error, earlier)
            return result
    return _unplanned(tuning, compilation, error, earlier)


def _unplanned(
    tuning: Tuning, compilation: Compilation, error: float, earlier: Curve | None
) -> TuneResult:
    """End a run that has had no time for plans. Earlier ones stay, and serve the new budget."""
    measure = compilation.precision.measure or OWN_METRIC
    curve = earlier and replace(earlier.remeasured(measure), budget=error, is_complete=False)
    is_narrow = curve and curve.within(error).variants
    _log.warning(
        "The time ran out before any plan was measured on these samples, so %s. Give more time.",
        "an earlier plan stays" if is_narrow else "the model stays float32",
    )
    if curve:
        _store(tuning, compilation, curve)
    result = tuning.run(compilation, times_the_model=False)
    result = replace(result, measure=measure, complete=False)
    return _with_curve(result, curve, error, curve.points[0].ms) if curve else result


def _path(compilation: Compilation) -> str:
    return source.path if (source := compilation.module.source) else ""


def _store(tuning: Tuning, compilation: Compilation, curve: Curve) -> None:
    with tuning.database() as database:
        key, machine = plan_key(compilation), compilation.preferred.machine
        store_curve(database, key, _path(compilation), machine, curve)


@dataclass
class _Planner:
    tuning: Tuning
    compilation: Compilation
    samples: Samples
    timer: Timer
    error: float
    metric: Metric | None
    has_begun: bool = False  # whether what is measured may take the place of an earlier curve

    def __post_init__(self) -> None:
        whole, named = self.compilation, self.compilation.precision.measure
        self._measure = named or OWN_METRIC
        sensible_measures(self.samples.outputs, named)  # it refuses one that suits no output
        self._subject = Subject(
            plan_key(whole), whole.preferred.machine, self.samples.digest, release()
        )
        with self.tuning.database() as database:
            self._kept = find_measurements(database, self._subject)
        self.candidates = Candidates(
            self.tuning, self.timer, whole, self.samples, self._kept, self._measure, self.metric
        )
        self._survey, self._unsearched = Survey(self.candidates, self.save), True

    def save(self) -> None:
        with self.tuning.database() as database:
            store_measurements(database, self._subject, _path(self.compilation), self._kept)

    def find_plans(self, earlier: Curve | None) -> None:
        self._survey.time_float32()
        self._check_samples()
        self._try_earlier(earlier)
        self.has_begun = True
        self._survey.run()
        self._survey.warn_of_unreached()
        search, searched = PlanSearch(self.candidates, self._moves()), self._kept.searched
        goal = f"{self._measure} {self.error!r}"
        if (goal in searched and not self.metric) or search.for_budget(self.error):
            searched[:] = dict.fromkeys([*searched, goal])
            self._unsearched = False
        goal = f"{self._measure} {_FOR_THE_CURVE}"
        if (goal not in searched or self.metric) and search.for_curve():
            searched[:] = dict.fromkeys([*searched, goal])

    def finish(self) -> tuple[TuneResult, Curve]:
        """Tune the schedules of the chosen plan, and measure again the plans that this changes."""
        budget, curve = self.tuning.budget, self._store()
        chosen = self.compilation
        with budget.enforced():
            chosen = self.candidates.narrowed(self._plan(curve.within(self.error)))
        again = self.candidates.seconds_again * len(curve.points)
        result = self.tuning.run(
            chosen,
            lambda: self._others(curve),
            times_the_model=False,
            afterwards=min(again, _CONFIRMING * max(budget.time_left, 0)),
        )
        with budget.enforced():
            self._confirm()
        curve = self._store()
        known = self.candidates.find(self._plan(curve.within(self.error)))
        assert known is not None
        self._explain(known.time)
        result = _with_curve(result, curve, self.error, self._kept.default_ms)
        plan_ms = known.untuned_time and known.untuned_time * self._kept.default_ms
        failed = result.failed + self._survey.failed
        return replace(result, failed=failed, seconds=budget.elapsed, plan_ms=plan_ms), curve

    def _try_earlier(self, earlier: Curve | None) -> None:
        """Measure the plan that other samples gave, as time may not suffice to find it again."""
        if earlier and self.tuning.budget.seconds < math.inf and self._survey.left_to_do():
            is_comparable = self.metric and earlier.has_own_metric
            curve = earlier if is_comparable else earlier.remeasured(self._measure)
            if not self.candidates.find(plan := self._plan(curve.within(self.error))):
                self.tuning.show("measuring the earlier plan")
                self.candidates.add(plan)

    def _left_to_do(self) -> list[str]:
        return self._survey.left_to_do() + ["the best plan for the budget"] * self._unsearched

    def _moves(self) -> Moves:
        return Moves(self._survey.options())

    def _plan(self, point: Point) -> Plan:
        return self.candidates.plan_of(point.variants)

    def _store(self) -> Curve:
        curve = curve_of(self.candidates, self.error, self._survey.options())
        curve = replace(curve, is_complete=not self._left_to_do())
        self.save()
        _store(self.tuning, self.compilation, curve)
        return curve

    def _others(self, curve: Curve) -> list[Compilation]:
        """Return the compilations of a curve's plans, or of as many as there is time for."""
        budget, plans = self.tuning.budget, [self._plan(point) for point in curve.points]
        with stopping_after((budget.time_left - budget.reserved) / 3):
            for plan in plans:
                self.candidates.narrowed(plan)
        return list(map(self.candidates.narrowed, filter(self.candidates.is_ready, plans)))

    def _confirm(self) -> None:
        """Bring the curve's plans up to date with their schedules, the chosen one first."""
        done, options = list[Plan](), self._survey.options()
        while self.tuning.budget.allows(self.candidates.seconds_again):
            curve = curve_of(self.candidates, self.error, options)
            plans = [self._plan(point) for point in (curve.within(self.error), *curve.points)]
            if not (left := [plan for plan in plans if plan not in done]):
                return
            count = sum(plan in done for plan in plans[1:])
            self.tuning.show("confirming the tuned plans", count, len(curve.points))
            self.candidates.update(left[0])
            self.candidates.time_untuned(plans[0])
            done.append(left[0])

    def _check_samples(self) -> None:
        """Warn early if not even a plan that changes nothing could be shown to meet the budget."""
        known, count = self.candidates.find({}), len(self.samples)
        if self._measure != "top1" or not known:
            return
        if INFINITE > (error := self.candidates.error(known)).bound > self.error >= error.limit:
            needed = samples_needed("top1", error, count, self.error)
            _log.warning(
                "These %d samples have too few rows to show that at most %g of them change: they "
                "can show no less than %.2g. %s",
                *(count, self.error, error.bound),
                f"At least {needed} such samples are needed."
                if needed
                else "Allow a larger error.",
            )

    def _explain(self, time: float) -> None:
        if advice := advice_on_samples(self.candidates, self.error, time):
            _log.warning(advice)
        if left := self._left_to_do():
            _log.warning(
                "The time ran out before these were measured: %s. The same command goes on from "
                "here, and may find a faster plan.",
                "; ".join(left),
            )


def _with_curve(result: TuneResult, curve: Curve, error: float, default_ms: float) -> TuneResult:
    best = curve.within(error)
    known = (point for point in curve.points if point.error < INFINITE or not point.variants)
    return replace(
        result,
        default_ms=default_ms,
        tuned_ms=best.ms,
        timed=True,
        measure=curve.measured_by,
        error=best.error,
        complete=curve.is_complete,
        curve=[{"error": point.error, "ms": point.ms, **point.values} for point in known],
    )


def enough_samples(given: Given, compilation: Compilation) -> Samples:
    """Return the samples with the strict build's outputs, unless they are too few for a plan."""
    samples = Samples(given, compilation.strict().build({}), compilation.module.reading)
    if len(samples) < _FEWEST_SAMPLES:
        with samples:
            raise TilewrightError(
                f"A plan needs at least {_FEWEST_SAMPLES} different samples, half to choose it and "
                f"half to confirm it, and there are {len(samples)}. 24 or more are better. Give a "
                "folder of .npz files, or one .npz that stacks them along the first axis."
            )
    return samples
