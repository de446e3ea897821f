"""Evaluates at build time what depends on constants and shapes alone."""

from tilewright.ir import BlockBuilder, IRModule
from tilewright.ir.folding import fold
from tilewright.ir.graph import Binding, Tuple, TupleGetItem, Value
from tilewright.ir.traverse import rewrite


def fold_constants(module: IRModule) -> IRModule:
    return rewrite(module, _fold)


def _fold(builder: BlockBuilder, binding: Binding) -> Value | None:
    node = binding.node
    if isinstance(node, TupleGetItem) and isinstance(whole := builder.node_of(node.value), Tuple):
        return whole.fields[node.index]
    if results := fold(node):
        return results[0] if len(results) == 1 else builder.emit(Tuple(tuple(results)))
    return None
