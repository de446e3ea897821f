"""Translates the com.microsoft operators, which ONNX Runtime's optimiser and quantiser write.

Where an operator's specification leaves something open, ONNX Runtime's CPU kernel decides.
"""

from tilewright.frontend.onnx.microsoft import (
    attention,
    blockwise,
    fused,
    grouped,
    normalization,
    quantized,
    variants,
)

FAMILIES = attention, blockwise, fused, grouped, normalization, quantized, variants
WITH_HALVES = blockwise, grouped  # they keep weights and caches as half floats
WITH_NARROW = "QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized"
