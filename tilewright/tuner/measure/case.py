"""Defines `Case`, one call of a kernel that trials time."""

import itertools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilewright.ir import PrimFunc, Symbol, expr
from tilewright.ir import index as ix
from tilewright.ir.index import Axis
from tilewright.ir.sizes import sample_points


@dataclass(frozen=True, eq=False)
class Case:
    """A case is one call of a kernel: its sizes, and those of its inputs that steer its work."""

    sizes: tuple[int, ...]  # of the kernel's symbols
    tables: Mapping[int, np.ndarray] = field(default_factory=dict)  # by position

    @cached_property
    def key(self) -> tuple[object, ...]:
        sums = ((n, zlib.crc32(table.tobytes())) for n, table in self.tables.items())
        return *self.sizes, *sums

    def dims(self, func: PrimFunc) -> dict[Symbol, int]:
        return dict(zip(func.symbols, self.sizes, strict=True))

    def operations(self, func: PrimFunc) -> int:
        """Count the call's arithmetic and its stores."""
        stores = (ix.product(buffer.shape) for buffer in func.outputs)
        return int(ix.evaluate(ix.total([func.flops, *stores]), self.dims(func)))


def likely_cases(func: PrimFunc) -> list[Case]:
    """Return a kernel's likely sizes, with no more rows than its tables of indices have."""
    tables = (load for check in func.checks for load in expr.loads(check.value))
    limits = [
        (index.extent, length)
        for load in tables
        for index, length in zip(load.indices, load.buffer.shape, strict=True)
        if isinstance(index, Axis) and isinstance(index.extent, Symbol)
    ]
    points = sample_points(func.symbols)
    for point, (rows, length) in itertools.product(points, limits):
        point[rows] = max(min(point[rows], int(ix.evaluate(length, point))), rows.low)
    return list(map(Case, dict.fromkeys(tuple(point.values()) for point in points)))
