"""Emits a frontend's calls, folds them where it can, and binds sizes that are found at run time.

Where two symbolic sizes must agree and algebra cannot show it, the run checks that they do.
"""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.base.dtypes import BYTES, HALVES, INTEGERS, numpy_type
from tilewright.errors import TilewrightError
from tilewright.frontend import shape_arithmetic
from tilewright.ir import BlockBuilder, Constant, Symbol, Var
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr
from tilewright.ir.folding import dimension_array, fold
from tilewright.ir.graph import Call, Value, bind_dim, tensor_type
from tilewright.ir.index import Dim, Shape
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, quantized
from tilewright.ops.shapes import axis_number, replaced, require

# An argument that may be a tensor, or plain numbers.
Known = Value | Sequence[Any] | float

_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError)
NODE_REMEDY = "Check the model, and fix any free size that is the cause with --dim."
# A model that goes beyond this size or this rank is taken to be malformed.
LARGEST_TENSOR = 1 << 36  # bytes
HIGHEST_RANK = 16
LARGEST_FOUND = 1 << 20  # a size that comes from data, where nothing else bounds it


@contextlib.contextmanager
def blaming(place: str, remedy: str = "") -> Iterator[None]:
    """Prefix an error's message with `place`, and append `remedy` if it gives only a cause."""
    try:
        yield
    except TilewrightError as error:
        ending = f" {remedy}" if remedy and ". " not in str(error) else ""
        error.args = (f"{place}: {error}{ending}",)
        raise
    except _MALFORMED as error:  # its message is about our code, so it is only chained
        raise TilewrightError(
            f"{place}: Its arguments are malformed, or of a form that is not supported. "
            "Check the model, or export it again."
        ) from error


def shape_of(value: Value) -> Shape:
    return tensor_type(value).shape


def rank_of(value: Value) -> int:
    return len(shape_of(value))


def dtype_of(value: Value) -> str:
    return tensor_type(value).dtype


def like(known: Value | float, other: Value) -> Value:
    """Return a number as a tensor of another's type."""
    if isinstance(known, Value):
        return known
    return Constant(np.array(known).astype(numpy_type(dtype_of(other))))


class Found(Symbol):
    """Stands for a size that the run finds. Later symbols have a higher `serial`.

    Messages and the shapes of outputs show its name, which says at what node it is found.
    """

    def __init__(
        self, serial: int, origin: Sequence[str], low: int, high: int, likely: Sequence[int]
    ) -> None:
        place = f" of {origin[0]!r}" if origin else ""
        super().__init__(f"size{serial}{place}", low, high, likely)
        self.serial = serial


