"""Gives a compilation its precision: one that the user names, or a plan from the database."""

import hashlib
import logging
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.base.target import Target
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.errors import TilewrightError, TilewrightWarning, nearest
from tilewright.ir import index as ix
from tilewright.ir import structural_hash
from tilewright.ir.graph import tensor_type
from tilewright.ir.matrix import INSTRUCTIONS
from tilewright.ir.sizes import likely_sizes, typical
from tilewright.options.config import PRECISIONS
from tilewright.transform.quantization.layers import Layer
from tilewright.transform.quantization.variants import VARIANTS, Variant

if TYPE_CHECKING:
    from tilewright.database.plans import Curve, PlanKey, Point
    from tilewright.database.store import Database

_FEW_ROWS = 32  # up to so many, fetching the weights may take longer than multiplying by them
_WINOGRAD_GAIN = 2.5  # over direct FMA, for a float32 convolution with windows that overlap
_log = logging.getLogger(__name__)


def _rates(variant: Variant, target: Target) -> list[int]:
    """Return the rates of the target's instructions that take a variant's operands."""
    rows = [row for row in INSTRUCTIONS.values() if row.feature_of(target)]
    if variant.operands == "codes":
        return [row.rate_on(target) for row in rows if row.takes_codes]
    kinds = ("int8", "int16") if variant.operands == "int8" else (variant.operands,)
    return [row.rate_on(target) for row in rows if row.right in kinds]


def speedup(variant: Variant, target: Target) -> float:
    """Return the peak of a variant's best instruction over that of FMA."""
    suits_fma = variant.operands in (None, "bfloat16")
    return max(_rates(variant, target), default=suits_fma * target.fma_rate) / target.fma_rate


def promising(layer: Layer, target: Target) -> list[str]:
    """Return the variants that could make a layer faster, the most accurate first."""
    is_starved = typical(layer.rows) <= _FEW_ROWS
    useful = (v for v in VARIANTS.values() if (_rates(v, target) if v.operands else is_starved))
    return [variant.name for variant in useful if variant.suits(layer)]


def with_precision(compilation: Compilation, name: str) -> Compilation:
    """Apply one precision to each layer that it suits, unless float32 is clearly faster there."""
    if name not in PRECISIONS:
        raise TilewrightError(
            f"There is no precision {name!r}.{nearest(str(name), PRECISIONS)} "
            f"Use one of: {', '.join(PRECISIONS)}."
        )
    if name == "float32":
        return compilation
    target, chosen = compilation.preferred.settings.target, {}
    for layer in compilation.layers:
        suited = (v for v in VARIANTS.values() if v.precision == name and v.suits(layer))
        # Among equals, the first is the more accurate.
        best = max(suited, key=lambda variant: speedup(variant, target), default=None)
        if best and speedup(best, target) >= (1 if layer.taps == 1 else _WINOGRAD_GAIN):
            chosen[layer] = best.name
    if chosen:
        _log.warning(
            "%d of %d layers are in %s. The error was not measured: for that, use "
            "`tune --inputs SAMPLES --error E`.",
            *(len(chosen), len(compilation.layers), name),
        )
    else:
        _log.warning("No layer of this model gains from %s here, so it stays as it is.", name)
    return compilation.narrowed(Precision(chosen, name=name))


def with_plan(compilation: Compilation, database: "Database", budget: float) -> Compilation:
    """Apply the fastest stored plan within a budget. Without one, warn and stay in float32."""
    if curve := stored_curve(compilation, database):
        if not (point := curve.within(budget)).variants:
            _log.warning(
                "No narrower plan is both faster and within %g, so this is float32.", budget
            )
        return at_point(compilation, point, budget)
    command = f"`tune --inputs SAMPLES --error {budget:g}`"
    if why := _why_unusable(compilation, database):
        message = f"The database has a plan only {why}, so this is float32. Run {command} again."
        compilation = compilation.narrowed(Precision(budget=budget))
    else:
        message = (
            "The database has no plan for this model with these sizes and options on this CPU, so "
            f"this is float32. Run {command}."
        )
    warnings.warn(message, TilewrightWarning, stacklevel=3)
    return compilation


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


def at_point(compilation: Compilation, point: "Point", budget: float) -> Compilation:
    chosen = {x: point.variants[x.key] for x in compilation.layers if x.key in point.variants}
    return compilation.narrowed(Precision(chosen, budget=budget, error=point.error))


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
