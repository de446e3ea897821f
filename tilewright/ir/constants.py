"""This module finds the constants that have equal contents, so that they are stored once."""

from collections import defaultdict

import numpy as np

from tilewright.ir.graph import Constant

_SAMPLED = 64  # a sample of so many elements nearly always tells unequal constants apart


class DistinctConstants(dict[Constant, Constant]):
    """Maps each constant to the first one that had the same type and bits."""

    def __init__(self) -> None:
        self._alike: defaultdict[object, list[Constant]] = defaultdict(list)

    def __missing__(self, constant: Constant) -> Constant:
        bits = _bits(constant)
        sample = bits.flat[:: max(bits.size // _SAMPLED, 1) | 1].tobytes()
        alike = self._alike[constant.type, sample]
        first = next((other for other in alike if np.array_equal(_bits(other), bits)), None)
        alike += [constant] * (first is None)
        self[constant] = first or constant
        return self[constant]


def _bits(constant: Constant) -> np.ndarray:
    return constant.data.view(f"u{constant.data.itemsize}")