@dataclass(frozen=True)
class Emitter:
    builder: BlockBuilder
    # A hook, called with each value that decides a shape and is not known yet.
    on_unknown_size: Callable[[Value], None] = lambda value: None
    found: ChainMap[object, Any] = field(default_factory=ChainMap)  # sizes and checks in scope
    serial: Iterator[int] = field(default_factory=itertools.count)

    def __call__(self, call: Call) -> Value:
        (result,) = self.several(call)
        return result

    def several(self, call: Call) -> list[Value]:
        if isinstance(call.op, ew.Elementwise):
            call = replace(call, args=self.aligned(*call.args))
        known = None if _widens_weights(call) else fold(call)
        results = [*(known or self.builder.fields(self.builder.emit(call)))]
        for kind in map(tensor_type, results):
            if ix.lower(kind.nbytes) > LARGEST_TENSOR or len(kind.shape) > HIGHEST_RANK:
                raise TilewrightError(
                    f"It makes a tensor of {kind}, and the limits are {LARGEST_TENSOR >> 30} GiB "
                    f"and {HIGHEST_RANK} dimensions. Use smaller shapes."
                )
        return results

    def map(self, scalar: Callable[..., Expr], *args: Value) -> Value:
        """Apply a function of single elements, over tensors that broadcast."""
        return self(ew.elementwise("map", scalar)(*args))

    def cast(self, x: Value, dtype: str) -> Value:
        return x if dtype_of(x) == dtype else self(ew.cast(x, dtype=dtype))

    def widened(self, x: Value) -> Value:
        return self.cast(x, "float32") if dtype_of(x) in HALVES else x

    def number(self, size: Dim | Value, dtype: str = "int64") -> Value:
        value = size if isinstance(size, Value) else Constant(dimension_array(size))
        return self.cast(value, dtype)

    def arange(self, size: Dim, axis: int = 0, rank: int = 1) -> Value:
        """Return 0, 1, 2, ... along one axis of a tensor that is otherwise of size 1."""
        shape = replaced([1] * rank, axis_number(axis, rank), size)
        return self.reshape(self(movement.arange(size=size)), shape)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Reshape a tensor. One size may be -1, which takes what the others leave."""
        total, shape = ix.product(shape_of(x)), tuple(shape)
        if -1 in shape:
            rest = ix.product(n for n in shape if n != -1)
            # The bounds of a quotient of long products may not show that it is never negative.
            size = ix.maximum(total // rest, 0) if rest != 0 else 0
            shape = replaced(shape, shape.index(-1), size)
        if isinstance(gap := total - ix.product(shape), int):
            return x if shape == shape_of(x) else self(movement.reshape(x, shape=shape))
        problem = f"A tensor of {list(shape_of(x))} cannot be reshaped to {list(shape)}"
        self.check(gap, problem, *shape_of(x), *shape)
        return self(movement.refill(self.reshape(x, [total]), shape=shape))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        shape = list(shape_of(x))
        for d in sorted(axis_number(axis, len(shape) + len(axes)) for axis in axes):
            shape.insert(d, 1)
        return self.reshape(x, shape)

    def squeeze(self, x: Value, *axes: int) -> Value:
        dropped = {axis_number(axis, rank_of(x)) for axis in axes}
        return self.reshape(x, [n for d, n in enumerate(shape_of(x)) if d not in dropped])

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return self(movement.transpose(x, order=tuple(axis_number(d, rank_of(x)) for d in order)))

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        order = list(range(rank_of(x)))
        order.insert(axis_number(target, len(order)), order.pop(axis_number(source, len(order))))
        return x if order == sorted(order) else self.transpose(x, order)

    def slice(self, x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
        """Slice a tensor along one axis. The caller must keep the slice within bounds."""
        d = axis_number(axis, rank_of(x))
        return self(movement.slice_(x, axis=d, start=start, size=size, step=step))

    def pick(self, x: Value, axis: int, position: Dim) -> Value:
        """Index an axis at one position, and drop the axis. Negative positions count back."""
        n = shape_of(x)[axis_number(axis, rank_of(x))]
        start = position + n if ix.upper(position) < 0 else position
        if ix.non_negative(start) and ix.non_negative(n - 1 - start):
            return self.squeeze(self.slice(x, axis, start, 1), axis)
        return self(movement.gather(x, self.number(position), axis=axis))

    def chunks(self, x: Value, axis: int, count: int) -> list[Value]:
        shape = list(shape_of(x))
        size = shape[axis] // count
        require(size * count == shape[axis], f"{shape} has no {count} equal parts.")
        return [self.slice(x, axis, n * size, size) for n in range(count)]

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        wanted = broadcast([tuple(shape), shape_of(x)])
        for n, m in zip(reversed(shape), reversed(wanted), strict=False):
            self._check_broadcast(n, m)
        if wanted == shape_of(x):
            return x
        return self(movement.expand(self.stretched(x, wanted), shape=wanted))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        d, first = axis_number(axis, rank_of(parts[0])), shape_of(parts[0])
        fitted = (self.conformed(x, replaced(first, d, *shape_of(x)[d : d + 1])) for x in parts)
        return self(movement.concat(*fitted, axis=d))

    def matmul(self, a: Value, b: Value, **attrs: str) -> Value:
        if rank_of(a) and rank_of(b):
            depth = shape_of(b)[max(rank_of(b) - 2, 0)]
            a = self.conformed(a, (*shape_of(a)[:-1], depth))
            batch = broadcast([shape_of(a)[:-2], shape_of(b)[:-2]])
            a, b = (self.stretched(x, (*batch, *shape_of(x)[-2:])) for x in (a, b))
        return self(linear.matmul(a, b, **attrs))

    def aligned(self, *args: Value) -> tuple[Value, ...]:
        """Return the same tensors, with shapes that provably broadcast."""
        shape = broadcast(list(map(shape_of, args)))
        return tuple(self.stretched(x, shape) for x in args)

    def conformed(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Give `x` a shape, which the run checks. If fixed sizes differ, return `x` unchanged."""
        gaps = [a - b for a, b in zip(shape_of(x), shape, strict=False) if a != b]
        if not gaps or len(shape) != rank_of(x) or any(isinstance(gap, int) for gap in gaps):
            return x
        problem = f"The shapes {list(shape_of(x))} and {list(shape)} differ"
        for gap in gaps:
            self.check(gap, problem, *shape_of(x), *shape)
        return self.relabelled(x, shape)

    def relabelled(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Return the part of `x` that starts at its origin and has this shape."""
        if shape_of(x) == tuple(shape):
            return x
        rank = len(shape)
        return self(movement.window(x, shape=tuple(shape), starts=(0,) * rank, steps=(1,) * rank))

    def settled(self, x: Value) -> Value:
        """Return an integer tensor as a constant, if it follows from shapes, else unchanged."""
        return shape_arithmetic.settled(self.builder, x)

    def elements(self, known: Known) -> list[Any]:
        """Return the elements of a short list: numbers where known, and else scalars."""
        if not isinstance(known, Var):
            return self.numbers(known)
        _short_length(known)
        items = shape_arithmetic.elements(self.builder, known)
        if any(isinstance(item, Var) for item in items):
            self.on_unknown_size(known)
        return [item.data.item() if isinstance(item, Constant) else item for item in items]

    def numbers(self, known: Known) -> list[Any]:
        """Return the elements of an argument that must be known at build time."""
        known = self.settled(known) if isinstance(known, Var) else known
        if isinstance(known, Constant):
            return list(known.data.ravel().tolist())
        if isinstance(known, Var):
            self.on_unknown_size(known)
            raise TilewrightError(
                "An argument that decides its shape is known only at run time, which this "
                "operator does not support. Export the model with that argument as a constant."
            )
        return list(known) if isinstance(known, Sequence) else [known]

    def entries(self, known: Known) -> list[Dim | Var]:
        """Return the elements of a short list of integers: sizes where known, and else scalars."""
        known = self.settled(known) if isinstance(known, Var) else known
        if not isinstance(known, Var):
            return self.numbers(known)
        match self.builder.node_of(known):
            case Call(movement.concat, parts) if rank_of(known) == 1:
                return [entry for part in parts for entry in self.entries(part)]
            case Call(movement.reshape | ew.cast, (inner,)) if dtype_of(inner) in INTEGERS:
                return self.entries(inner)
        self.on_unknown_size(known)
        count = _short_length(known)
        if known not in self.found:
            flat = self.reshape(self.cast(known, "int64"), [count])
            self.found[known] = [self.pick(flat, 0, n) for n in range(count)]
        return list(self.found[known])

    def sizes(self, known: Known, most: Dim = LARGEST_FOUND) -> list[Dim]:
        return [self.size(entry, most) for entry in self.entries(known)]

    def size(
        self, scalar: Dim | Value, most: Dim, least: int = 0, likely: Sequence[int] = ()
    ) -> Dim:
        """Return an int64 scalar as a dimension. Outside its range, the run fails."""
        scalar = self.settled(scalar) if isinstance(scalar, Var) else scalar
        if not isinstance(scalar, Var):
            size: Dim = scalar.data.item() if isinstance(scalar, Constant) else scalar
            return size
        if (key := (scalar, least, most)) not in self.found:
            self.found[key] = self.found_size(scalar, least, ix.upper(most), likely)
        found: Dim = self.found[key]
        return found

    def found_size(self, scalar: Value, low: int, high: int, likely: Sequence[int] = ()) -> Found:
        """Return a new symbol, which the run sets to the value of a scalar."""
        symbol = self.symbol(low, high, likely)
        problem = f"A size that depends on data is outside {low}:{high}"
        self.builder.emit(bind_dim(symbol, self.reshape(scalar, ()), problem))
        return symbol

    def symbol(self, low: int, high: int, likely: Sequence[int] = ()) -> Found:
        return Found(next(self.serial), self.builder.origin, low, high, likely)

    def check(self, zero: Dim | Value, problem: str, *sizes: Dim) -> None:
        """Fail the run unless a size, or a scalar, is zero. The error quotes `sizes`."""
        if isinstance(zero, int | Constant) and not isinstance(self.size(zero, 0), ix.Index):
            require(not self.size(zero, 0), f"{problem}.")
        elif self.found.setdefault(("check", zero), token := object()) is token:
            scalar = self.reshape(self.number(zero), ())
            sizes += () if isinstance(zero, Value) else ix.leaves(zero)
            self.builder.emit(bind_dim(self.symbol(0, 0), scalar, problem, sizes))

    def _check_broadcast(self, n: Dim, m: Dim) -> None:
        self.check((n - m) * (n - 1), f"The sizes {n} and {m} do not broadcast", n, m)

    def stretched(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Broadcast to `shape` along free sizes. The run checks that each size matches or is 1."""
        own = shape_of(x)
        wanted = shape[len(shape) - len(own) :]
        pairs = list(zip(own, wanted, strict=True))
        unsure = [n not in (1, m) and bool(ix.leaves(n, m)) for n, m in pairs]
        if not any(unsure):
            return x
        for n, m in itertools.compress(pairs, unsure):
            self._check_broadcast(n, m)
        sizes = tuple(m if u else n for (n, m), u in zip(pairs, unsure, strict=True))
        steps = tuple(ix.minimum(n - 1, 1) if u else 1 for n, u in zip(own, unsure, strict=True))
        return self(movement.window(x, starts=(0,) * len(own), shape=sizes, steps=steps))


def _short_length(sizes: Value) -> int:
    count = ix.product(shape_of(sizes))
    if not isinstance(count, int) or count > 2 * HIGHEST_RANK:
        raise TilewrightError(
            f"It is given a list of {count} sizes, so its rank cannot be told. "
            f"Export it with a list of a fixed length, up to {2 * HIGHEST_RANK}."
        )
    return count


def _widens_weights(call: Call) -> bool:
    """Return whether a call decodes a narrow matrix, which passes may be able to keep narrow."""
    if call.op not in (ew.cast, quantized.dequantize, quantized.centre):
        return False
    is_wide = call.op is not ew.cast or call.attrs["dtype"] in ("float32", "int32")
    return is_wide and rank_of(call.args[0]) > 1 and dtype_of(call.args[0]) in (*BYTES, *HALVES)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """Return the shape that these broadcast to, assuming that they do."""
    result: list[Dim] = []
    for position in range(-max(map(len, shapes), default=0), 0):
        sizes = [s[position] for s in shapes if len(s) >= -position and s[position] != 1]
        certain = [n for n in sizes if not ix.leaves(n)] or [n for n in sizes if ix.lower(n) > 1]
        size: Dim = (certain or sizes or [1])[0]
        for other in () if certain else sizes:
            size = size if other == size else ix.maximum(size, other)
        result.append(size)
    return tuple(result)
