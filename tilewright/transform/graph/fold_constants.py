"""This pass evaluates at build time what depends on constants and shapes alone."""

from dataclasses import replace

from tilewright.ir import BlockBuilder, IRModule
from tilewright.ir.folding import LARGEST_FOLD, fold
from tilewright.ir.graph import Binding, Call, Constant, Tuple, TupleGetItem, Value, Var
from tilewright.ir.traverse import rewrite
from tilewright.ops import linear

_WEIGHT_DEPTH = 4  # the longest chain of operators that is folded to make a large weight constant


def fold_constants(module: IRModule) -> IRModule:
    return rewrite(module, _fold)


def _fold(builder: BlockBuilder, binding: Binding) -> Value | None:
    node = binding.node
    if isinstance(node, TupleGetItem) and isinstance(whole := builder.node_of(node.value), Tuple):
        return whole.fields[node.index]
    if results := fold(node):
        return results[0] if len(results) == 1 else builder.emit(Tuple(tuple(results)))
    match node:
        case Call(linear.conv | linear.matmul, (x, Var() as made)):
            if weight := _weight(builder, made):
                return builder.emit(replace(node, args=(x, weight)))
    return None


def _weight(builder: BlockBuilder, value: Value, depth: int = _WEIGHT_DEPTH) -> Value | None:
    """Fold a weight that is too large for ordinary folding, since a product has to pack it."""
    node = builder.node_of(value)
    if not (depth and isinstance(node, Call)):
        return value if isinstance(value, Constant) else None
    args = [_weight(builder, arg, depth - 1) for arg in node.args]
    if None in args:
        return None
    results = fold(replace(node, args=tuple(filter(None, args))), LARGEST_FOLD)
    return results[0] if results else None
