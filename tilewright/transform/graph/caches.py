"""This pass finds the states that a graph only appends to, and makes it do so in place.

Such a state is a cache. It is stored with its growing axis outermost, so that appending is one
copy to its end and cutting it back only changes a length. The rest of the graph reads it through
a transpose, which fusion folds into the reader.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule, Symbol, Var, graph
from tilewright.ir import index as ix
from tilewright.ir.folding import dimension_array
from tilewright.ir.graph import Binding, Block, Call, Tie, Value, append, bind_dim, tensor_type
from tilewright.ir.index import Dim
from tilewright.ir.sizes import LIKELY, nearest
from tilewright.ir.traverse import bindings, blocks, count_uses, replay
from tilewright.ops import caches, movement, reductions
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import axis_number, replaced

_NOTHING = Constant(np.zeros((), "bool"))  # takes the place of a cache among a branch's results
_NOT_EMPTY = "This branch starts the cache anew, so it needs a state that was reset"
_RAGGED = "A state appends after its last row, so its rows must be of one length and unmasked"


@dataclass(frozen=True)
class _Path:
    """A path is one way through the branches to an output."""

    value: Value  # the output's value on this path
    fields: tuple[
        tuple[Value, int], ...
    ]  # the tuple fields that pass the value out, the outermost first


class _Finder:
    """Follows a state's output back through the branches, to tell whether it is a cache."""

    def __init__(self, body: Block) -> None:
        self._nodes: dict[Value, object] = {each.var: each.node for each in bindings(body)}
        self._uses = count_uses(body)

    def paths(self, block: Block, field: int) -> Iterator[_Path]:
        """Yield the paths to one field of a block's result."""
        whole = self._nodes.get(block.result)
        assert isinstance(whole, graph.Tuple)
        value, here = self._before_renaming(whole.fields[field], block), (block.result, field)
        match self._nodes.get(value):
            case graph.TupleGetItem(branch, index) if self._uses[value] == 1:
                if isinstance(node := self._nodes.get(branch), graph.If):
                    inner = (path for arm in blocks(node) for path in self.paths(arm, index))
                    yield from (replace(path, fields=(here, *path.fields)) for path in inner)
                    return
            case Call(caches.with_capacity, (rows,)):  # a state has no unused rows to drop
                value = rows
        yield _Path(value, (here,))

    def _before_renaming(self, value: Value, block: Block) -> Value:
        """Return the value behind a whole-tensor slice, which a branch adds to rename its sizes."""
        sizes: dict[Symbol, Dim] = {}
        for binding in block.bindings:
            match binding.node:
                case Call(graph.Intrinsic.BIND_DIM, (Constant(size),), {"symbol": symbol}):
                    sizes[symbol] = size.item()
        match self._nodes.get(value):
            case Call(movement.window, (x,), {"starts": starts, "shape": shape, "steps": steps}):
                is_whole = tuple(ix.substitute(n, sizes) for n in shape) == tensor_type(x).shape
                return x if is_whole and not any(starts) and set(steps) == {1} else value
        return value

    def appended_axis(self, path: _Path, past: Var) -> int | None:
        match self._nodes.get(path.value):
            case Call(movement.concat | caches.written_at, (first, _, *_), {"axis": axis}):
                return axis_number(axis, len(tensor_type(past).shape)) if first is past else None
        return None

    def as_cache(self, tie: Tie, past: Var, paths: Sequence[_Path], free: set[Dim]) -> Tie | None:
        """Return the tie as a cache, if every path appends equally many rows or restarts it."""
        shape, axes = tensor_type(past).shape, [self.appended_axis(path, past) for path in paths]
        if len(found := {axis for axis in axes if axis is not None}) != 1:
            return None
        length, counts = shape[axis := found.pop()], set[Dim]()
        for path, appends in zip(paths, axes, strict=True):
            made = tensor_type(path.value).shape
            counts.add(made[axis] if appends is None else made[axis] - length)
            if replaced(made, axis) != replaced(shape, axis):
                return None
        new_rows, others = counts.pop(), replaced(shape, axis)
        is_plain = all(isinstance(n, int) or n in free for n in (*others, *ix.leaves(new_rows)))
        grows = length in free and length not in ix.leaves(new_rows, *others) and not counts
        return replace(tie, axis=axis, new_rows=new_rows) if is_plain and grows else None


