"""Parses a dimension, which is a size, a range, or a formula in other dimensions."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tilewright.errors import TilewrightError

_RANGE = r"(\d+)(?::(\d+)(?::(\d+))?(?:@(\d+(?:,\d+)*))?)?"
# A bare name may hold dots, colons and slashes, as inputs' names do. Other names need quotes.
_NAME = r"""'([^']+)'|"([^"]+)"|(?<![\w.])((?:[^\W\d]|(?<!/)/(?=[^\W\d]))(?:[\w.:]|/(?!/))*)"""
_LONGEST_FORMULA = 200  # characters, which keeps its evaluation within the limit on recursion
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
    likely: tuple[int, ...] = ()  # the sizes to tune for, the most important first
    step: int = 1  # every size is a multiple of it

    def holds(self, size: int) -> bool:
        return self.low <= size <= self.high and size % self.step == 0

    def within(self, low: int, high: int) -> "Span":
        """Return this span cut to [low, high], with each likely size moved to the nearest in it."""
        low, high = max(self.low, low), min(self.high, high)
        low, high = low + -low % self.step, high - high % self.step
        nearest = (min(max(size - size % self.step, low), high) for size in self.likely)
        return Span(low, high, tuple(dict.fromkeys(nearest)), self.step)

    def __str__(self) -> str:
        if self.low == self.high:
            return str(self.low)
        step, likely = f":{self.step}" * (self.step > 1), ",".join(map(str, self.likely))
        return f"{self.low}:{self.high}{step}{'@' * bool(likely)}{likely}"


@dataclass(frozen=True, eq=False)
class Formula:
    tree: ast.expr

    @staticmethod
    def parse(text: str) -> "Formula | None":
        names: dict[str, str] = {}

        def identifier(found: re.Match[str]) -> str:
            names[key := f"name{len(names)}"] = "".join(found.groups(""))
            return f" {key} "

        try:
            tree = ast.parse(re.sub(_NAME, identifier, text).strip(), mode="eval").body
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            return None
        allowed = (ast.BinOp, ast.Name, ast.Load, *_OPERATORS)
        fits = all(isinstance(n, allowed) or _is_count(n) for n in ast.walk(tree))
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = names.get(node.id, node.id)
        return Formula(tree) if fits and len(text) <= _LONGEST_FORMULA else None

    @staticmethod
    def equal_to(name: str) -> "Formula":
        return Formula(ast.Name(name))

    def __str__(self) -> str:
        text = ast.unparse(self.tree)
        needs_quotes = isinstance(self.tree, ast.Name) and not re.fullmatch(r"[^\W\d][\w.]*", text)
        return f"'{text}'" if needs_quotes else text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and ast.dump(self.tree) == ast.dump(other.tree)

    @property
    def names(self) -> list[str]:
        return [node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)]

    def at(self, sizes: Mapping[str, Any]) -> Any:
        def value(node: Any) -> Any:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            return sizes[node.id] if isinstance(node, ast.Name) else node.value

        return value(self.tree)

    def contradicts(self, size: int, sizes: Mapping[str, int]) -> bool:
        """Return whether the formula can be evaluated at these sizes, and gives another size."""
        try:
            return bool(self.at(sizes) != size)
        except (KeyError, ZeroDivisionError):
            return False


def _is_count(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int and node.value > 0


def read_dim(given: object) -> Span | Formula:
    """Parse 128, (1, 512), (32, 640, 32), or text such as `1:512@16,128` or `past + new`."""
    numbers: Any = given if isinstance(given, Sequence) else (given, given)
    if isinstance(given, str):
        if found := re.fullmatch(_RANGE, re.sub(r"\s*([:@,])\s*", r"\1", given.strip())):
            first, last, gap, others = found.groups("")
            numbers = [int(n) for n in (first, last or first, gap or "1", *others.split(",")) if n]
        elif (formula := Formula.parse(given)) and formula.names:
            return formula
    else:
        numbers = (*numbers, 1)[:3] if len(numbers) in (2, 3) else ()
    if len(numbers) >= 3 and all(isinstance(n, Integral) for n in numbers):
        low, high, step, *likely = map(int, numbers)
        span = Span(low, high, tuple(dict.fromkeys(likely)), step)
        if low >= 0 and step > 0 and all(map(span.holds, (low, high, *likely))):
            return span
    raise TilewrightError(
        f"{given!r} is not a size. Give one like 128, a range from low to high like 1:512, "
        "a range of multiples like 32:640:32, "
        "a range and the sizes in it that matter like 1:512@16,128, or a formula like past+new."
    )
