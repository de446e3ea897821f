"""Operator definitions share these helpers for broadcasting, axis numbers and shape errors."""

from collections.abc import Sequence
from typing import TypeVar

from tilewright.errors import TilewrightError
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Operator
from tilewright.ir.index import Dim, Shape
from tilewright.ir.te import Definition, Tensor

T = TypeVar("T")


def operator(define: Definition) -> Operator:
    return Operator(define.__name__.rstrip("_"), define)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise TilewrightError(problem)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result: list[Dim] = []
    for position in range(-max(map(len, shapes)), 0):
        sizes = {shape[position] for shape in shapes if len(shape) >= -position} - {1}
        if len(sizes) > 1:
            raise TilewrightError(f"The shapes {[list(s) for s in shapes]} do not broadcast.")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def broadcast_load(x: Tensor, indices: Sequence[Dim]) -> Expr:
    own = indices[len(indices) - x.rank :]
    return x[[0 if n == 1 else i for i, n in zip(own, x.shape, strict=True)]]


def axis_number(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"There is no axis {axis} in a tensor of rank {rank}.")
    return axis % rank


def replaced(items: Sequence[T], position: int, *new: T) -> tuple[T, ...]:
    return (*items[:position], *new, *items[position + 1 :])
