"""Puts a run's sizes into the formulas that a build's manifest holds."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_OPERATIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda a, b: a // max(b, 1),  # an empty tensor may make a divisor 0
    ast.Mod: lambda a, b: a % max(b, 1),
    "min": min,
    "max": max,
}


def evaluate(formula: str, sizes: Mapping[str, int]) -> int:
    """Return the value of an integer formula. Raise a ValueError if a size in it is not known."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATIONS:
                return int(_OPERATIONS[type(op)](value(left), value(right)))
            case ast.Call(ast.Name(name), [left, right]) if name in _OPERATIONS:
                return int(_OPERATIONS[name](value(left), value(right)))
        raise ValueError(formula)

    try:
        return value(ast.parse(formula, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(formula) from error


def with_sizes(signature: str, sizes: Mapping[str, int]) -> str:
    """Return a signature like `nx8, 8x4 -> nx4` in numbers, with `?` for a size that is unknown.

    Files of formats 1 to 5 say no more than this of their kernels' shapes.
    """
    if sizes:
        names = "|".join(map(re.escape, sorted(sizes, key=len, reverse=True)))
        signature = re.sub(
            rf"(?<![^\Wx])({names})(?![^\Wx])", lambda m: str(sizes[m[0]]), signature
        )

    def number(size: str) -> str:
        try:
            return size if size == "scalar" else str(evaluate(size, {}))
        except ValueError:
            return "?"

    parts, size = list[str](), ""
    for piece in re.split(r"((?<!ma)x|, | -> )", signature):
        if piece in ("x", ", ", " -> ") and size.count("(") == size.count(")"):
            parts += number(size), piece
            size = ""
        else:
            size += piece
    return "".join([*parts, number(size)])
