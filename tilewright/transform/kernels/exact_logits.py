"""This pass keeps Winograd and Strassen out of the product that makes a softmax's logits.

A softmax turns an absolute error into a relative one, so the error budget does not hold after
a softmax. Large logits that tie by the definition must tie in the build too.
"""

from dataclasses import replace

from tilewright.ir import IRModule, PrimFunc
from tilewright.ir.expr import Op, Reduce
from tilewright.ir.graph import Call, Value
from tilewright.ir.prim import Stage
from tilewright.ir.structure import contraction
from tilewright.ir.traverse import arguments, bindings


def keep_logits_exact(module: IRModule) -> IRModule:
    functions, logits = dict(module.functions), set[Value]()
    for binding in reversed(list(bindings(module.main.body))):
        node, func = binding.node, module.kernel(binding.node)
        stages = (stage for stage in func.stages if isinstance(stage, Stage)) if func else ()
        products = list(filter(None, map(contraction, stages)))
        if not products:
            if binding.var in logits or (func and _has_softmax(func)):
                logits.update(arguments(node))
        elif binding.var in logits and any(product.has_weights for product in products):
            assert func and isinstance(node, Call)
            functions[node.attrs["func"].name] = replace(func, exact=True)
    return replace(module, functions=functions)


def _has_softmax(func: PrimFunc) -> bool:
    """Return whether a kernel takes a maximum and an exponential, as any form of softmax does."""
    peaks = any(isinstance(e, Reduce) and e.combine in ("peak", "max") for e in func.nodes)
    return peaks and any(isinstance(e, Op) and e.name in ("exp", "decay") for e in func.nodes)
