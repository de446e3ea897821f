"""Defines `Node`, the emitter that translates one FX node, and the table of translations.

A translation's signature mirrors its operator's, without arguments such as `device` and `layout`.
Its results are cast to the types that PyTorch gave them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from tilewright.base.dtypes import DTYPES, HALVES, numpy_type
from tilewright.errors import TilewrightError
from tilewright.frontend.emitter import LARGEST_FOUND, Emitter, rank_of
from tilewright.ir import index as ix
from tilewright.ir.graph import Constant, Value
from tilewright.ir.index import Dim
from tilewright.ops.shapes import axis_number

Scalar: TypeAlias = Dim | float | Value  # a tensor where it comes from data
Translation = TypeVar("Translation", bound=Callable[..., Any])

TRANSLATIONS: dict[str, Callable[..., Any]] = {}


def translates(names: str) -> Callable[[Translation], Translation]:
    """Register a translation for every overload of the named operators."""

    def register(translate: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names.split(), translate))
        return translate

    return register


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name of a type, or of the parts of a complex one."""
    name = str(dtype.to_real()).removeprefix("torch.")
    if name not in DTYPES:
        raise TilewrightError(f"Tensors of {name} are not supported. Convert the model to float32.")
    return name


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor as a build holds it. A complex one gains a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """Return a view of a tensor's memory, or a copy if that is on a GPU."""
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise TilewrightError(
            f"A tensor is sparse or on {tensor.device}. Make it dense, on the CPU."
        )
    plain, dtype = (
        as_real(tensor.detach().cpu()).resolve_neg(),
        numpy_type(dtype_name(tensor.dtype)),
    )
    bits = plain.view(torch.int16) if tensor.dtype == torch.bfloat16 else plain
    # Tensor.numpy() would forbid the owner to resize the tensor ever after.
    return np.from_dlpack(bits).view(dtype)


def computed_in(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


@dataclass(frozen=True, kw_only=True)
class Node(Emitter):
    fx: torch.fx.Node
    subgraph: Callable[[torch.fx.GraphModule, Sequence[Any]], list[Any]]

    @property
    def dtype(self) -> str:
        """Return the type in which the node's first result is computed."""
        result = self.fx.meta["val"]
        first = result[0] if isinstance(result, Sequence) else result
        return computed_in(dtype_name(first.dtype))

    def example(self, position: int) -> Any:
        """Return the fake tensor or number that PyTorch traced for an argument."""
        arg = self.fx.args[position]
        return arg.meta["val"] if isinstance(arg, torch.fx.Node) else arg

    def tensor(self, x: Scalar, dtype: str | None = None) -> Value:
        """Return a number or a tensor as a tensor of `dtype`, by default the result's type."""
        dtype = dtype or self.dtype
        if isinstance(x, Value | ix.Index):
            return self.number(x, dtype)
        with np.errstate(all="ignore"):
            return Constant(np.array(x).astype(numpy_type(dtype)))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        """Transpose a tensor. A weight is only viewed, since packing will copy it anyway."""
        if isinstance(x, Constant):
            return Constant(x.data.transpose(order))
        return super().transpose(x, order)

    def dim(self, size: Scalar) -> Dim:
        assert not isinstance(size, float)
        return self.size(self.number(size) if isinstance(size, Value) else size, LARGEST_FOUND)

    def shape(self, sizes: Sequence[Scalar]) -> list[Dim]:
        return list(map(self.dim, sizes))


def axes_of(x: Value, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """Return the axes that `dim` names: all for `None` or `[]`, and none if `x` is a scalar."""
    every = range(rank_of(x))
    named = [dim] if isinstance(dim, int) else dim or every
    return tuple(axis_number(d, len(every)) for d in named if every)
