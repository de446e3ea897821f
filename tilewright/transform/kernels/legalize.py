"""This pass turns each operator call into a `call_tir` of the operator's definition."""

from collections.abc import Sequence

from tilewright.ir import BlockBuilder, Constant, IRModule, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Expr, IndexValue, guard
from tilewright.ir.graph import Binding, Call, Operator, Value
from tilewright.ir.index import Dim
from tilewright.ir.infer import instantiate
from tilewright.ir.traverse import arguments, map_node, rewrite


def legalize(module: IRModule) -> IRModule:
    return rewrite(module, _legalize)


def _legalize(builder: BlockBuilder, binding: Binding) -> Value | None:
    def computed(value: Value) -> Value:
        return builder.emit_te(_dimensions, of=value) if _is_symbolic(value) else value

    node = map_node(binding.node, computed, lambda block: block)
    if isinstance(node, Call) and isinstance(node.op, Operator):
        func = instantiate(node.op.define, node.args, node.attrs)
        return builder.emit_kernel(func, node.args, node.op.name)
    return builder.emit(node) if any(map(_is_symbolic, arguments(binding.node))) else None


def _is_symbolic(value: Value) -> bool:
    return isinstance(value, Constant) and value.is_symbolic


def _dimensions(*, of: Constant) -> te.Tensor:
    """Return a tensor that holds free dimensions, computed once their sizes are known."""

    def pick(dims: Sequence[Dim], position: Dim) -> Expr:
        if len(dims) == 1:
            return IndexValue(dims[0])
        return te.select(guard(position - 1), pick(dims[1:], position - 1), IndexValue(dims[0]))

    shape = of.data.shape
    return te.compute(shape, lambda *i: pick(list(of.data.flat), ix.flatten(i, shape)), "dims")
