"""Works out, at build time, the short tensors that a model computes from its shapes.

`fold` keeps free dimensions only in int64, and only where a whole tensor is known. Exporters also
pass them through int32, take remainders, and mix them with numbers that only the run can give.
The importer asks this module only for values that decide a shape, and their graph is left as it is.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.base.dtypes import INTEGERS
from tilewright.ir import BlockBuilder, Constant, TensorType
from tilewright.ir import index as ix
from tilewright.ir.folding import dimension_array, fold
from tilewright.ir.graph import Call, Value, tensor_type
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, reductions

_LONGEST = 64  # elements; a longer tensor is data
_DEEPEST = 64  # calls to follow back from a value, which keeps within Python's recursion limit
_MOVES = (
    *(movement.reshape, movement.transpose, movement.slice_, movement.expand),
    *(movement.concat, movement.tile, movement.gather),
)
# These operators give the same result in int64 as in any narrower type that holds it.
_ARITHMETIC = (
    *(ew.add, ew.subtract, ew.multiply, ew.divide, ew.negative, ew.maximum, ew.minimum),
    *(ew.equal, ew.where, reductions.reduce),
)


def settled(builder: BlockBuilder, value: Value) -> Value:
    """Return an integer tensor as an int64 constant if it follows from shapes, else unchanged."""
    seen: dict[Value, Constant | None] = {}

    def visit(x: Value, depth: int) -> Constant | None:
        if not _is_short(x) or (dtype := tensor_type(x).dtype) not in (*INTEGERS, "bool"):
            return None
        if isinstance(x, Constant):
            return x if dtype == "bool" else _if_in_range(x.data, "int64")
        if x not in seen and depth and isinstance(call := builder.node_of(x), Call):
            args = [visit(arg, depth - 1) for arg in call.args]
            data = None if None in args else _computed(call, list(filter(None, args)))
            seen[x] = None if data is None else _if_in_range(data, dtype)
        return seen.get(x)

    return value if isinstance(value, Constant) else visit(value, _DEEPEST) or value


def _is_short(x: Value) -> bool:
    count = ix.product(x.type.shape) if isinstance(x.type, TensorType) else None
    return isinstance(count, int) and count <= _LONGEST


def _computed(call: Call, args: list[Constant]) -> Any:
    """Return the array that a call gives, or None if the algebra of sizes cannot express it."""
    if call.op is ew.cast:
        return args[0].data
    if call.op in (ew.modulo, ew.remainder):
        a, b = (arg.data for arg in args)
        rounds_down = call.op is ew.modulo or all(ix.lower(n) >= 0 for n in a.flat)
        is_positive = all(ix.lower(n) > 0 for n in b.flat)
        return np.mod(a.astype(object), b.astype(object)) if rounds_down and is_positive else None
    call = replace(call, args=tuple(args))
    if sources := _sources(call):
        moved, places = sources
        return np.concatenate([arg.data.ravel() for arg in args[: len(moved)]])[places]
    results = fold(call) if call.op in _ARITHMETIC else None
    return results[0].data if results else None


def _if_in_range(data: Any, dtype: str) -> Constant | None:
    """Return the data as a constant, or None if it might overflow `dtype`."""
    if dtype == "bool":
        return Constant(np.asarray(data)) if np.asarray(data).dtype == bool else None
    items = np.asarray(data).astype(object)
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(np.int64).max)
    fits = all(low <= ix.lower(n) and ix.upper(n) <= high for n in items.flat)
    return Constant(dimension_array(items)) if fits else None


def elements(builder: BlockBuilder, value: Value) -> list[Value]:
    """Return each element of a short tensor as a scalar, which is a constant wherever it can be.

    This shows, for example, that the scales `[n, 3, h, w] / [n, 3, 8, 8]` start with 1, 1.
    """
    seen: dict[Value, list[Value]] = {}
    made: dict[object, Value] = {}

    def scalar(call: Call) -> Value:
        args = [_key_of(arg) for arg in call.args]
        if call.op is ew.divide and args[0] == args[1]:  # a size over itself
            return Constant(np.ones((), tensor_type(call.args[0]).dtype))
        if (key := (call.op, *args, *call.attrs.items())) not in made:
            folded = fold(call)
            made[key] = folded[0] if folded else builder.emit(call)
        return made[key]

    def visit(x: Value, depth: int) -> list[Value]:
        if x not in seen:
            seen[x] = split(x, depth)
        return seen[x]

    def split(x: Value, depth: int) -> list[Value]:
        if isinstance(x, Constant):
            each = dimension_array if x.is_symbolic else np.array
            return [Constant(each(item)) for item in x.data.flat]
        shape, call = ix.concrete(tensor_type(x).shape, {}), builder.node_of(x)
        if depth and isinstance(call, Call) and all(map(_is_short, call.args)):
            if isinstance(call.op, ew.Elementwise):
                columns = [
                    [visit(arg, depth - 1)[n] for n in np.broadcast_to(_numbered(arg), shape).flat]
                    for arg in call.args
                ]
                return [scalar(replace(call, args=row)) for row in zip(*columns, strict=True)]
            if sources := _sources(call):
                moved, places = sources
                items = [item for arg in moved for item in visit(arg, depth - 1)]
                return [items[n] for n in places.flat]
        flat = builder.emit(movement.reshape(x, shape=(math.prod(shape),)))
        parts = (movement.slice_(flat, axis=0, start=n, size=1) for n in range(math.prod(shape)))
        return [builder.emit(movement.reshape(builder.emit(part), shape=())) for part in parts]

    return [settled(builder, item) for item in visit(value, _DEEPEST)]


def _key_of(scalar: Value) -> object:
    if not isinstance(scalar, Constant):
        return scalar
    return scalar.type, scalar.data.item() if scalar.is_symbolic else scalar.data.tobytes()


def _numbered(x: Value, first: int = 0) -> np.ndarray:
    shape = ix.concrete(tensor_type(x).shape, {})
    return np.arange(first, first + math.prod(shape)).reshape(shape)


def _sources(call: Call) -> tuple[tuple[Value, ...], np.ndarray] | None:
    """If a call only moves elements, return its source tensors and each result's index in them."""
    if call.op not in _MOVES:
        return None
    moved = call.args[:1] if call.op is movement.gather else call.args
    numbers: list[Constant] = []
    for arg in moved:
        numbers.append(Constant(_numbered(arg, sum(n.data.size for n in numbers))))
    results = fold(replace(call, args=(*numbers, *call.args[len(moved) :])))
    return (moved, results[0].data) if results else None
