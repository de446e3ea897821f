"""This pass makes a graph write its caches in place, so that they leave its outputs.

A cache is stored with its growing axis outermost, so that appending is one copy to its end and
cutting it back only changes a length. The rest of the graph reads it through a transpose, which
fusion folds into the reader. A merged decoder takes the branch that suits the caches' length.

The state gains two tensors that users do not see. `lengths` is a cache of each item's own number
of rows. `sources` says which item of the shared caches each item of the batch reads.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule, Symbol, TensorType, Var, graph
from tilewright.ir import index as ix
from tilewright.ir.folding import dimension_array
from tilewright.ir.graph import Binding, Call, If, Tie, Value, append, bind_dim, fill, tensor_type
from tilewright.ir.index import Dim
from tilewright.ir.sizes import LIKELY, nearest
from tilewright.ir.traverse import replay
from tilewright.ir.types import is_float
from tilewright.ops import caches, movement
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import replaced
from tilewright.transform.graph.dead_code import remove_dead_code
from tilewright.transform.state.kinds import Kept, Merged, classified
from tilewright.transform.state.paths import Paths
from tilewright.transform.state.sinking import sink_operators

_NOTHING = Constant(np.zeros((), "bool"))  # takes the place of a cache among a branch's results
_NOT_EMPTY = "This branch starts the cache anew. For a new input, reset() the state first"
_MISPLACED = (
    "An item's new tokens must follow its own rows, of which state.lengths has the numbers. So its "
    "mask needs a 1 for each row and each new token, and only a first prompt may be padded. For a "
    "new input, reset() the state first"
)


def write_in_place(module: IRModule) -> IRModule:
    if not module.state:
        return module
    # A dead reader would keep a cache among the outputs.
    module = sink_operators(remove_dead_code(module))
    state, merged = classified(module, paths := Paths(module.main.body))
    for cache in (kept for kept in state if kept.tie.axis is not None):
        axis = cache.tie.batch_axis
        items = 1 if axis is None else tensor_type(cache.past).shape[axis]
        kinds = {"cached tokens": cache.length, "new tokens": cache.tie.new_rows, "batch": items}
        for kind, size in kinds.items():
            if isinstance(size, Symbol) and not size.likely:
                size.likely = nearest(LIKELY[kind], size)
    return _Rewriter(module, paths, state, merged).module()


class _Rewriter:
    def __init__(
        self, module: IRModule, paths: Paths, state: Sequence[Kept], merged: Merged | None
    ) -> None:
        self._module, self._builder, self._merged = module, BlockBuilder(module), merged
        self._ties = [replace(kept.tie, flag=merged.flag if merged else None) for kept in state]
        self._caches = {kept.past: kept for kept in state if kept.tie.axis is not None}
        self._shared = [kept for kept in state if kept.tie.first_shape is not None]
        self._stores = {past: self._stored(past) for past in self._caches}
        self._hidden: dict[str, Var] = {}
        self._appends: dict[Value, Var] = {}
        self._fills: dict[Value, list[Var]] = {}
        self._restarts: dict[Value, list[tuple[Var, Value]]] = {}
        self._dropped: set[tuple[Value, int]] = set()
        self._starts: dict[tuple[Value, Dim], Value] = {}
        self._zero = Symbol("checked", 0, 0)
        for kept in (*self._caches.values(), *self._shared):
            for path in kept.paths:
                self._dropped.update(path.fields)
                if kept.past not in self._caches:
                    if merged and path.branch is merged.first.result:
                        self._fills.setdefault(path.value, []).append(kept.past)
                elif paths.appended_axis(path, kept.past) is None:
                    self._restarts.setdefault(path.fields[-1][0], []).append(
                        (kept.past, path.value)
                    )
                else:
                    self._appends[path.value] = kept.past

    def module(self) -> IRModule:
        main, builder = self._module.main, self._builder
        with builder.function("main", (), main.device):
            views: dict[Value, Value] = {p: self._view(p, s) for p, s in self._stores.items()}
            self._count_masked_rows()
            sources = self._next_sources()
            fields = builder.fields(replay(builder, main.body, self._rule, views))
            named = enumerate(zip(main.output_names, fields, strict=True))
            outputs = dict(pair for n, pair in named if (main.body.result, n) not in self._dropped)
            builder.output([*(outputs | sources).values()], [*(outputs | sources)])
        module = builder.module()
        params = (*(self._stores.get(p, p) for p in main.params), *self._hidden.values())
        functions = {**module.functions, "main": replace(module.main, params=params)}
        return replace(module, functions=functions, state=tuple(self._ties))

    def _order(self, past: Var) -> tuple[int, ...]:
        axis = self._caches[past].tie.axis or 0
        return axis, *replaced(range(len(tensor_type(past).shape)), axis)

    def _stored(self, past: Var) -> Var:
        kind = tensor_type(past)
        return Var(past.name, replace(kind, shape=tuple(kind.shape[d] for d in self._order(past))))

    def _view(self, past: Var, store: Value) -> Value:
        order = tuple(map(int, np.argsort(self._order(past))))
        return self._builder.emit(movement.transpose(store, order=order))

    def _append(self, past: Var, rows: Value, *starts: Value) -> Value:
        stored = self._builder.emit(movement.transpose(rows, order=self._order(past)))
        return self._builder.emit(append(self._stores[past], stored, *starts))

    def _has_rows(self) -> Value:
        length = _number(next(iter(self._caches.values())).length)
        return self._builder.emit(ew.less(_number(0), length))

    def _add_hidden(self, tie: Tie, *shape: Dim) -> Var:
        if tie.input not in self._hidden:
            self._hidden[tie.input] = Var(tie.input, TensorType(shape, "int32"))
            self._ties.append(tie)
        return self._hidden[tie.input]

    def _lengths(self, cache: Kept, items: Dim) -> Var:
        axis = None if cache.tie.batch_axis is None else 1
        tie = Tie(f"lengths along {cache.length}", "", 0, cache.tie.new_rows, role="lengths")
        return self._add_hidden(replace(tie, batch_axis=axis), cache.length, items)

    def _count_masked_rows(self) -> None:
        """Take the items' lengths from an input of [batch, all tokens], if there is one."""
        cache = next(iter(self._caches.values()), None)
        if not cache or cache.tie.is_scattered or cache.tie.batch_axis is None:
            return
        items, count = tensor_type(cache.past).shape[cache.tie.batch_axis], cache.tie.new_rows
        wanted, params = (items, cache.length + count), self._module.main.params
        masks = (p for p in params if tensor_type(p).shape == wanted and "mask" in p.name.lower())
        if (mask := next(masks, None)) and not is_float(tensor_type(mask).dtype):
            rows = self._builder.emit(caches.lengths_in(mask, count=count))
            self._builder.emit(append(self._lengths(cache, items), rows))

    def _next_sources(self) -> dict[str, Value]:
        """Return the output of the table of sources. After a first run, each item is its own."""
        batched = (kept for kept in self._shared if kept.tie.batch_axis is not None)
        items = next((tensor_type(x.past).shape[x.tie.batch_axis or 0] for x in batched), 1)
        if items == 1:
            return {}
        name, emit = "sources of the items", self._builder.emit
        tie = Tie(name, name, is_set_once=True, batch_axis=0, role="sources")
        own = emit(ew.cast(emit(movement.arange(size=items)), dtype="int32"))
        return {name: emit(ew.where(self._has_rows(), self._add_hidden(tie, items), own))}

    def _checked_starts(self, lasts: Value, cache: Kept) -> Value:
        """Return where each item's new rows go, and record the lengths that they give it."""
        if (key := (lasts, cache.length)) not in self._starts:
            emit, count = self._builder.emit, cache.tie.new_rows
            lengths = self._lengths(cache, tensor_type(lasts).shape[0])
            starts = self._starts[key] = emit(caches.first_places(lasts, count=count))
            emit(bind_dim(self._zero, emit(caches.misplaced(starts, lengths)), _MISPLACED))
            emit(append(lengths, emit(caches.lengths_up_to(lasts, count=count))))
        return self._starts[key]

    def _filled(self, past: Var, value: Value) -> Value:
        for old, new in zip(tensor_type(past).shape, tensor_type(value).shape, strict=True):
            if (
                isinstance(old, Symbol)
                and not old.low <= ix.lower(new) <= ix.upper(new) <= old.high
            ):
                problem = f"The state's {old.name!r} would be outside {old.low}:{old.high}"
                size = Symbol("checked", old.low, old.high)
                self._builder.emit(bind_dim(size, _number(new), problem, [new]))
        return self._builder.emit(fill(past, value))

    def _rule(self, builder: BlockBuilder, binding: Binding) -> Value | None:
        node, emit = binding.node, builder.emit
        match node:
            case Call(op, (_, rows, *rest)) if past := self._appends.get(binding.var):
                if op is caches.written_at:
                    starts = self._checked_starts(rest[0], self._caches[past])
                    return self._view(past, self._append(past, rows, starts))
                rows = emit(replace(node, args=(rows, *rest))) if rest else rows
                return self._view(past, self._append(past, rows))
            case Call() if pasts := self._fills.get(binding.var):
                value: Value = emit(node)
                for past in pasts:
                    value = self._filled(past, value)
                return value
            case graph.Tuple(fields):
                restarts = self._restarts.get(binding.var, ())
                for length in dict.fromkeys(self._caches[past].length for past, _ in restarts):
                    emit(bind_dim(self._zero, _number(length), _NOT_EMPTY))
                for past, rows in restarts:
                    self._append(past, rows)
                pairs = enumerate(fields)
                kept = (_NOTHING if (binding.var, n) in self._dropped else x for n, x in pairs)
                return emit(graph.Tuple(tuple(kept)))
            case If(_, then, otherwise) if self._merged and binding.var is self._merged.var:
                arms = (then, otherwise) if self._merged.flag.is_later else (otherwise, then)
                return emit(If(self._has_rows(), *arms))
        return emit(node) if isinstance(node, If) else None  # its type may have changed


def _number(size: Dim) -> Constant:
    return Constant(dimension_array(size))
