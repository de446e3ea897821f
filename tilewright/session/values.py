"""Defines `OrtValue`, and views as an array the memory that a caller hands to a session."""

import math
import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.base.dtypes import DTYPES, numpy_type
from tilewright.errors import TilewrightError, listed
from tilewright.session.description import NodeArg

# The numbers that ONNX gives the element types.
CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}
_BY_CODE = {code: name for name, code in CODES.items()}


class OrtValue:
    """Wraps a dense array in main memory, as ONNX Runtime's class of this name does."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: np.ndarray, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        """Wrap an array. The value shares its memory, unless it is not contiguous."""
        require_cpu(device_type)
        dense = np.asarray(array, order="C")
        element_type_of(dense.dtype)
        return cls(dense)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        require_cpu(device_type)
        return cls(np.zeros(_checked_shape(shape), element_type_of(element_type)))

    def numpy(self) -> np.ndarray:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._array, dtype, copy=copy)

    def update_inplace(self, data: Any) -> None:
        new, own = array_of(data), self._array
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise TilewrightError(
                f"The value holds {own.size} elements of {own.dtype}, and the update has "
                f"{new.size} of {new.dtype}. Give the same type and size."
            )
        own[...] = new.reshape(own.shape)

    def data_ptr(self) -> int:
        return int(self._array.ctypes.data)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return NodeArg.of("", self._array.dtype.name, ()).type

    def element_type(self) -> int:
        return CODES[self._array.dtype.name]

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def is_sparse_tensor(self) -> bool:
        return False

    is_tensor_sequence = is_sparse_tensor


def is_value(value: object) -> bool:
    """Return whether this is an `OrtValue`, either ours or ONNX Runtime's."""
    return type(value).__name__ == "OrtValue"


def array_of(value: Any) -> np.ndarray:
    """Return an array, or an `OrtValue` of either kind, as an array that shares its memory."""
    if isinstance(value, OrtValue) or not is_value(value):
        return np.asarray(value)
    require_cpu(value.device_name())
    # ONNX Runtime's `numpy()` has no bfloat16, and copies in some releases.
    return array_at(value.data_ptr(), value.element_type(), value.shape(), owner=value)


def array_at(address: int, element_type: Any, shape: Any, owner: object = None) -> np.ndarray:
    """View the memory at an address. The array keeps `owner` alive."""
    dtype, shape = element_type_of(element_type), _checked_shape(shape)
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not isinstance(address, Integral) or int(address) <= 0:
        raise TilewrightError(f"buffer_ptr is {address!r}. Give the address of the tensor's data.")
    return np.ndarray(shape, dtype, np.asarray(_Memory(int(address), size, owner)))


def element_type_of(given: Any) -> np.dtype[Any]:
    """Return the type that a NumPy type or one of ONNX's numbers stands for."""
    try:
        dtype = numpy_type(_BY_CODE[given]) if isinstance(given, int) else np.dtype(given)
    except (KeyError, TypeError):
        dtype = None
    # A type's `name` is slow, so only a type that is not one of NumPy's numbers is asked for it.
    if given is None or dtype is None or not (dtype.kind in "biuf" or dtype.name in DTYPES):
        raise TilewrightError(
            f"The element type is {given!r}. Give the NumPy type or ONNX's number for one of: "
            f"{listed(DTYPES)}."
        )
    return dtype


def require_cpu(device_type: object) -> None:
    if str(device_type).lower() != "cpu":
        raise TilewrightError(
            f"The device is {device_type!r}, but a session runs on the CPU. Give 'cpu', and "
            "tensors in main memory."
        )


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise TilewrightError(f"The shape is {shape!r}. Give a list of sizes.")
    return sizes


class _Memory:
    """Describes a caller's bytes to NumPy."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self._owner = owner
        data = address, False
        self.__array_interface__ = {"version": 3, "data": data, "shape": (size,), "typestr": "|u1"}
