"""Gives a trace symbols of its own for Dynamo's, and tells which of their values the trace serves.

A graph is traced at its first call, when Dynamo's guards are final. PyTorch may assume more about
the sizes while it traces, so those assumptions are checked here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv, free_symbols

from tilewright.frontend.torch.sizes import Sizes
from tilewright.ir import Symbol
from tilewright.ir.sizes import nearest

Values: TypeAlias = tuple[int, ...]  # one for each symbol of a trace
Fixed: TypeAlias = tuple[tuple[int, int], ...]  # some symbols' positions, each with its value
LARGEST = 1 << 40  # no symbol stands for a larger number
_USUAL_LARGEST = 1 << 20  # larger values get another trace, so that most ranges stay small
_TINY_CALL, _USUAL_SIZE = 1 << 16, 64
_LIKELY_BASE = 4  # builds are planned for powers of this, so that similar sizes share them


class Symbols:
    def __init__(self, given: Sequence[torch.SymInt], values: Values, nbytes: int) -> None:
        """Stand in for some of Dynamo's symbols, given their values and the first call's bytes."""
        self.env, self.first = ShapeEnv(), values
        # A tiny call is quick with any plan, while a plan for tiny sizes is slow at larger ones.
        self._least_likely = _USUAL_SIZE if nbytes < _TINY_CALL else 1
        self._own: dict[sympy.Symbol, sympy.Symbol] = {}
        for n, (size, value) in enumerate(zip(given, values, strict=True)):
            limits = size.node.shape_env.var_to_range[size.node.expr]
            low, most = max(limits.lower, 0), _USUAL_LARGEST if value <= _USUAL_LARGEST else LARGEST
            create = self.env.create_symbol if low > 1 else self.env.create_unspecified_symbol
            symbol = create(value, LocalSource(f"size{n}"), DimDynamic.DYNAMIC)
            self.env.constrain_symbol_range(symbol, int(low), int(min(limits.upper, most)))
            self._own[size.node.expr] = symbol
        pairs = zip(self._own.values(), values, strict=True)
        self.examples = [self.env.create_symintnode(symbol, hint=value) for symbol, value in pairs]

    def example(self, size: int | torch.SymInt, value: int) -> int | torch.SymInt:
        """Return one of Dynamo's sizes in our symbols, or its value if they cannot say it."""
        if isinstance(size, int) or not size.node.expr.free_symbols <= self._own.keys():
            return value
        return self.env.create_symintnode(size.node.expr.xreplace(self._own), hint=value)

    def guard(self) -> Callable[[Values], bool]:
        """Return a test of all that has been assumed so far."""
        text = self.examples and self.env.produce_guards_expression(self.examples)
        code = compile(text or "True", "<guard>", "eval")
        names = [f"t{n}" for n in range(len(self.examples))]
        return lambda values: eval(code, SYMPY_INTERP, {"L": dict(zip(names, values, strict=True))})

    def positions_in(self, examples: Sequence[Any]) -> tuple[int, ...]:
        """Return the positions of our symbols that these tensors or numbers depend on."""
        used = free_symbols(examples)
        return tuple(n for n, symbol in enumerate(self._own.values()) if symbol in used)

    def sizes(self, fixed: Fixed) -> Sizes:
        """Return the fixed values, and free dimensions that are planned for the first call."""
        sizes = {}
        for n, (symbol, value) in enumerate(zip(self._own.values(), self.first, strict=True)):
            limits = self.env.var_to_range[symbol]
            sizes[symbol] = size = Symbol(f"size{n}", int(limits.lower), int(limits.upper))
            power = round(math.log(max(value, self._least_likely), _LIKELY_BASE))
            size.likely = nearest([_LIKELY_BASE**power], size)
        return sizes | {list(sizes)[n]: value for n, value in fixed}

    def value_of(self, size: Any, values: Values) -> int:
        """Return the value of a size that depends on our symbols alone."""
        if isinstance(size, int):
            return size
        given = zip(self._own.values(), map(sympy.Integer, values), strict=True)
        return int(size.node.expr.xreplace(dict(given)))
