"""This module emits index expressions as LLVM integers."""

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.codegen.arithmetic import Arithmetic
from tilewright.codegen.text import Function, Value
from tilewright.ir import index as ix
from tilewright.ir.expr import Checked
from tilewright.ir.index import Apply, Dim, Index, Product, Symbol


def fits_int32(index: Dim) -> bool:
    return max(map(abs, ix.bounds(index))) < 2**31


class Indices:
    """Holds the value of each symbol in scope. Counters of unrolled loops are `fixed`."""

    def __init__(self, code: Function, checked: Callable[[Checked], Value] | None = None) -> None:
        self.math = Arithmetic(code)
        self.values: dict[Symbol, Value] = {}
        self.fixed: dict[Any, Dim] = {}
        self._depth: dict[Symbol, int] = {}
        self._checked, self._is_narrow = checked, code.module.target.index_bits < 64

    def bind(self, symbol: Symbol, value: Value) -> None:
        self.values[symbol] = value
        self._depth.setdefault(symbol, len(self._depth))

    def resolve(self, index: Dim) -> Dim:
        """Return the index with the counters of unrolled loops filled in."""
        terms, constant = ix.linear(index)
        kept: dict[Index, int] = {}
        compound: list[Dim] = []
        for atom, k in terms.items():
            if not isinstance(atom, Symbol):
                compound.append(ix.substitute(atom, self.fixed) * k)
            elif atom in self.fixed:
                constant += k * ix.upper(self.fixed[atom])
            else:
                kept[atom] = k
        simple = ix.from_linear(kept, constant)
        return ix.total([simple, *compound]) if compound else simple

    def emit(self, index: Dim) -> Value:
        terms, constant = ix.linear(index)
        if not terms:
            return Value.of(constant)
        total = self.sum(terms)
        return self.math.instruction("add nsw", total, Value.of(constant)) if constant else total

    def sum(self, terms: Mapping[Index, int]) -> Value:
        """Emit a sum of terms once. Accesses of an unrolled tile differ only in their constants."""
        leaves = [leaf for atom in terms for leaf in atom.leaves]
        if any(isinstance(leaf, Checked) for leaf in leaves):
            return self._sum(terms)
        key = *terms.items(), *map(self.values.get, leaves)
        return self.math.code.once(key, lambda: self._sum(terms))

    def _sum(self, terms: Mapping[Index, int]) -> Value:
        """Add the terms from the outermost loop inward, so that partial sums can be hoisted."""
        total = None
        for atom in sorted(terms, key=self._innermost):
            term = self._atom(atom)
            if terms[atom] != 1:
                term = self.math.instruction("mul nsw", term, Value.of(terms[atom]))
            total = term if total is None else self.math.instruction("add nsw", total, term)
        assert total is not None
        return total

    def narrow_sum(self, terms: Mapping[Index, int]) -> Value:
        """Emit a sum that fits in int32. A vector of those needs half the registers."""
        total = Value.of(0, "int32")
        for atom in sorted(terms, key=self._innermost):
            term = Value.of(terms[atom], "int32")
            for factor in ix.factors(atom):
                term = self.math.apply("mul", self._narrow_atom(factor), term)
            total = self.math.apply("add", total, term)
        return total

    def narrow(self, index: Dim) -> Value:
        """Emit an index that fits in int32."""
        terms, constant = ix.linear(index)
        low_bits = Value.of((constant + 2**31) % 2**32 - 2**31, "int32")
        return self.math.apply("add", self.narrow_sum(terms), low_bits)

    def _narrow_atom(self, atom: Index) -> Value:
        match atom:
            case Apply("min" | "max", left, right) if fits_int32(left) and fits_int32(right):
                return self.math.apply(atom.op, self.narrow(left), self.narrow(right))
        return self.math.cast(self._atom(atom), "int32")

    def _innermost(self, atom: Index) -> int:
        return max(self._depth.get(leaf, -1) for leaf in atom.leaves)

    def _atom(self, atom: Index) -> Value:
        if isinstance(atom, Checked):
            assert self._checked is not None
            return self._checked(atom)
        if isinstance(atom, Symbol):
            return self.values[atom]
        if isinstance(atom, Product):
            result, *factors = map(self._atom, atom.factors)
            for factor in factors:
                result = self.math.instruction("mul nsw", result, factor)
            return result
        assert isinstance(atom, Apply)
        left, right = self.emit(atom.left), self.emit(atom.right)
        if atom.op in ("min", "max"):
            return self.math.apply(atom.op, left, right)
        if ix.lower(atom.right) < 1:  # a free dimension of 0 must not trap
            right = self.math.apply("max", right, Value.of(1))
        if ix.lower(atom.left) >= 0:
            operands, name = (left, right), "udiv" if atom.op == "//" else "urem"
            # A GPU has no 64-bit arithmetic of its own.
            if self._is_narrow and max(ix.upper(atom.left), ix.upper(atom.right)) < 2**31:
                narrow = (self.math.cast(each, "uint32") for each in operands)
                return self.math.cast(self.math.instruction(name, *narrow), "int64")
            return self.math.instruction(name, *operands)
        # Rounding down: for negative x, x // d is ~(~x // d).
        sign = self.math.instruction("ashr", left, Value.of(63))
        size = self.math.instruction("udiv", self.math.instruction("xor", left, sign), right)
        quotient = self.math.instruction("xor", size, sign)
        if atom.op == "//":
            return quotient
        return self.math.instruction("sub", left, self.math.instruction("mul", quotient, right))
