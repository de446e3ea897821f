"""The types of graph values: element type, shape and the device that holds them."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TypeAlias

from tilewright.dtypes import DTYPES, FLOATS, numpy_type
from tilewright.errors import TilewrightError
from tilewright.ir.index import Dim, Shape, product


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def itemsize(dtype: str) -> int:
    return numpy_type(dtype).itemsize


@dataclass(frozen=True)
class VirtualDevice:
    """Where a value lives. A field that is None is unconstrained."""

    kind: str | None = None
    index: int | None = None
    target: str | None = None
    scope: str | None = None

    def unify(self, other: VirtualDevice) -> VirtualDevice:
        """The device that meets the constraints of both."""
        merged = {}
        for field in fields(self):
            ours, theirs = getattr(self, field.name), getattr(other, field.name)
            if None not in (ours, theirs) and ours != theirs:
                raise TilewrightError(
                    f"A value cannot be on both {self} and {other}. Move it with device_copy."
                )
            merged[field.name] = theirs if ours is None else ours
        return VirtualDevice(**merged)

    def __str__(self) -> str:
        parts = ("?" if part is None else str(part) for part in vars(self).values())
        return ":".join(parts).rstrip(":?") or "?"


ANY_DEVICE = VirtualDevice()


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str = "float32"
    device: VirtualDevice = ANY_DEVICE

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise TilewrightError(
                f"Tensors of {self.dtype} are not supported. Use one of: {', '.join(DTYPES)}."
            )
        object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def nbytes(self) -> Dim:
        return product(self.shape) * itemsize(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class TupleType:
    fields: tuple[Type, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.fields))})"


Type: TypeAlias = TensorType | TupleType
