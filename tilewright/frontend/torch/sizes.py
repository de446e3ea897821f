"""Translates PyTorch's symbolic sizes, which are SymPy expressions, into dimensions."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy import functions

from tilewright.errors import TilewrightError
from tilewright.ir import index as ix
from tilewright.ir.index import Dim

Sizes: TypeAlias = Mapping[Any, Dim]  # by PyTorch's symbols

_LARGEST = 1 << 62
_OPERATORS: dict[type, Callable[[Any, Any], Dim]] = {
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: ix.maximum,
    functions.Min: ix.minimum,
}


def dim_of(size: int | torch.SymInt, sizes: Sizes) -> Dim:
    """Return a size in terms of these. Raise a `TilewrightError` if no dimension can say it."""
    if isinstance(size, int):
        return size
    fixed = {symbol: sympy.Integer(n) for symbol, n in sizes.items() if isinstance(n, int)}
    return _translated(size.node.expr.xreplace(fixed), sizes)


def fits_int64(size: torch.SymInt) -> bool:
    """Return whether every part of a formula fits in 64 bits. PyTorch guards the answer."""
    parts = (part for part in sympy.preorder_traversal(size.node.expr) if part.is_integer)
    numbers = (size.node.shape_env.create_symintnode(part, hint=None) for part in parts)
    return all(-_LARGEST < number < _LARGEST for number in numbers)


def _translated(size: Any, sizes: Sizes) -> Dim:
    if size.is_Integer:
        return int(size)
    if size in sizes:
        return sizes[size]
    parts = [_translated(part, sizes) for part in size.args]
    if size.is_Add or size.is_Mul:
        return ix.total(parts) if size.is_Add else ix.product(parts)
    if size.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
        return ix.product([parts[0]] * parts[1])
    is_division = isinstance(size, functions.FloorDiv | functions.Mod | functions.PythonMod)
    if type(size) not in _OPERATORS or (is_division and ix.lower(parts[1]) < 1):
        raise TilewrightError(f"The size {size} cannot be left free.")
    return functools.reduce(_OPERATORS[type(size)], parts)
