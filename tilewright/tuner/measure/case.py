"""Defines `Case`, one call of a kernel that trials time."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilewright.ir import PrimFunc, Symbol
from tilewright.ir import index as ix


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
