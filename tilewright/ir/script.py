"""A script writes the imperative body of an opaque stage, statement by statement."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import index as ix
from tilewright.ir import loops, te
from tilewright.ir.expr import FALSE, TRUE, Buffer, Expr, Load, Operand, guard
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.prim import Opaque, Stage

Nested = contextlib.AbstractContextManager[None]

# Enough tasks to keep many threads busy. Each reuses its working memory from row to row.
_MOST_TASKS = 64
_TEST_WIDTH = 32  # so many elements are tested at once, and skipped together


def as_index(i: Dim | Expr, size: Dim) -> Dim:
    """Return an index into `size` elements. One that is computed from data is checked.

    The check allows 0 even if `size` is 0, so the script must not use the index in that case.
    """
    return te.checked(i, ix.maximum(size, 1)) if isinstance(i, Expr) else i


@dataclass(frozen=True)
class Row:
    """A row is the last dimension of a buffer, at fixed indices of the others."""

    buffer: Buffer
    outer: tuple[Dim, ...] = ()

    def __getitem__(self, i: Dim | Expr) -> Load:
        return self.buffer[(*self.outer, as_index(i, self.buffer.shape[-1]))]


class Script:
    def __init__(self) -> None:
        self._blocks: list[list[loops.Statement]] = [[]]
        self._on_stack: list[Buffer] = []
        self._working: list[te.Tensor] = []
        self._tasks: tuple[Axis, ...] = ()

    def variable(self, value: Expr) -> Load:
        self._on_stack.append(Buffer("variable", (), value.dtype))
        self.set(self._on_stack[-1][()], value)
        return self._on_stack[-1][()]

    def small_array(self, size: int, dtype: str, name: str) -> Row:
        """Return an uninitialised array on the stack."""
        self._on_stack.append(Buffer(name, (size,), dtype))
        return Row(self._on_stack[-1])

    def array(self, size: Dim, dtype: str, name: str) -> Row:
        """Return an uninitialised array in the working memory of the running task."""
        shape = (*(task.extent for task in self._tasks), size)
        self._working.append(te.placeholder(shape, dtype, name))
        return Row(self._working[-1], self._tasks)

    def set(self, target: Load, value: Operand, combine: str | None = None) -> None:
        typed = value if isinstance(value, Expr) else te.const(value, target.dtype)
        self._blocks[-1].append(loops.Store(target, te.cast(typed, target.dtype), combine))

    def when(self, condition: Expr) -> Nested:
        return self._nested(lambda body: loops.If(condition, body))

    def otherwise(self) -> Nested:
        """Open the other branch of the `when` that has just ended."""
        last = self._blocks[-1].pop()
        assert isinstance(last, loops.If)
        return self._nested(lambda body: replace(last, otherwise=body))

    def as_long_as(self, condition: Expr) -> Nested:
        return self._nested(lambda body: loops.While(condition, body))

    @contextlib.contextmanager
    def each(self, *shape: Dim) -> Iterator[tuple[Dim, ...]]:
        axes, indices = te.grid(shape)

        def looped(body: loops.Body) -> loops.Statement:
            for axis in reversed(axes or (Axis("once", 1),)):
                body = (loops.For(axis, axis.extent, body),)
            return body[0]

        with self._nested(looped):
            yield indices

    @contextlib.contextmanager
    def each_row(self, *shape: Dim) -> Iterator[tuple[Dim, ...]]:
        """Loop over every index of a shape in parallel tasks. This must enclose the whole body."""
        rows = ix.product(shape)
        self._tasks, (task,) = te.grid([ix.minimum(rows, _MOST_TASKS)])
        share = ix.ceil_div(rows, _MOST_TASKS)
        with self.each(share) as (i,), self.when(guard(rows - 1 - task * share - i)):
            yield tuple(ix.unflatten(task * share + i, shape))

    @contextlib.contextmanager
    def between(self, start: Expr, stop: Expr, size: Dim) -> Iterator[Dim]:
        """Loop over a part of `range(size)`. Its ends are read and checked once, beforehand."""
        first, turn = (Symbol(name, 0, ix.upper(size)) for name in ("first", "turn"))
        count = te.checked(stop, size + 1) - first

        def looped(body: loops.Body) -> loops.Statement:
            return loops.Let(first, te.checked(start, size + 1), (loops.For(turn, count, body),))

        with self._nested(looped):
            yield first + turn

    @contextlib.contextmanager
    def lanes(self, start: Expr, width: int, size: Dim) -> Iterator[Dim]:
        """Take `width` indices from `start` as one vector. All must lie in `range(size)`."""
        first, lane = Symbol("first", 0, ix.upper(size)), Axis("lane", width)

        def looped(body: loops.Body) -> loops.Statement:
            vector = loops.For(lane, width, body, loops.Kind.VECTOR, width)
            return loops.Let(first, te.checked(start, ix.maximum(size + 1 - width, 1)), (vector,))

        with self._nested(looped):
            yield first + lane

    @contextlib.contextmanager
    def each_where(
        self, start: Expr, stop: Expr, size: Dim, condition: Callable[[Dim], Expr]
    ) -> Iterator[Dim]:
        """Loop as `between` does, where a condition holds. The body must not turn it true."""
        with self.each_near(start, stop, size, condition) as i, self.when(condition(i)):
            yield i

    @contextlib.contextmanager
    def each_near(
        self, start: Expr, stop: Expr, size: Dim, condition: Callable[[Dim], Expr]
    ) -> Iterator[Dim]:
        """Loop as `between` does, but skip long stretches in which a condition never holds."""
        first = self.variable(start)
        with self.as_long_as(first < stop):
            last = self.variable(te.apply("min", first + _TEST_WIDTH, stop))
            is_met = self.variable(TRUE)
            if ix.upper(size) >= _TEST_WIDTH:
                with self.when(first + _TEST_WIDTH <= te.index(size)):
                    self.set(is_met, FALSE)
                    with self.lanes(first, _TEST_WIDTH, size) as i:
                        self.set(is_met, condition(i), "or")
            with self.when(is_met), self.between(first, last, size) as i:
                yield i
            self.set(first, last)

    def define(
        self,
        results: Sequence[te.Tensor],
        axes: Sequence[Axis] = (),
        is_sparse: bool = False,
        initial: Stage | None = None,
    ) -> te.Tensor:
        """Define the stage, and return the first of `results`. The others are its working memory.

        The points of `axes` must be independent. The map `initial` fills the result beforehand.
        A sparse stage reads few elements of its inputs, so a map that feeds it is done on demand.
        """
        stage = replace(self.stage(results, axes, is_sparse), initial=initial)
        for tensor in stage.writes:
            vars(tensor)["stage"] = stage
        return results[0]

    def stage(
        self, results: Sequence[Buffer], axes: Sequence[Axis] = (), is_sparse: bool = False
    ) -> Opaque:
        body = tuple(self._blocks[0])
        for buffer in self._on_stack:
            body = (loops.Alloc(buffer, loops.Scope.REGISTER, body),)
        return Opaque((*results, *self._working), (*axes, *self._tasks), body, is_sparse)

    @contextlib.contextmanager
    def _nested(self, wrap: Callable[[loops.Body], loops.Statement]) -> Iterator[None]:
        self._blocks.append([])
        yield
        statement = wrap(tuple(self._blocks.pop()))
        self._blocks[-1].append(statement)
