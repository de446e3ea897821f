"""A call is folded by evaluating its operator's own definition, so folding and kernels agree."""

import math

import numpy as np

from tilewright.ir import index as ix
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.ir.expr import Op, Reduce
from tilewright.ir.graph import Call, Constant, Node, Operator
from tilewright.ir.infer import instantiate
from tilewright.ir.prim import Opaque

# A broadcast of more elements than this is cheaper to compute in a kernel than to store.
_LARGEST_EXPANSION = 1 << 20
LARGEST_FOLD = 1 << 28  # a result of more elements is folded only if an argument is as large
_LARGEST_SCRIPTED = 1 << 12  # elements; the evaluator is slow on opaque stages


def dimension_array(dims: object) -> np.ndarray:
    """Return an int64 array, or an array of objects if any of the dimensions is symbolic."""
    array = np.array(dims, dtype=object)
    return array if any(isinstance(d, ix.Index) for d in array.flat) else array.astype(np.int64)


def fold(node: Node, expansion: int = _LARGEST_EXPANSION) -> list[Constant] | None:
    """Return the results of a node, if they can be known at build time."""
    if not (isinstance(node, Call) and isinstance(node.op, Operator)):
        return None
    args = [arg for arg in node.args if isinstance(arg, Constant)]
    if len(args) < len(node.args):
        return None
    func = instantiate(node.op.define, args, node.attrs)
    if func.symbols:
        return None
    size = max(math.prod(ix.concrete(b.shape, {})) for stage in func.stages for b in stage.writes)
    given = [0, *(arg.data.size for arg in args)]
    if size > max(expansion, min(2 * sum(given), LARGEST_FOLD), *given):
        return None
    is_scripted = any(isinstance(stage, Opaque) for stage in func.stages)
    largest = max(*given, *(math.prod(ix.concrete(b.shape, {})) for b in func.outputs))
    if is_scripted and (largest > _LARGEST_SCRIPTED or any(a.is_symbolic for a in args)):
        return None
    try:
        results = evaluate_prim_func(func, [arg.data for arg in args])
    except (TypeError, AttributeError):
        if any(arg.is_symbolic for arg in args):  # such as the square root of a free dimension
            return None
        raise
    unsure = any(isinstance(e, Op | Reduce) and e.dtype != "int64" for e in func.nodes)
    pairs = zip(results, func.outputs, strict=True)
    if any(r.dtype == object and b.dtype != "int64" for r, b in pairs):
        return None
    if unsure and any(arg.is_symbolic for arg in args) and not _settled(node, args):
        return None
    return [Constant(dimension_array(r) if r.dtype == object else r) for r in results]


def _settled(call: Call, args: list[Constant]) -> bool:
    """Return whether a call is an `equal` of dimensions whose answer is the same at all sizes."""
    if not (isinstance(call.op, Operator) and call.op.name == "equal"):
        return False
    gaps = np.ravel(args[0].data - args[1].data)
    return all(gap == 0 or ix.lower(gap) > 0 or ix.upper(gap) < 0 for gap in gaps)
