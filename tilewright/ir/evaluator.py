"""The NumPy evaluator defines what the IR means. It folds constants and checks compiled kernels.

A stage is evaluated over its whole grid at once, with one NumPy dimension for each axis.
"""

import math
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.base.dtypes import INTEGERS, numpy_type
from tilewright.errors import TilewrightError
from tilewright.ir import expr, graph, loops, scalar
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Expr, Load, Op, Reduce, unwidened
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.infer import instantiate
from tilewright.ir.narrow_attention import spelled_out
from tilewright.ir.prim import PrimFunc, Stage
from tilewright.ir.streams import Stream
from tilewright.ir.types import is_float, itemsize

_LARGEST_GRID = 1 << 22  # points of a reduction that are held in memory at once


def evaluate_prim_func(
    func: PrimFunc,
    inputs: Sequence[np.ndarray],
    dims: Mapping[Symbol, int] | None = None,
    precise: bool = False,
) -> list[np.ndarray]:
    """Return the outputs of a kernel. With `precise`, all floats are float64, the outputs too."""
    state = _Evaluator(dict(zip(func.inputs, inputs, strict=True)), dict(dims or {}), precise)
    with np.errstate(all="ignore"):
        for stage in spelled_out(func).stages:
            if isinstance(stage, Stage):
                state.run_stage(stage)
                continue
            for buffer in stage.writes:
                state.allocate(buffer)
            if stage.initial:
                state.run_stage(stage.initial)
            for point in np.ndindex(*state.extents(stage.axes)):
                state.values.update(zip(stage.axes, point, strict=True))
                state.run_body(stage.body)
    return [state.arrays[buffer] for buffer in func.outputs]


