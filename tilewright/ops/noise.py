"""This operator makes random numbers from a key, in the same way on any schedule and device."""

from collections.abc import Sequence

import numpy as np

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import operator


@operator
def uniform_noise(key: Tensor, *, shape: Sequence[Dim], dtype: str, second: bool = False) -> Tensor:
    """Return floats strictly between 0 and 1, hashed from the key and each position by SplitMix64.

    One key gives two independent tensors, and `second` selects between them.
    """
    digits = int(np.finfo(dtype).nmant)
    whole = "int32" if dtype == "float32" else "int64"

    def element(*at: Dim) -> Expr:
        position = te.index(2 * ix.flatten(at, shape) + int(second), "uint64")
        bits = (key[()] + position) * 0x9E3779B97F4A7C15
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = apply("xor", bits, apply("shr", bits, shift)) * factor
        top = te.cast(apply("shr", bits, 64 - digits), whole)
        return (te.cast(top, dtype) + 0.5) * 2.0**-digits

    return te.compute(shape, element, "noise")
