"""Lists the cases. Their sizes are those of layers in common networks, at a batch of 1."""

from benchmarks.operators.cases import (
    control,
    elementwise,
    images,
    layers,
    movement,
    quantized,
    reductions,
)

FAMILIES = reductions, movement, layers, quantized, control, elementwise, images
CASES = [case for family in FAMILIES for case in family.CASES]
