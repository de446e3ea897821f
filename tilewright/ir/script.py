"""Writes the imperative body of an opaque stage, statement by statement."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tilewright.ir import loops, te
from tilewright.ir.expr import Buffer, Expr, Load, Operand
from tilewright.ir.index import Axis, Dim

Nested = contextlib.AbstractContextManager[None]


class Script:
    def __init__(self) -> None:
        self._blocks: list[list[loops.Statement]] = [[]]
        self._variables: list[Buffer] = []

    def variable(self, value: Expr) -> Load:
        self._variables.append(Buffer("variable", (), value.dtype))
        self.set(self._variables[-1][()], value)
        return self._variables[-1][()]

    def set(self, target: Load, value: Operand, combine: str | None = None) -> None:
        typed = value if isinstance(value, Expr) else te.const(value, target.dtype)
        self._blocks[-1].append(loops.Store(target, typed, combine))

    def when(self, condition: Expr) -> Nested:
        return self._nested(lambda body: loops.If(condition, body))

    def as_long_as(self, condition: Expr) -> Nested:
        return self._nested(lambda body: loops.While(condition, body))

    @contextlib.contextmanager
    def each(self, *shape: Dim) -> Iterator[tuple[Dim, ...]]:
        """Loops over every index of a shape."""
        axes, indices = te.grid(shape)

        def looped(body: loops.Body) -> loops.Statement:
            for axis in reversed(axes or (Axis("once", 1),)):
                body = (loops.For(axis, axis.extent, body),)
            return body[0]

        with self._nested(looped):
            yield indices

    def define(self, results: Sequence[te.Tensor], axes: Sequence[Axis] = ()) -> te.Tensor:
        """Gives the first of the placeholders that it fills. The others are its working memory."""
        body = tuple(self._blocks[0])
        for variable in self._variables:
            body = (loops.Alloc(variable, loops.Scope.REGISTER, body),)
        te.opaque(results, axes, body)
        return results[0]

    @contextlib.contextmanager
    def _nested(self, wrap: Callable[[loops.Body], loops.Statement]) -> Iterator[None]:
        self._blocks.append([])
        yield
        statement = wrap(tuple(self._blocks.pop()))
        self._blocks[-1].append(statement)