class _Evaluator:
    def __init__(
        self, arrays: dict[Buffer, np.ndarray], values: dict[Any, Any], precise: bool
    ) -> None:
        self.arrays, self.values, self.precise = arrays, values, precise
        self.grid: tuple[Axis, ...] = ()
        self.cache: dict[tuple[Expr, int], tuple[np.ndarray, Any]] = {}

    def dtype(self, name: str) -> np.dtype[Any]:
        return numpy_type("float64" if self.precise and is_float(name) else name)

    def extents(self, axes: Sequence[Axis]) -> tuple[int, ...]:
        return ix.concrete([axis.extent for axis in axes], self.values)

    def allocate(self, buffer: Buffer) -> None:
        shape = ix.concrete(buffer.shape, self.values)
        self.arrays[buffer] = np.zeros(shape, self.dtype(buffer.dtype))

    def run_stage(self, stage: Stage) -> None:
        self.allocate(stage.buffer)
        shape, target = self.extents(stage.axes), self.arrays[stage.buffer]
        if not target.size:
            return
        self.grid = stage.axes + stage.reduce_axes
        ranges = np.ix_(*map(np.arange, self.extents(self.grid)))
        self.values.update(zip(self.grid, ranges, strict=True))
        full = shape + (1,) * len(stage.reduce_axes)
        stored = self.value(expr.inside(stage.store, stage.buffer.shape), True)
        value = np.broadcast_to(self.value(stage.value, stored), full)
        if value.dtype == object:
            self.arrays[stage.buffer] = target = target.astype(object)
        if stored.all() and (view := self.view(target, stage.store)) is not None:
            view[...] = value
        else:
            kept = np.broadcast_to(stored, full)
            target.flat[np.broadcast_to(self.index(stage.offset, True), full)[kept]] = value[kept]
        self.grid = ()
        self.cache.clear()

    def run_body(self, body: loops.Body) -> None:
        def now(e: Expr) -> np.ndarray:
            self.cache.clear()
            return self.value(e, True)

        for s in body:
            match s:
                case loops.Store(target, value, combine):
                    result = now(expr.apply(combine, target, value) if combine else value)
                    where = tuple(self.index(i, True) for i in target.indices)
                    self.arrays[target.buffer][where] = result
                case loops.For(var, extent, inner):
                    for count in range(now(expr.IndexValue(extent))):
                        self.values[var] = count
                        self.run_body(inner)
                case loops.Let(var, index, inner):
                    self.values[var] = int(now(expr.IndexValue(index)))
                    self.run_body(inner)
                case loops.While(condition, inner):
                    while now(condition):
                        self.run_body(inner)
                case loops.If(condition, inner, otherwise):
                    self.run_body(inner if now(condition) else otherwise)
                case loops.Alloc(buffer, _, inner):
                    self.allocate(buffer)
                    self.run_body(inner)

    def index(self, index: Dim, active: Any) -> Any:
        for leaf in ix.leaves(index):
            if isinstance(leaf, Checked):
                found, extent = self.value(leaf.value, active), self.index(leaf.extent, active)
                if np.any(((found < 0) | (found >= extent)) & active):
                    raise TilewrightError(
                        f"An index is out of range for a dimension of {extent}. "
                        "Check the indices that the model is given."
                    )
                self.values[leaf] = found
        return ix.evaluate(index, self.values)

    def value(self, e: Expr, active: Any) -> np.ndarray:
        """Evaluate `e` over the grid. `active` marks the points at which a lazy select takes it."""
        key = e, id(active)
        if key not in self.cache:  # the entry keeps `active` alive, and so its id unique
            self.cache[key] = np.asarray(self._compute(e, active)), active
        return self.cache[key][0]

    def _compute(self, e: Expr, active: Any) -> Any:
        match e:
            case expr.Const(value, dtype):
                return np.array(value, self.dtype(dtype))
            case expr.IndexValue(index):
                return np.asarray(self.index(index, active), np.int64)
            case expr.Guard(index):
                return self.index(index, active) >= 0
            case Load():
                return self._load(e, active)
            case Reduce():
                return self._reduce(e, active)
            case Op("select", (condition, then, otherwise)):
                taken = self.value(condition, active)
                lazy = any(isinstance(s, Checked) for s in expr.symbols(then, otherwise))
                masks = (active & taken, active & ~taken) if lazy else (active, active)
                return np.where(taken, *map(self.value, (then, otherwise), masks))
            case Op("cast", (argument,), dtype):
                return scalar.convert(self.value(argument, active), self.dtype(dtype))
            case Op("bitcast", (argument,), dtype):
                bits = self.value(argument, active).astype(argument.dtype)
                return bits.view(numpy_type(dtype)).astype(self.dtype(dtype))
        assert isinstance(e, Op)
        return scalar.MEANING[e.name](*(self.value(arg, active) for arg in e.args))

    def _load(self, load: Load, active: Any) -> Any:
        buffer = load.buffer
        array = buffer.values if isinstance(buffer, expr.Table) else self.arrays[buffer]
        if array.dtype != object and array.dtype != self.dtype(load.dtype):
            array = self.arrays[buffer] = array.astype(self.dtype(load.dtype))
        if (view := self.view(array, load.indices)) is not None:
            return view
        where = [self.index(index, active) for index in load.indices]
        if not array.size:
            return np.zeros((), array.dtype)
        # An index can be out of bounds only on the side of a select that is not taken.
        return array[tuple(np.clip(i, 0, n - 1) for i, n in zip(where, array.shape, strict=True))]

    def view(self, array: np.ndarray, indices: Sequence[Dim]) -> np.ndarray | None:
        """Return an access as a view that copies nothing, if it is affine and within bounds."""
        if array.dtype == object or not array.size:
            return None
        strides = dict.fromkeys(self.grid, 0)
        starts: list[Any] = []
        for index, size, stride in zip(indices, array.shape, array.strides, strict=True):
            terms, start = ix.linear(index)
            if not terms.keys() <= strides.keys():
                return None
            reach = [terms.get(a, 0) * (self.values[a].size - 1) for a in self.grid]
            low, high = (start + sum(pick(r, 0) for r in reach) for pick in (min, max))
            if low < 0 or high >= size:
                return None
            starts.append(slice(start, None))
            for axis in self.grid:
                strides[axis] += terms.get(axis, 0) * stride
        shape = [self.values[axis].size if stride else 1 for axis, stride in strides.items()]
        return as_strided(array[(*starts, ...)], shape, list(strides.values()))

    def _reduce(self, e: Reduce, active: Any) -> Any:
        start = self.value(expr.identity(e.combine, e.dtype), True)
        sizes = [self.values[axis].size for axis in self.grid]
        kept = len(sizes) - len(e.axes)
        if 0 in sizes:
            return start
        factors = _factors(e.body)
        if e.combine == "add" and is_float(e.dtype) and len(set(factors)) > 1:
            return self._contract([self.value(f, active) for f in factors], sizes, kept)
        if e.combine == "add" and len(set(factors)) > 1 and _is_exact_in_float64(e, sizes[kept:]):
            wide_factors = [self.value(f, active).astype(np.float64) for f in factors]
            return self._contract(wide_factors, sizes, kept).astype(np.int64).astype(e.dtype)
        combine: Any = scalar.MEANING[e.combine]
        longest = max(e.axes, key=lambda axis: self.values[axis].size)
        whole, position, outer = self.values[longest], self.grid.index(longest), self.cache
        pieces = min(whole.size, 1 + int(np.prod(sizes, dtype=float)) // _LARGEST_GRID)
        # NumPy sums in pairs along one axis alone, so float32 would lose accuracy along the others.
        wide = np.dtype("float64") if (e.combine, e.dtype) == ("add", "float32") else None
        result = start
        for piece in np.array_split(whole, pieces, axis=position):
            self.values[longest], self.cache = piece - piece.min(), {}
            body = self.value(expr.rewrite(e.body, {longest: longest + int(piece.min())}), active)
            sizes[position] = piece.size
            body = np.broadcast_to(body, np.broadcast_shapes(body.shape, (*sizes[kept:],)))
            last = tuple(range(-len(e.axes), 0))
            part = combine.reduce(body, last, wide or body.dtype, keepdims=True)
            result = combine(np.asarray(result), part)
        self.values[longest], self.cache = whole, outer
        return result.astype(start.dtype) if wide else result

    @staticmethod
    def _contract(factors: list[np.ndarray], sizes: list[int], kept: int) -> Any:
        """Return a sum of products, computed by BLAS."""
        operands: list[Any] = []
        present: set[int] = set()
        for factor in factors:
            labels = [d for d, n in enumerate(factor.shape) if n > 1]
            operands += [factor.squeeze(), labels]
            present.update(labels)
        result = np.einsum(*operands, sorted(d for d in present if d < kept), optimize=True)
        repeats = [n for d, n in enumerate(sizes) if d >= kept and d not in present]
        shape = [n if d in present and d < kept else 1 for d, n in enumerate(sizes)]
        return np.reshape(result * int(np.prod(repeats)) if repeats else result, shape)


def _is_exact_in_float64(e: Reduce, lengths: Sequence[int]) -> bool:
    """Return whether a sum of products of widened integers fits in the mantissa of a float64."""
    own = [unwidened(factor).dtype for factor in _factors(e.body)]
    bits = sum(8 * itemsize(dtype) for dtype in own) + math.prod(lengths).bit_length()
    return e.dtype in INTEGERS and set(own) <= set(INTEGERS) and bits <= np.finfo(np.float64).nmant


def _factors(e: Expr) -> list[Expr]:
    if isinstance(e, Op) and e.name == "mul":
        return [factor for arg in e.args for factor in _factors(arg)]
    return [e]


def _appended(cache: np.ndarray, rows: np.ndarray, starts: Iterable[int] = ()) -> np.ndarray:
    longer = np.concatenate([cache, rows])
    for item, start in enumerate(starts):
        longer[start : start + len(rows), item] = rows[:, item]
    return longer


def evaluate(
    module: graph.IRModule, *inputs: np.ndarray, precise: bool = False, entropy: int | None = None
) -> Any:
    """Return the result of `main`, which is an array or a tuple of them.

    Random operators with no seed draw from `entropy`, which by default is fresh.
    """
    entropy, draws = secrets.randbits(64) if entropy is None else entropy, Counter[Stream]()
    dims: dict[Symbol, int] = {}
    for param, array in zip(module.main.params, inputs, strict=True):
        pairs = zip(graph.tensor_type(param).shape, array.shape, strict=True)
        dims.update({s: size // s.step for dim, size in pairs if (s := ix.symbol_of(dim))})

    def run(block: graph.Block, values: dict[graph.Value, Any]) -> Any:
        def get(value: graph.Value) -> Any:
            if isinstance(value, graph.Var):
                return values[value]
            if value.is_symbolic:
                return np.reshape(ix.concrete(list(value.data.flat), dims), value.data.shape)
            return value.data

        for binding in block.bindings:
            match binding.node:
                case graph.Tuple(fields):
                    result: Any = tuple(map(get, fields))
                case graph.TupleGetItem(value, index):
                    result = get(value)[index]
                case graph.If(condition, then, otherwise):
                    result = run(then if get(condition) else otherwise, values)
                case graph.While(state, initial) as node:
                    values[state] = get(initial)
                    result = repeat(node, values)
                case graph.Call() as node:
                    result = call(node, [get(arg) for arg in node.args])
            values[binding.var] = result
        return get(block.result)

    def repeat(loop: graph.While, values: dict[graph.Value, Any]) -> Any:
        turns = []
        while run(loop.condition, values):
            values[loop.state], rows = run(loop.body, values)
            turns.append(rows)
        if isinstance(loop.trips, Symbol):
            dims[loop.trips] = len(turns)
        if turns:
            return values[loop.state], tuple(map(np.stack, zip(*turns, strict=True)))
        given: Any = loop.body.result.type
        unseen = {s: s.low for row in given.fields[1].fields for s in ix.leaves(*row.shape)}
        dims.update(unseen | dims)
        shapes = ((ix.concrete(row.shape, dims), row.dtype) for row in given.fields[1].fields)
        return values[loop.state], tuple(np.zeros((0, *shape), dtype) for shape, dtype in shapes)

    def call(node: graph.Call, args: list[Any]) -> Any:
        func = module.kernel(node)
        if isinstance(node.op, graph.Operator):
            func = instantiate(node.op.define, node.args, node.attrs)
        if func is not None:
            outputs = evaluate_prim_func(func, args, dims, precise)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        if isinstance(node.op, graph.GlobalVar):
            callee = module.functions[node.op.name]
            assert isinstance(callee, graph.Function)
            return run(callee.body, dict(zip(callee.params, args, strict=True)))
        if node.op is graph.Intrinsic.DRAW_KEY:
            key = (stream := node.attrs["stream"]).key(draws[stream], entropy)
            draws[stream] += 1
            return np.array(key, np.uint64)
        if node.op is graph.Intrinsic.BIND_DIM:
            symbol, size = node.attrs["symbol"], int(args[0])
            if not symbol.low <= size <= symbol.high:
                raise TilewrightError(node.attrs["problem"] or f"{symbol.name!r} cannot be {size}.")
            dims[symbol] = size
        return _appended(*args) if node.op is graph.Intrinsic.APPEND else args[-1]

    return run(module.main.body, dict(zip(module.main.params, inputs, strict=True)))
