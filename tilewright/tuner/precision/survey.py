"""Surveys a model's layers: which the samples reach, and each variant's time and error in them.

The most telling measurements come first, and any may be left for a later run. Until a variant's
errors are measured, they are estimated from how the layers respond to a disturbance.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from tilewright.base.deadline import stopping_after
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.precision import promising
from tilewright.compiler.tasks.extraction import Task
from tilewright.errors import listed
from tilewright.schedule.knobs import ALGORITHM
from tilewright.transform.quantization.layers import Layer
from tilewright.transform.quantization.variants import VARIANTS, Variant
from tilewright.tuner.budget import Budget
from tilewright.tuner.precision.candidates import Candidates, Plan
from tilewright.tuner.precision.effects import BROKEN, layer_effects
from tilewright.tuner.precision.knapsack import Option
from tilewright.tuner.precision.reach import Disturbances
from tilewright.tuner.precision.savings import savings

_FLOAT32 = "float32"
_SCREENING = 0.4  # the largest share of the budget that goes to choosing instructions
_SCREENED_BUILDS = 4  # share it; so many have instructions that are held back, at most
_SCREENING_PATIENCE = 2  # trials of one task: its default, and the instruction that may beat it
_WORTHWHILE = 0.03  # of a layer's time; a variant must save so much more than a more accurate one
_LEAST_ERROR = 1e-6  # for a layer that changed no output, times its variant's rank
# Each stage leaves the time to measure so many plans, and this share of the limit for trials.
_AFTER_REACH, _AFTER_TIMES, _AFTER_EFFECTS = (3, 0.05), (1, 0.05), (4, 0.2)
_log = logging.getLogger(__name__)


@dataclass
class Survey:
    candidates: Candidates
    save: Callable[[], None]
    failed: int = 0  # trials

    def __post_init__(self) -> None:
        self._tuning, self._kept = self.candidates.tuning, self.candidates.measurements
        self._budget, self._compilation = self._tuning.budget, self.candidates.compilation
        self._target = self._compilation.preferred.settings.target

    def time_float32(self) -> None:
        if _FLOAT32 in self._kept.times and self.candidates.find({}):
            return
        samples = self.candidates.samples
        for number in self._tuning.stage("running the strict build", range(len(samples))):
            samples[number]
        self._tuning.show("timing the float32 build")
        if _FLOAT32 in self._kept.times:  # only its error by a user's metric is unknown
            self.candidates.add({})
        else:
            self._add(_FLOAT32, {})

    def run(self) -> None:
        self._find_reach()
        leading = self._leading()
        self._time_variants(leading, _AFTER_TIMES)
        # Outliers make the errors of bytes the hardest to foresee.
        self._measure_effects([name for name in leading if VARIANTS[name].bits == 8])
        self._time_variants(self._untimed(), _AFTER_EFFECTS)
        self._measure_effects(sorted(VARIANTS, key=lambda name: VARIANTS[name].bits != 8))

    def options(self) -> dict[Layer, list[Option]]:
        """Return each layer's worthwhile variants. Savings are shares of the model's time."""
        options = defaultdict[Layer, list[Option]](list)
        for rank, (name, saved) in enumerate(self._savings().items(), 1):
            errors = self._estimated_effects(name) | self._kept.effects.get(name, {})
            for layer, share in saved.items():
                error = max(errors[layer.key], rank * _LEAST_ERROR)
                options[layer].append(Option(name, share, error))
        return options

    def left_to_do(self) -> list[str]:
        """Return what is not measured yet, in words."""
        counts = {
            "the reach of {} layer(s)": len(self._unprobed()),
            "the times of {} variant(s)": len(self._untimed()),
            "the layers' errors in {} variant(s)": len(self._unmeasured()),
        }
        return [words.format(count) for words, count in counts.items() if count]

    def warn_of_unreached(self) -> None:
        probed = (x for x in self._compilation.layers if x.key in self._kept.reach)
        if names := [layer.name for layer in probed if not self._kept.reach[layer.key].witnesses]:
            _log.warning(
                "These layers stay in float32, as too few samples show their effect: %s. To narrow "
                "them, add samples that use them, and shuffle the samples.",
                listed(names),
            )

    def _add(self, name: str, plan: Plan) -> None:
        self._screen(self.candidates.narrowed(plan))
        times = self.candidates.add(plan).layers
        layers = plan or self._compilation.layers
        self._kept.times[name] = {layer.key: times.get(layer, 0) for layer in layers}
        self._kept.searched.clear()
        self.save()

    def _unprobed(self) -> list[Layer]:
        """Return the layers whose reach is not known, the slowest first."""
        times = self._kept.times.get(_FLOAT32, {})
        layers = (layer for layer in self._compilation.layers if layer.key not in self._kept.reach)
        return sorted(layers, key=lambda layer: -times.get(layer.key, 0))

    def _find_reach(self) -> None:
        if not (layers := self._unprobed()):
            return
        left, stage = self._budget.time_left, "finding the layers that the samples reach"
        if (
            self._kept.reach
            and self._untimed()
            and left < 2 * self.candidates.kept_back(_AFTER_REACH)
        ):
            return  # the layers of an earlier run have no plan yet
        self._tuning.show(stage, 0, len(layers))
        disturbances = Disturbances(self._here, layers, self.candidates.samples)
        left = self._budget.time_left
        with stopping_after(max(left - self.candidates.kept_back(_AFTER_REACH), left / 3)):
            for layer in self._tuning.stage(stage, layers):
                self._kept.reach[layer.key] = disturbances.reach(layer)
        self.save()

    @property
    def _here(self) -> Compilation:
        return self._tuning.runnable(self._compilation)

    def _uniform_plans(self) -> dict[str, Plan]:
        """Return, for each variant, the plan with it in all layers where it could be faster."""
        plans, target = defaultdict[str, dict[Layer, str]](dict), self._target
        for layer in self._compilation.layers:
            if (reach := self._kept.reach.get(layer.key)) and reach.witnesses:
                for name in promising(layer, target):
                    plans[name][layer] = name
        return {name: plans[name] for name in VARIANTS if name in plans}

    def _leading(self) -> list[str]:
        """Return the quickest variant of 16 bits and that of 8, which gain the most."""

        def speed(variant: Variant) -> float:
            return variant.speedup(self._target) if variant.operands else 32 / variant.bits

        offered = [VARIANTS[name] for name in self._uniform_plans()]
        widths = ([variant for variant in offered if variant.bits == bits] for bits in (16, 8))
        return [max(alike, key=speed).name for alike in widths if alike]

    def _untimed(self) -> dict[str, Plan]:
        """Return the uniform plans in which some layer is not timed."""
        plans, times = self._uniform_plans().items(), self._kept.times
        return {n: plan for n, plan in plans if any(x.key not in times.get(n, ()) for x in plan)}

    def _time_variants(self, names: Iterable[str], after: tuple[int, float]) -> None:
        plans, total = self._untimed(), len(self._uniform_plans())
        for name in [name for name in names if name in plans]:
            is_first = self._kept.times.keys() <= {_FLOAT32}
            if not (is_first or self.candidates.leaves_time(after)):
                return
            self._tuning.show("timing each variant", total - len(plans), total, name)
            self._add(name, plans.pop(name))

    def _screen(self, build: Compilation) -> None:
        """Try instructions that are never defaults, so that a variant is timed at its best."""

        def is_held_back(task: Task) -> bool:
            space = task.schedule()[1]
            default = space.chosen.get(ALGORITHM)
            return default is not None and default != space.options[ALGORITHM][0]

        whole, share = self._budget, _SCREENING / _SCREENED_BUILDS
        tasks = list(filter(is_held_back, build.tasks))
        most = min(share * whole.trials, _SCREENING * whole.trials - whole.used)
        if (trials := min(most, 2 * _SCREENING_PATIENCE * len(tasks))) <= 0:
            return
        seconds = share * whole.time_left
        part = Budget(math.ceil(trials), seconds, _SCREENING_PATIENCE, counts_earlier_runs=True)
        self.failed += replace(self._tuning, budget=part).search_only(build, tasks)
        whole.used += part.used

    def _savings(self) -> dict[str, dict[Layer, float]]:
        """Return what each variant saves in the layers where it beats the more accurate ones."""
        layers, best = self._compilation.layers, defaultdict[Layer, float](float)

        def times(name: str) -> dict[Layer, float]:
            own = self._kept.times.get(name, {})
            return {layer: own[layer.key] for layer in layers if layer.key in own}

        before, saved = times(_FLOAT32), defaultdict[str, dict[Layer, float]](dict)
        for name in VARIANTS:
            for layer, share in savings(before, after := times(name), list(after)).items():
                if share > best[layer] + _WORTHWHILE * before[layer]:
                    saved[name][layer] = best[layer] = share
        return saved

    def _uniform_error(self, name: str) -> float:
        variants = dict.fromkeys(self._kept.times[name], name)
        errors = (known.errors["l2"][0] for known in self._kept.plans if known.variants == variants)
        return min(next(errors, BROKEN), BROKEN)

    def _estimated_effects(self, name: str) -> dict[str, float]:
        """Divide the error of a variant's uniform plan among its layers, by how they respond."""
        responses = {key: self._kept.reach[key].error for key in self._kept.times[name]}
        scale = self._uniform_error(name) / (math.hypot(*responses.values()) or 1)
        return {key: scale * response for key, response in responses.items()}

    def _unmeasured(self) -> dict[str, list[Layer]]:
        """Return the layers whose error is only estimated, by variant."""
        missing = {
            name: [layer for layer in saved if layer.key not in self._kept.effects.get(name, ())]
            for name, saved in self._savings().items()
        }
        return {name: layers for name, layers in missing.items() if layers}

    def _measure_effects(self, names: Iterable[str]) -> None:
        missing, stage = self._unmeasured(), "measuring each layer's error"
        missing = {name: missing[name] for name in names if name in missing}
        seconds = 2 * self.candidates.seconds
        for done, (name, layers) in enumerate(missing.items()):
            if not self.candidates.leaves_time(_AFTER_EFFECTS, seconds):
                return
            start, show = time.monotonic(), partial(self._tuning.show, stage, done, len(missing))
            show(name)
            witnesses = {layer: self._kept.reach[layer.key].witnesses for layer in layers}
            found = self._here, witnesses, name, self.candidates.samples, self._budget.seconds, show
            with stopping_after(self._budget.time_left - self.candidates.kept_back(_AFTER_TIMES)):
                errors = {layer.key: error for layer, error in layer_effects(*found).items()}
                self._kept.effects.setdefault(name, {}).update(errors)
                self._kept.searched.clear()
            seconds = time.monotonic() - start
            self.save()
