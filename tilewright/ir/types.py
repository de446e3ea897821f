"""The type of a graph value is its element type, its shape and the device that holds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.base.dtypes import DTYPES, FLOATS, numpy_type
from tilewright.errors import TilewrightError
from tilewright.ir.index import Dim, Shape, product


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def itemsize(dtype: str) -> int:
    return numpy_type(dtype).itemsize


@dataclass(frozen=True)
class VirtualDevice:
    """A virtual device says where a value lives. A field that is None is unconstrained."""

    kind: str | None = None
    index: int | None = None
    target: str | None = None
    scope: str | None = None

    def admits(self, other: VirtualDevice) -> bool:
        """Return whether one device could meet the constraints of both."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    def unify(self, other: VirtualDevice) -> VirtualDevice:
        """Return the device that meets the constraints of both."""
        if not self.admits(other):
            raise TilewrightError(
                f"A value cannot be on both {self} and {other}. Move it with device_copy."
            )
        return self.filled(other)

    def filled(self, other: VirtualDevice) -> VirtualDevice:
        """Return this device with its open fields taken from `other`, unless their kinds differ."""
        if None not in (self.kind, other.kind) and self.kind != other.kind:
            return self
        return replace(self, **{k: v for k, v in vars(other).items() if vars(self)[k] is None})

    def completed(self) -> VirtualDevice:
        """Return the device with its index 0 by default, and with a global scope left unset."""
        scope = None if self.scope == "global" else self.scope
        return replace(self, index=self.index or 0, scope=scope)

    def __str__(self) -> str:
        parts = ("?" if part is None else str(part) for part in vars(self).values())
        return ":".join(parts).rstrip(":?") or "?"


ANY_DEVICE = VirtualDevice()
HOST = VirtualDevice("cpu", 0)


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

    @property
    def device(self) -> VirtualDevice:
        """Return the device of the fields, or an unconstrained one if they differ."""
        devices = {field.device for field in self.fields}
        return devices.pop() if len(devices) == 1 else ANY_DEVICE

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.fields))})"


Type: TypeAlias = TensorType | TupleType


def located(kind: Type, device: VirtualDevice) -> Type:
    """Return the type with `device` given to each tensor that has none."""
    if device == ANY_DEVICE:
        return kind
    if isinstance(kind, TupleType):
        return TupleType(tuple(located(field, device) for field in kind.fields))
    return replace(kind, device=kind.device.filled(device))
