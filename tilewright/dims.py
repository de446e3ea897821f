"""What a user may say of a dimension: a size, a range, or a formula in other dimensions."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tilewright.errors import TilewrightError

_RANGE = r"(\d+)(?::(\d+)(?:@(\d+(?:,\d+)*))?)?"
_LONGEST_FORMULA = 200
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Span:
    low: int
    high: int
    likely: tuple[int, ...] = ()  # the sizes that matter, the chief one first


@dataclass(frozen=True)
class Formula:
    tree: ast.expr

    @staticmethod
    def parse(text: str) -> "Formula | None":
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            return None
        allowed = (ast.BinOp, ast.Name, ast.Load, *_OPERATORS)
        fits = all(isinstance(n, allowed) or _is_count(n) for n in ast.walk(tree))
        return Formula(tree) if fits and len(text) <= _LONGEST_FORMULA else None

    @property
    def names(self) -> list[str]:
        return [node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)]

    def at(self, sizes: Mapping[str, Any]) -> Any:
        def value(node: Any) -> Any:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            return sizes[node.id] if isinstance(node, ast.Name) else node.value

        return value(self.tree)


def _is_count(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int and node.value > 0


def read_dim(said: object) -> Span | Formula:
    """From 128, (1, 512), or text: `128`, `1:512`, `1:512@16,128` or `past + new`."""
    numbers: Any = said if isinstance(said, Sequence) else (said, said)
    if isinstance(said, str):
        if found := re.fullmatch(_RANGE, re.sub(r"\s*([:@,])\s*", r"\1", said.strip())):
            first, last, others = found.groups("")
            numbers = [int(n) for n in (first, last or first, *others.split(",")) if n]
        elif (formula := Formula.parse(said)) and formula.names:
            return formula
    elif len(numbers) != 2:
        numbers = ()
    if len(numbers) >= 2 and all(isinstance(n, Integral) for n in numbers):
        low, high, *likely = map(int, numbers)
        if low >= 0 and all(low <= n <= high for n in (low, *likely)):
            return Span(low, high, tuple(dict.fromkeys(likely)))
    raise TilewrightError(
        f"{said!r} is not a size. Give one like 128, a range from low to high like 1:512, "
        "a range and the sizes in it that matter like 1:512@16,128, or a formula like past+new."
    )
