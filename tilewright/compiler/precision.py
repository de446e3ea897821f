"""Finds the variants that could make a layer faster, and applies a precision that users name."""

import logging

from tilewright.base.target import Target
from tilewright.compiler.compilation import Compilation, Precision
from tilewright.errors import TilewrightError, nearest
from tilewright.ir.sizes import typical
from tilewright.options.config import PRECISIONS
from tilewright.transform.quantization.layers import Layer, WeightLayer
from tilewright.transform.quantization.variants import VARIANTS, Variant

_FEW_ROWS = 32  # up to so many, fetching the weights may take longer than multiplying by them
_WINOGRAD_GAIN = 2.5  # over direct FMA, for a float32 convolution with windows that overlap
_log = logging.getLogger(__name__)


def promising(layer: Layer, target: Target) -> list[str]:
    """Return the variants that could make a layer faster, the most accurate first."""
    suited = (variant for variant in VARIANTS.values() if variant.suits(layer))
    return [v.name for v in suited if (v.rates(target) if v.operands else _reads_less(v, layer))]


def _reads_less(variant: Variant, layer: Layer) -> bool:
    """Return whether a variant shrinks the weights of a layer whose time goes to reading them."""
    if not isinstance(layer, WeightLayer) or typical(layer.rows) > _FEW_ROWS:
        return False
    return variant.precision != "float16" or (layer.half or layer.source).data.itemsize > 2


def with_precision(compilation: Compilation, name: str) -> Compilation:
    """Apply one precision to each layer of weights that it suits, unless float32 is faster."""
    if name not in PRECISIONS:
        raise TilewrightError(
            f"There is no precision {name!r}.{nearest(str(name), PRECISIONS)} "
            f"Use one of: {', '.join(PRECISIONS)}."
        )
    if name == "float32":
        return compilation
    target, chosen = compilation.preferred.settings.target, dict[Layer, str]()
    layers = [layer for layer in compilation.layers if isinstance(layer, WeightLayer)]
    for layer in layers:
        suited = (v for v in VARIANTS.values() if v.precision == name and v.suits(layer))
        # Among equals, the first is the more accurate.
        best = max(suited, key=lambda variant: variant.speedup(target), default=None)
        if best and best.speedup(target) >= (1 if layer.taps == 1 else _WINOGRAD_GAIN):
            chosen[layer] = best.name
    if chosen:
        _log.warning(
            "%d of %d layers are in %s. The error was not measured: for that, use "
            "`tune --inputs SAMPLES --error E`.",
            *(len(chosen), len(layers), name),
        )
    else:
        _log.warning("No layer of this model gains from %s here, so it stays as it is.", name)
    return compilation.narrowed(Precision(chosen, name=name))
