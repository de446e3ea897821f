"""Runs a build on PyTorch's tensors.

PyTorch allocates the results, because it cannot resize a tensor whose memory is another's.
"""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.base.dtypes import DTYPES, numpy_type
from tilewright.base.target import latest_gpu_target
from tilewright.frontend.torch.node import dtype_name
from tilewright.runtime.dlpack import CudaTensor
from tilewright.runtime.model import Model, run_into, run_on_gpu

GPU = torch.device("cuda", 0)
_OLDEST_GPU = 80
_TORCH_TYPES = {numpy_type(name): getattr(torch, name) for name in DTYPES}
_NUMPY_TYPES = {theirs: own for own, theirs in _TORCH_TYPES.items()}
# All of memory. It starts at 1, since NumPy takes a buffer at 0 for none.
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


def gpu_target() -> str | None:
    """Return the target for PyTorch's GPU, or `None` if the GPU is older than every target."""
    major, minor = torch.cuda.get_device_capability(GPU)
    return latest_gpu_target(10 * major + minor) if 10 * major >= _OLDEST_GPU else None


def run_on_cpu(
    model: Model, inputs: Sequence[Any], in_place: Mapping[int, int] | None = None
) -> list[torch.Tensor]:
    """Run on tensors and arrays. `in_place` has the input that some outputs may overwrite."""
    dense = [x if type(x) is np.ndarray else x.resolve_neg().contiguous() for x in inputs]
    reused = {n: dense[old] for n, old in (in_place or {}).items()}
    tensors, numbers = {}, itertools.count()  # a run allocates its outputs in their order

    def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        if (tensor := reused.get(next(numbers))) is None:
            tensor = torch.empty(shape, dtype=_TORCH_TYPES[dtype], device="cpu")
        tensors[id(array := _view(tensor))] = tensor
        return array

    arrays = [x if type(x) is np.ndarray else _view(x) for x in dense]
    return [tensors[id(array)] for array in run_into(model, arrays, empty)]


def _view(x: torch.Tensor) -> np.ndarray:
    """Return an array on a dense tensor's memory, which the caller must keep alive.

    DLPack would take a millisecond for the weights of a small language model, in every call.
    """
    shape, dtype, address = x.shape, _NUMPY_TYPES[x.dtype], x.data_ptr()
    # An empty tensor has no memory, and nor has one that autograd knows to be zeros.
    return np.ndarray(shape, dtype, _MEMORY, address - 1) if address else np.zeros(shape, dtype)


def run_in_stream(model: Model, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Run in PyTorch's current stream, whose order also tells it when memory may be used again."""

    def view(x: torch.Tensor) -> CudaTensor:
        return CudaTensor(tuple(x.shape), numpy_type(dtype_name(x.dtype)), x.data_ptr(), x)

    def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> CudaTensor:
        return view(torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=GPU))

    given = [
        view(x.detach().resolve_neg().contiguous()) if getattr(x, "is_cuda", False) else x
        for x in inputs
    ]
    stream = torch.cuda.current_stream(GPU).cuda_stream
    return [result.owner for result in run_on_gpu(model, given, empty, stream)]