def append_in_place(module: IRModule) -> IRModule:
    if not module.state:
        return module
    main, finder = module.main, _Finder(module.main.body)
    params = {param.name: param for param in main.params}
    free: set[Dim] = {n for p in main.params for n in tensor_type(p).shape if isinstance(n, Symbol)}
    ties, found, growth = list[Tie](), dict[Var, tuple[Tie, list[_Path]]](), dict[Dim, Dim]()
    for tie in module.state:
        past = params[tie.input]
        paths = list(finder.paths(main.body, main.output_names.index(tie.output)))
        cache = finder.as_cache(tie, past, paths, free)
        length = cache and tensor_type(past).shape[cache.axis or 0]
        if cache and length and growth.setdefault(length, cache.new_rows) == cache.new_rows:
            found[past] = cache, paths
        else:
            # Merged decoders give an empty constant for a state that they leave unchanged.
            empties = (isinstance(p.value, Constant) and not p.value.data.size for p in paths)
            cache = replace(tie, is_set_once=len(paths) > 1 and any(empties))
        ties.append(cache)
    for length, new_rows in growth.items():
        for size, kind in ((length, "cached tokens"), (new_rows, "new tokens")):
            if isinstance(size, Symbol) and not size.likely:
                size.likely = nearest(LIKELY[kind], size)
    return replace(_Rewriter(module, finder, found).module(), state=tuple(ties))


class _Rewriter:
    def __init__(
        self, module: IRModule, finder: _Finder, found: dict[Var, tuple[Tie, list[_Path]]]
    ) -> None:
        self._module, self._builder = module, BlockBuilder(module)
        self._axes = {past: tie.axis or 0 for past, (tie, _) in found.items()}
        self._stores = {past: self._stored(past) for past in found}
        self._appends: dict[Value, Var] = {}
        self._restarts: dict[Value, list[tuple[Var, Value]]] = {}
        self._dropped: set[tuple[Value, int]] = set()
        self._checked: set[tuple[Value, Dim]] = set()
        self._zero = Symbol("checked", 0, 0)
        for past, (_, paths) in found.items():
            for path in paths:
                self._dropped.update(path.fields)
                if finder.appended_axis(path, past) is None:
                    self._restarts.setdefault(path.fields[-1][0], []).append((past, path.value))
                else:
                    self._appends[path.value] = past

    def module(self) -> IRModule:
        main, builder = self._module.main, self._builder
        with builder.function("main", [self._stores.get(p, p) for p in main.params], main.device):
            views: dict[Value, Value] = {p: self._view(p, s) for p, s in self._stores.items()}
            fields = builder.fields(replay(builder, main.body, self._rule, views))
            kept = [n for n in range(len(fields)) if (main.body.result, n) not in self._dropped]
            builder.output([fields[n] for n in kept], [main.output_names[n] for n in kept])
        return builder.module()

    def _order(self, past: Var) -> tuple[int, ...]:
        return self._axes[past], *replaced(range(len(tensor_type(past).shape)), self._axes[past])

    def _stored(self, past: Var) -> Var:
        kind = tensor_type(past)
        return Var(past.name, replace(kind, shape=tuple(kind.shape[d] for d in self._order(past))))

    def _view(self, past: Var, store: Value) -> Value:
        order = tuple(map(int, np.argsort(self._order(past))))
        return self._builder.emit(movement.transpose(store, order=order))

    def _append(self, past: Var, rows: Value) -> Value:
        stored = self._builder.emit(movement.transpose(rows, order=self._order(past)))
        return self._builder.emit(append(self._stores[past], stored))

    def _length(self, past: Var) -> Constant:
        return Constant(dimension_array(tensor_type(self._stores[past]).shape[0]))

    def _require_at_end(self, starts: Value, past: Var) -> None:
        emit, length = self._builder.emit, self._length(past)
        if (key := (starts, length.data.item())) not in self._checked:
            self._checked.add(key)
            gaps = emit(ew.absolute(emit(ew.subtract(starts, length))))
            worst = emit(reductions.reduce(gaps, combine="max", axes=(0,)))
            emit(bind_dim(self._zero, emit(movement.reshape(worst, shape=())), _RAGGED))

    def _rule(self, builder: BlockBuilder, binding: Binding) -> Value | None:
        node, emit = binding.node, builder.emit
        if isinstance(node, Call) and (past := self._appends.get(binding.var)):
            _, rows, *rest = node.args
            if node.op is caches.written_at:
                self._require_at_end(rest[0], past)
            elif rest:
                rows = emit(replace(node, args=(rows, *rest)))
            return self._view(past, self._append(past, rows))
        if isinstance(node, graph.Tuple):
            for past, rows in self._restarts.get(binding.var, ()):
                emit(bind_dim(self._zero, self._length(past), _NOT_EMPTY))
                self._append(past, rows)
            fields = enumerate(node.fields)
            kept = (_NOTHING if (binding.var, n) in self._dropped else x for n, x in fields)
            return emit(graph.Tuple(tuple(kept)))
        return emit(node) if isinstance(node, graph.If) else None  # its type may have changed
