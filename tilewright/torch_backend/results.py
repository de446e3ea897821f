"""Gives a build's results the types and the strides that they have in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    has_free_unbacked_symbols,
    statically_known_true,
)

from tilewright.errors import TilewrightError
from tilewright.torch_backend.symbols import Symbols, Values

Finisher = Callable[[torch.Tensor, Values], Any]
NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool


def finisher(traced: Any, symbols: Symbols) -> Finisher:
    """Return a function that gives a dense result PyTorch's strides, or makes it a number."""
    if isinstance(traced, NUMBERS):
        return lambda result, _: result.item()
    if not isinstance(traced, torch.Tensor) or traced.layout != torch.strided:
        raise TilewrightError("Tilewright has no kernel for it.")
    finish = _in_layout(traced, symbols)
    if traced.is_complex():
        return lambda result, values: finish(torch.view_as_complex(result), values)
    return finish


def _in_layout(traced: torch.Tensor, symbols: Symbols) -> Finisher:
    device, strides = traced.device, traced.stride()
    if _is_dense(traced):
        return lambda result, _: result if result.device == device else result.to(device)
    if has_free_unbacked_symbols(traced):  # then only the order of the axes in memory is known
        order = list(traced.dim_order())
        return lambda x, _: torch.empty_permuted(
            x.shape, order, dtype=x.dtype, device=device
        ).copy_(x)
    if not free_symbols(strides):
        strides = tuple(map(int, strides))
    return lambda result, values: _strided(
        result.to(device), tuple([symbols.value_of(stride, values) for stride in strides])
    )


def _is_dense(x: torch.Tensor) -> bool:
    """Return whether a tensor has the strides of a new one, at any sizes."""
    step = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if not statically_known_true(stride == step):
            return False
        step *= torch.sym_max(size, 1)
    return True


def _strided(result: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    each = zip(result.stride(), strides, result.shape, strict=True)
    if all(own == wanted or size == 1 for own, wanted, size in each):
        return result.as_strided_(result.shape, strides)
    strided = torch.empty_strided(result.shape, strides, dtype=result.dtype, device=result.device)
    once = tuple(slice(None if stride else 1) for stride in strides)
    strided[once] = result[once]
    return strided
