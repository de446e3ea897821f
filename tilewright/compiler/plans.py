"""Finds a model's stored plans, and applies the one that serves an error budget."""

import hashlib
import logging
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.base.units import format_error
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.errors import TilewrightWarning
from tilewright.ir import index as ix
from tilewright.ir import structural_hash
from tilewright.ir.graph import tensor_type
from tilewright.ir.sizes import likely_sizes
from tilewright.transform.quantization.variants import VARIANTS

if TYPE_CHECKING:
    from tilewright.database.plans import Curve, PlanKey, Point
    from tilewright.database.store import Database

_log = logging.getLogger(__name__)


def with_plan(
    compilation: Compilation, database: "Database", budget: float, measure: str | None = None
) -> Compilation:
    """Apply the fastest stored plan within a budget. Without one, warn and stay in float32.

    The budget is in the measure that the model was tuned for, unless another is named.
    """
    stored = stored_curve(compilation, database)
    if curve := stored and stored.in_measure(measure):
        explain_choice(curve, budget, stored)
        return at_point(compilation, curve, curve.within(budget), budget)
    command = f"`tune --inputs SAMPLES --error {budget:g}{f' --measure {measure}' * bool(measure)}`"
    why = f"whose error in {measure} is unknown" if stored else _why_unusable(compilation, database)
    if why:
        message = f"The database has a plan only {why}, so this is float32. Run {command} again."
        compilation = compilation.narrowed(Precision(budget=budget, measure=measure))
    else:
        message = (
            "The database has no plan for this model with these sizes and options on this CPU, so "
            f"this is float32. Run {command}."
        )
    warnings.warn(message, TilewrightWarning, stacklevel=3)
    return compilation


def explain_choice(curve: "Curve", budget: float, earlier: "Curve | None") -> None:
    """Say so if a budget gives float32, or no more than the tighter one of an earlier tuning."""
    point, faster = curve.within(budget), curve.next_faster(budget)
    tighter = earlier.budget if earlier and earlier.measured_by == curve.measured_by else None
    further = "No faster one was found at any error."
    if not curve.is_complete:
        further = "The tuning ran out of time, so another may find one."
    elif faster:
        further = f"The next faster one needs an error of {format_error(faster.error)}."
    if not point.variants:
        message = "No measured plan is both faster and within %g, so the model stays float32. %s"
        _log.warning(message, budget, further)
    elif tighter is not None and tighter < budget and curve.within(tighter) is point:
        message = "An error of %g gives no faster plan than %g does. %s"
        _log.warning(message, budget, tighter, further)


def _why_unusable(compilation: Compilation, database: "Database") -> str:
    """Return why the database's plans for this model cannot be used, or "" if it has none."""
    from tilewright.database.plans import has_outdated_plan, planned_weights

    source = compilation.module.source
    if has_outdated_plan(database, plan_key(compilation), source.path if source else ""):
        return "from another release, which may err by more than it says"
    if source and (known := planned_weights(database, source.path)) and source.digest not in known:
        return "for other weights of this model, and none may serve unchecked"
    return ""


def stored_curve(compilation: Compilation, database: "Database") -> "Curve | None":
    """Return the curve for a model, unless it names a layer or variant that the model lacks."""
    from tilewright.database.plans import find_curve

    machines = compilation.preferred.serving(database.machines())
    if (curve := find_curve(database, plan_key(compilation), machines)) is None:
        return None
    layers = {layer.key: layer for layer in compilation.layers}
    named = {pair for point in curve.points for pair in point.variants.items()}
    fits = all(k in layers and v in VARIANTS and VARIANTS[v].suits(layers[k]) for k, v in named)
    return curve if fits else None


def at_point(
    compilation: Compilation, curve: "Curve", point: "Point", budget: float
) -> Compilation:
    chosen = {x: point.variants[x.key] for x in compilation.layers if x.key in point.variants}
    measure = None if curve.has_own_metric else curve.measure
    return compilation.narrowed(Precision(chosen, None, budget, measure, point.error))


def plan_key(compilation: Compilation) -> "PlanKey":
    from tilewright.database.plans import PlanKey

    def described(shape: Sequence[ix.Dim]) -> list[object]:
        return [[(s.low, s.high, *likely_sizes(s)) for s in ix.leaves(n)] or n for n in shape]

    module, settings = compilation.module, compilation.settings
    kinds = ((param.name, tensor_type(param)) for param in module.main.params)
    inputs = [(name, kind.dtype, described(kind.shape)) for name, kind in kinds]
    ties = [(tie.input, tie.output) for tie in module.state]
    facts: tuple[object, ...]
    facts = inputs, module.main.output_names, ties, settings.math, sorted(settings.place)
    if (cuts := module.reading.cuts) or module.padding:  # the error counts only what is read
        facts += [(name, cuts[name].items) for name in sorted(cuts)], module.padding
    weights = module.source.digest if module.source else structural_hash(module)
    return PlanKey(weights, hashlib.sha256(repr(facts).encode()).hexdigest())
