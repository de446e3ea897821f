"""Exchanges tensors that are on the GPU with other libraries, by DLPack."""

import ctypes
import math
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.errors import TilewrightError
from tilewright.runtime.cuda import DEFAULT_STREAM, Event, current_device

CUDA = 2  # DLPack's number for the device
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_CODES = {kind: code for code, kind in _KINDS.items()}
_UNORDERED = -1  # a consumer names this in place of a stream if it orders its own reads


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`, which is the first field of what a capsule points to."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(eq=False)
class CudaTensor:
    """A dense tensor on the GPU. `torch.from_dlpack` and its like view it without a copy."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    address: int
    owner: object  # keeps the memory alive
    written: Event | None = None  # the end of the run that writes it, if that may be to come
    readers: set[int] = field(default_factory=set)  # the streams that it has been given to

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("This tensor can only be viewed on its GPU. Copy the view.")
        self.readers.add(stream := stream or DEFAULT_STREAM)
        if self.written and stream != _UNORDERED:
            with current_device():
                self.written.hold_back(stream)
        # NumPy makes the capsule and minds its lifetime. It never reads the elements.
        form = {"shape": self.shape, "typestr": f"<u{self.dtype.itemsize}", "version": 3}
        held = SimpleNamespace(__array_interface__={**form, "data": (self.address, False)}, of=self)
        capsule = np.asarray(held).__dlpack__()
        tensor = _contents(capsule, b"dltensor").contents
        tensor.device_type, tensor.code = CUDA, _CODES[self.dtype.name.rstrip("0123456789")]
        return capsule


def is_on_gpu(value: Any) -> bool:
    if type(value) is np.ndarray:
        return False
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return bool(value.is_cuda)
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == CUDA


def imported(name: str, value: Any, stream: int) -> CudaTensor:
    """View another library's tensor. That library makes `stream` wait until it is written."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = value.detach().resolve_neg().contiguous()
    capsule = value.__dlpack__(stream=stream)
    tensor = _contents(capsule, b"dltensor").contents
    if tensor.device_id:
        raise TilewrightError(
            f"The input {name!r} is on GPU {tensor.device_id}, and models run on GPU 0. "
            "Move it, or choose the GPU with CUDA_VISIBLE_DEVICES."
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = enumerate(tensor.strides[: tensor.ndim] if tensor.strides and all(shape) else ())
    if any(shape[d] > 1 and stride != math.prod(shape[d + 1 :]) for d, stride in strides):
        raise TilewrightError(f"The input {name!r} is not contiguous. Pass a contiguous copy.")
    if (kind := _KINDS.get(tensor.code)) is None:
        raise TilewrightError(f"The input {name!r} has a type that no model takes. Convert it.")
    dtype = numpy_type(kind if kind == "bool" else f"{kind}{tensor.bits}")
    return CudaTensor(shape, dtype, tensor.data + tensor.byte_offset, capsule)
