"""This pass spells repeated small changes to a large tensor so that a CPU makes them in place.

As maps, they would each write the whole tensor. As opaque stages they start from a copy of it,
which is skipped where the old value is no longer needed.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule, Symbol
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Call, Intrinsic, Node, Parameter, Value, While, tensor_type
from tilewright.ir.index import Dim, Shape
from tilewright.ir.traverse import bindings, graph_functions, rewrite
from tilewright.ops import movement, scattering
from tilewright.ops.shapes import axis_number

_SMALL_SHARE = 8  # a slice is written in place if the tensor is at least so many times as large


def update_in_place(module: IRModule) -> IRModule:
    return _write_slices(_grow_states(module))


def _shape(value: Value) -> Shape:
    return tensor_type(value).shape


def _grow_states(module: IRModule) -> IRModule:
    """Let a tensor that grows in a loop keep its memory, when it is joined and when renamed."""
    every = (b for function in graph_functions(module).values() for b in bindings(function.body))
    in_loops = [b for x in every if isinstance(x.node, While) for b in bindings(x.node.body)]
    turning = {binding.var for binding in in_loops}
    calls = (binding.node for binding in in_loops if isinstance(binding.node, Call))
    changing = {call.attrs["symbol"] for call in calls if call.op is Intrinsic.BIND_DIM}
    named: dict[Symbol, Dim] = {}  # by the bindings just before the present one

    def rule(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node if binding.var in turning else None:
            case Call(Intrinsic.BIND_DIM, (Constant(size),), {"symbol": symbol}):
                for stale in [name for name, n in named.items() if symbol in ix.leaves(n)]:
                    del named[stale]
                named[symbol] = size.item()
                return None
            case Call(movement.window, (x,), attrs):
                if _only_renames(_shape(x), attrs, named):
                    return _continued(builder, [x], attrs["shape"])
                return None
            case Call(movement.concat, parts, {"axis": axis}):
                named.clear()
                first, d = _shape(parts[0]), axis_number(axis, len(_shape(parts[0])))
                if ix.product(first[:d]) == 1 and not changing.isdisjoint(ix.leaves(first[d])):
                    return _continued(builder, parts, _shape(binding.var))
        named.clear()
        return None

    return rewrite(module, rule) if changing else module


def _only_renames(
    old: Shape, window: Mapping[str, Sequence[Dim]], named: Mapping[Symbol, Dim]
) -> bool:
    """Return whether a window takes a whole tensor, and only gives its sizes other names."""
    sizes = zip(old, window["shape"], strict=True)
    is_whole = all(a in (b, ix.substitute(b, named)) for a, b in sizes)
    return is_whole and set(window["starts"]) == {0} and set(window["steps"]) == {1}


def _continued(builder: BlockBuilder, parts: Sequence[Value], shape: Sequence[Dim]) -> Value:
    joined = builder.emit(scattering.continued(*parts, size=ix.product(shape)))
    return builder.emit(movement.reshape(joined, shape=tuple(shape)))


def _write_slices(module: IRModule) -> IRModule:
    """Turn each replacement of a small slice into a scatter, if another came before it."""
    nodes: dict[Value, Node] = {}
    updated: set[Value] = set()

    def rule(builder: BlockBuilder, binding: Binding) -> Value | None:
        nodes[binding.var] = binding.node
        if not (found := _replacement(binding, nodes)):
            return None
        whole, part, axis, start = found
        if whole not in updated:
            updated.add(binding.var)
            return None
        # The places are data, so that one kernel serves the whole chain.
        places = Parameter(start + np.arange(ix.upper(_shape(part)[axis]))[:, None])
        updated.add(result := builder.emit(scattering.scatter_nd(whole, places, part, axis=axis)))
        return result

    return rewrite(module, rule)


def _replacement(
    binding: Binding, nodes: Mapping[Value, Node]
) -> tuple[Value, Value, int, int] | None:
    """Recognise a tensor with a small slice replaced. Return both, the axis and the start."""
    if not (isinstance(node := binding.node, Call) and node.op is movement.concat):
        return None
    shape = _shape(binding.var)
    d, start = axis_number(node.attrs["axis"], len(shape)), 0
    kept: set[Value] = set()
    new: list[tuple[Value, int, int]] = []
    for part in node.args:
        if not isinstance(size := _shape(part)[d], int):
            return None
        match nodes.get(part):
            case Call(movement.slice_, (x,), at) if _shape(x) == shape and (
                (at["axis"] % len(shape), at["start"], at.get("step", 1)) == (d, start, 1)
            ):
                kept.add(x)
            case _ if size:
                new.append((part, start, size))
        start += size
    if len(kept) != 1 or len(new) != 1 or new[0][2] * _SMALL_SHARE > start:
        return None
    return kept.pop(), new[0][0], d, new[0][1]
