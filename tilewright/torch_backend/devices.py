"""Runs a build on PyTorch's tensors.

PyTorch allocates the results, because it cannot resize a tensor whose memory is another's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright.base.dtypes import DTYPES, numpy_type
from tilewright.base.target import latest_gpu_target
from tilewright.frontend.torch.node import array_of, dtype_name
from tilewright.runtime.dlpack import CudaTensor
from tilewright.runtime.model import Model, run_into, run_on_gpu

GPU = torch.device("cuda", 0)
_OLDEST_GPU = 80
_TORCH_TYPES = {numpy_type(name): getattr(torch, name) for name in DTYPES}


def gpu_target() -> str | None:
    """Return the target for PyTorch's GPU, or `None` if the GPU is older than every target."""
    major, minor = torch.cuda.get_device_capability(GPU)
    return latest_gpu_target(10 * major + minor) if 10 * major >= _OLDEST_GPU else None


def run_on_cpu(model: Model, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tensors = {}

    def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        tensor = torch.empty(shape, dtype=_TORCH_TYPES[dtype], device="cpu")
        tensors[id(array := array_of(tensor))] = tensor
        return array

    return [tensors[id(array)] for array in run_into(model, list(map(array_of, inputs)), empty)]


def run_in_stream(model: Model, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run in PyTorch's current stream, whose order also tells it when memory may be used again."""

    def view(x: torch.Tensor) -> CudaTensor:
        return CudaTensor(tuple(x.shape), numpy_type(dtype_name(x.dtype)), x.data_ptr(), x)

    def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> CudaTensor:
        return view(torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=GPU))

    given = [view(x.detach().resolve_neg().contiguous()) if x.is_cuda else x for x in inputs]
    stream = torch.cuda.current_stream(GPU).cuda_stream
    return [result.owner for result in run_on_gpu(model, given, empty, stream)]
