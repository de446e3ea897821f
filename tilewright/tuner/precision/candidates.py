"""Builds, times and checks whole plans, and keeps what it finds.

A plan is measured again only if its schedules have changed.
"""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.bench.measures import Estimate, Metric, errors_on, possible_measures
from tilewright.bench.samples import Samples
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import Task
from tilewright.compiler.tasks.records import best_records
from tilewright.database.measurements import MeasuredPlan, Measurements
from tilewright.database.plans import INFINITE
from tilewright.options.config import OWN_METRIC
from tilewright.schedule.knobs import Knobs
from tilewright.transform.quantization.layers import Layer
from tilewright.tuner.precision.timing import Timer, Times
from tilewright.tuner.tuning import Tuning

Plan = Mapping[Layer, str]  # the variant of each layer that is narrowed


@dataclass
class Candidates:
    tuning: Tuning
    timer: Timer
    compilation: Compilation  # in float32
    samples: Samples
    measurements: Measurements
    measure: str  # of the budget
    metric: Metric | None
    seconds_again: float = 0  # that the latest plan took, once its kernels were known
    _seconds_to_cut: float = 0  # the longest that finding a plan's kernels has taken
    _compilations: dict[frozenset[tuple[Layer, str]], Compilation] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Another run's metric may have been another function.
        for known in self.measurements.plans:
            known.errors.pop(OWN_METRIC, None)

    @property
    def seconds(self) -> float:
        """Return about how long it takes to measure a new plan."""
        return self.measurements.plan_seconds

    @property
    def measured(self) -> list[MeasuredPlan]:
        """Return the plans whose error is known, and which narrow no layer that is out of reach."""
        unreached = {key for key, own in self.measurements.reach.items() if not own.witnesses}
        known = (each for each in self.measurements.plans if self.measure in each.errors)
        return [each for each in known if unreached.isdisjoint(each.variants)]

    def kept_back(self, after: tuple[int, float]) -> float:
        """Return the seconds for so many plans, and for a share of the time limit."""
        plans, share = after
        return plans * self.seconds + self.tuning.budget.share_of_limit(share)

    def leaves_time(self, after: tuple[int, float], seconds: float | None = None) -> bool:
        """Return whether some work, by default one more plan, leaves what is kept back."""
        needed = self.seconds if seconds is None else seconds
        return self.tuning.budget.time_left - needed > self.kept_back(after)

    def find(self, plan: Plan) -> MeasuredPlan | None:
        variants = _by_key(plan)
        return next((known for known in self.measured if known.variants == variants), None)

    def plan_of(self, variants: Mapping[str, str]) -> Plan:
        return {x: variants[x.key] for x in self.compilation.layers if x.key in variants}

    def error(self, known: MeasuredPlan) -> Estimate:
        """Return a plan's error in the budget's measure, or infinity if it spoils any result."""
        is_broken = self.metric is None and known.errors["l2"][0] >= INFINITE
        return Estimate(*known.errors["l2" if is_broken else self.measure])

    def narrowed(self, plan: Plan) -> Compilation:
        if (key := frozenset(plan.items())) not in self._compilations:
            precision, start = replace(self.compilation.precision, variants=plan), time.monotonic()
            self._compilations[key] = self.compilation.narrowed(precision)
            self._seconds_to_cut = max(self._seconds_to_cut, time.monotonic() - start)
        return self._compilations[key]

    def is_ready(self, plan: Plan) -> bool:
        """Return whether a plan's kernels are known, so that `narrowed` takes no time."""
        return not plan or frozenset(plan.items()) in self._compilations

    def add(self, plan: Plan) -> Times:
        """Measure a plan with the best schedules so far, and return the times of its layers."""
        build = self.narrowed(plan)
        start = time.monotonic()
        knobs, schedules = self._schedules(build)
        model = self.timer.built(build, knobs)
        times = self.timer.time(build, knobs, model)
        found = errors_on(model, self.samples, possible_measures(model.outputs), self.metric)
        errors = {
            name: (min(value, INFINITE), min(bound, INFINITE), min(limit, INFINITE))
            for name, (value, bound, limit) in found.items()
        }
        before = self.find(plan)
        untuned = (before.untuned_time if before else None) if schedules else times.whole
        untuned = untuned if plan else 1
        self._keep(MeasuredPlan(_by_key(plan), errors, schedules, times.whole, untuned))
        self.measurements.default_ms = 1e3 * times.default_seconds
        self.seconds_again = time.monotonic() - start
        self.measurements.plan_seconds = self._seconds_to_cut + self.seconds_again
        return times

    def update(self, plan: Plan) -> None:
        """Measure a plan, unless that was done with the schedules that it has now."""
        known = self.find(plan)
        if known is None or known.schedules != self._schedules(self.narrowed(plan))[1]:
            self.add(plan)

    def time_untuned(self, plan: Plan) -> None:
        """Time a measured plan with default schedules too, unless that is known."""
        if (known := self.find(plan)) and known.untuned_time is None:
            build = self.narrowed(plan)
            times = self.timer.time(build, {}, self.timer.built(build, {}))
            self._keep(replace(known, untuned_time=times.whole))

    def _keep(self, new: MeasuredPlan) -> None:
        plans = self.measurements.plans
        plans[:] = [*(known for known in plans if known.variants != new.variants), new]

    def _schedules(self, build: Compilation) -> tuple[dict[Task, Knobs], str]:
        """Return the recorded knobs that are no defaults, and a hash of them."""
        with self.tuning.database() as database:
            found = best_records(database, build.tasks).items()
        tuned = {task: record for task, (record, _) in found if record.departures != {}}
        text = " ".join(f"{task.key} {record.fingerprint}" for task, record in tuned.items())
        digest = hashlib.sha256(text.encode()).hexdigest()[:16] if text else ""
        return {task: record.knobs for task, record in tuned.items()}, digest


def _by_key(plan: Plan) -> dict[str, str]:
    return {layer.key: variant for layer, variant in plan.items()}
