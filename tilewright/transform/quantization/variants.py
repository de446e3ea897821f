"""A variant computes a layer with narrower numbers. This module lists them, and rounds the weights.

Activations get their scales at run time, so no variant depends on calibration data.
"""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tilewright.base.dtypes import HALVES, numpy_type
from tilewright.base.target import Target
from tilewright.ir import BlockBuilder, Constant
from tilewright.ir.graph import Call, Value, tensor_type
from tilewright.ir.headroom import LARGEST_BYTE, heaviest_sums, most_weight
from tilewright.ir.matrix import INSTRUCTIONS, needs_headroom
from tilewright.ops import linear, movement, packed
from tilewright.transform.quantization import attention
from tilewright.transform.quantization.layers import Layer, WeightLayer
from tilewright.transform.quantization.product import Product, Quantized
from tilewright.transform.quantization.rounding import COLUMN_NORM, rounded

# So many weights of 4 bits share a scale, and a rotation spreads an outlier over so many elements.
_GROUP = 32
_BUTTERFLY = np.array([[1, 1], [1, -1]], "float32")
_HADAMARD = Constant(reduce(np.kron, [_BUTTERFLY] * int(math.log2(_GROUP))))


@dataclass(frozen=True)
class Variant:
    name: str  # which stored plans hold
    precision: str  # the type of its weights, which `--precision` names
    # The type that it multiplies in, "codes" for bytes times packed codes, or None for float32.
    operands: str | None
    rotates: bool = False  # both operands by a Hadamard matrix, before they are rounded
    headroom: int = 0  # the weights are scaled so that `pmaddubsw` can sum so many words
    top: int = LARGEST_BYTE  # the largest code of an activation, if those are unsigned bytes

    @property
    def bits(self) -> int:
        """Return the bits that a weight is stored in."""
        return {"int4": 4, "int7": 8, "int8": 8}.get(self.precision, 16)

    def suits(self, layer: Layer) -> bool:
        if not isinstance(layer, WeightLayer):
            return self.name == attention.VARIANT
        if (self.rotates or self.precision == "int4") and (layer.window or layer.depth % _GROUP):
            return False
        if self.precision not in ("float16", "int4"):  # the scales of int4 are in float16
            return True
        limits = np.finfo("float16")
        return bool(limits.smallest_normal <= abs(layer.weights).max() < limits.max)

    def rates(self, target: Target) -> list[int]:
        """Return the rates of the target's instructions that make this variant worth trying.

        Where bytes need headroom, those that lack it are no faster than int16, and err more.
        """
        is_pointless = self.operands == "int8" and bool(self.headroom) != needs_headroom(target)
        return [] if is_pointless else self._rates(target)

    def speedup(self, target: Target) -> float:
        """Return the peak of this variant's best instruction over that of FMA."""
        suits_fma = self.operands in (None, "bfloat16")
        return max(self._rates(target), default=suits_fma * target.fma_rate) / target.fma_rate

    def emit(self, builder: BlockBuilder, call: Call, layer: WeightLayer) -> Value:
        """Emit one call of a layer in this variant."""
        if self.name not in layer.prepared:
            layer.prepared[self.name] = self._weights(layer)
        product, weights = Product(builder, call, any_magnitude=True), layer.prepared[self.name]
        x = call.args[0]
        if self.rotates:
            blocks = builder.emit(linear.rotate_blocks(product.cast(x, "float32"), _HADAMARD))
            x = builder.emit(movement.reshape(blocks, shape=tensor_type(x).shape))
        return product.multiply(rounded(product, x, self.operands, weights.form, self.top), weights)

    def _rates(self, target: Target) -> list[int]:
        """Return the rates of the target's instructions that take this variant's operands."""
        rows = [row for row in INSTRUCTIONS.values() if row.feature_of(target)]
        if self.operands == "codes":
            return [row.rate_on(target) for row in rows if row.takes_codes]
        kinds = ("int8", "int16") if self.operands == "int8" else (self.operands,)
        safe = (row for row in rows if not row.needs_headroom or row.words <= self.headroom)
        return [row.rate_on(target) for row in safe if row.right in kinds]

    def _weights(self, layer: WeightLayer) -> Quantized:
        weights = layer.weights
        if self.rotates:
            blocks = weights.reshape(-1, _GROUP, layer.columns)
            weights = (_HADAMARD.data / _GROUP @ blocks).reshape(weights.shape)
        if self.precision in HALVES:
            return Quantized(Constant(weights.astype(numpy_type(self.precision))))
        if self.precision == "int4":
            return _in_groups(weights)
        return self._in_columns(layer, weights)

    def _in_columns(self, layer: WeightLayer, weights: np.ndarray) -> Quantized:
        """Round weights to signed integers, with a scale for each column."""
        dtype = self.operands or self.precision
        scales = abs(weights).max(layer.summed, keepdims=True) / np.iinfo(dtype).max
        if words := self.headroom:  # each of the 2 * words weights in a sum may gain a half
            shares = weights / np.float32(most_weight(self.top) - words)
            sums = dict(heaviest_sums(shares, layer.summed[0]))[words]
            scales = np.maximum(scales, sums.max(layer.summed, keepdims=True))
        if dtype == "int16":  # a window's norm is up to the root of its taps times one pixel's
            squares = np.square(weights, dtype="float64").sum(layer.summed, keepdims=True)
            scales = np.maximum(scales, np.sqrt(squares * layer.taps) / COLUMN_NORM)
        scales = np.maximum(scales, np.finfo("float32").tiny).astype("float32")
        codes = np.rint(weights / scales).astype(dtype)
        return Quantized(Constant(codes), Constant(scales if layer.window else scales[0]))


def _in_groups(matrix: np.ndarray) -> Quantized:
    """Round a matrix to 4 bits, with a scale and a zero point for each group of a column."""
    form = packed.Format(4, len(matrix), matrix.shape[1], _GROUP)
    groups = matrix.T.reshape(form.columns, -1, _GROUP)
    low, high = np.minimum(groups.min(-1), 0), np.maximum(groups.max(-1), 0)
    scales = np.maximum((high - low) / 15, np.finfo("float16").smallest_subnormal).astype("float16")
    zeros = np.rint(-low / scales).clip(0, 15)
    codes = np.rint(groups / scales[..., None] + zeros[..., None]).clip(0, 15)
    return Quantized(*packed.pack(codes, scales, zeros.astype("uint8"), form), form)


# The variants are in order of their usual error, the smallest first.
_VARIANTS = (
    Variant("float16_weights", "float16", None),
    Variant("int16", "int16", "int16"),
    Variant("float16", "float16", "float16"),
    Variant("bfloat16", "bfloat16", "bfloat16"),
    Variant("int8_weights", "int8", None),
    Variant("int8_rotated", "int8", "int8", rotates=True),
    Variant("int8", "int8", "int8"),
    # A rotation evens the activations out, so they can spare a bit, which doubles the headroom.
    Variant("int7_rotated", "int7", "int8", rotates=True, headroom=4, top=127),
    Variant("int7", "int7", "int8", headroom=2),
    Variant("int4_weights", "int4", None),
    Variant("int4", "int4", "codes"),
)
VARIANTS = {variant.name: variant for variant in _VARIANTS}
