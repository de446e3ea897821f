"""A layout says how the elements of a buffer lie in memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.ir import index as ix
from tilewright.ir.index import Dim

LINE_BYTES = 64
LINE = 16  # float32 elements in a cache line
_SHORTEST_PADDED = 2  # a stride of up to so many lines is not padded, which would waste much
_CONFLICT = 8  # strides that are multiples of so many lines fall into few sets of the cache


@dataclass(frozen=True)
class Layout:
    """A layout lists levels, outermost first. Each is a dimension and the step taken along it.

    `((1, 16), (0, 1), (1, 1))` stores a matrix as panels of 16 columns. `skewed` pads strides so
    that rows start on cache lines and do not evict one another. `spare` maps a level to the number
    of its strides that may be read past the end of the buffer.
    """

    levels: tuple[tuple[int, int], ...]
    skewed: bool = False
    # Fingerprints hold a layout's repr. `spare` stays out, since the rest of a schedule implies it.
    spare: Mapping[int, int] = field(default_factory=dict, repr=False, hash=False)

    @staticmethod
    def ordered(dims: Sequence[int]) -> "Layout":
        return Layout(tuple((d, 1) for d in dims), skewed=True)

    @staticmethod
    def dense(rank: int) -> "Layout":
        return Layout(tuple((d, 1) for d in range(rank)))

    @property
    def inner_block(self) -> int:
        """The innermost dimension is padded to a multiple of this many elements."""
        blocks = (block for d, block in self.levels if d == self.levels[-1][0] and block > 1)
        return min(blocks, default=1)

    def size(self, shape: Sequence[Dim]) -> Dim:
        size, *strides = self._strides(shape)
        return size + ix.total(strides[level] * count for level, count in self.spare.items())

    def offset(self, indices: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
        left, parts = list(indices), []
        for (d, block), stride in zip(self.levels, self._strides(shape)[1:], strict=True):
            parts.append(left[d] // block * stride)
            left[d] %= block
        return ix.total(parts)

    def arrange(self, array: np.ndarray) -> np.ndarray:
        """Return a flat copy of an array in this layout, which must not be skewed."""
        extents = ix.concrete(self._extents(array.shape), {})
        by_dim = sorted(range(len(extents)), key=lambda level: self.levels[level][0])
        whole = [
            math.prod(n for n, (dim, _) in zip(extents, self.levels, strict=True) if dim == d)
            for d in range(array.ndim)
        ]
        if tuple(whole) != array.shape:
            array = np.pad(array, [(0, w - n) for w, n in zip(whole, array.shape, strict=True)])
        split = array.reshape([extents[level] for level in by_dim])
        return split.transpose(np.argsort(by_dim)).ravel()

    def _extents(self, shape: Sequence[Dim]) -> list[Dim]:
        spans, extents = list(shape), []
        for d, block in self.levels:
            extents.append(ix.ceil_div(spans[d], block))
            spans[d] = block
        return extents

    def _strides(self, shape: Sequence[Dim]) -> list[Dim]:
        """Return the total size, followed by the stride of each level."""
        strides: list[Dim] = [1]
        for extent in reversed(self._extents(shape)):
            stride = strides[0] * extent
            is_long = isinstance(stride, int) and stride > _SHORTEST_PADDED * LINE
            if self.skewed and extent != 1 and is_long:
                stride += -stride % LINE
                stride += LINE * (stride % (_CONFLICT * LINE) == 0)
            strides.insert(0, stride)
        return strides
