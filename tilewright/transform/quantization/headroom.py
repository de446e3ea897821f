"""This pass proves the headroom of byte weights, and states it in the kernels that read them.

A kernel's text then holds the bound, so its records and its code serve only weights that meet it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.base.target import Target
from tilewright.ir import Constant, IRModule, PrimFunc
from tilewright.ir.expr import Buffer, Const, Expr, Headroom, Load, Op
from tilewright.ir.graph import Call
from tilewright.ir.headroom import LARGEST_BYTE, byte_product, proven_words
from tilewright.ir.matrix import needs_headroom
from tilewright.ir.prim import Stage, rebind
from tilewright.ir.traverse import bindings


def state_headroom(module: IRModule, target: Target) -> IRModule:
    """Return fused kernels with the headroom that a target has a use for, which is often none."""
    if not needs_headroom(target):
        return module
    calls = defaultdict[str, list[Call]](list)
    for binding in bindings(module.main.body):
        if isinstance(binding.node, Call) and module.kernel(binding.node):
            calls[binding.node.attrs["func"].name].append(binding.node)
    functions = dict(module.functions)
    for name, each in calls.items():
        func = functions[name]
        assert isinstance(func, PrimFunc)
        if proven := _proven(func, each):
            inputs = tuple(proven.get(buffer, buffer) for buffer in func.inputs)
            stages = tuple(rebind(stage, proven) for stage in func.stages)
            functions[name] = replace(func, inputs=inputs, stages=stages)
    return module if functions == module.functions else replace(module, functions=functions)


def _proven(func: PrimFunc, calls: Sequence[Call]) -> dict[Buffer, Buffer]:
    """Map each buffer of weights that has headroom in all the calls to one that says so."""
    stages = {stage.buffer: stage for stage in func.stages if isinstance(stage, Stage)}
    products = [found for stage in stages.values() if (found := byte_product(stage))]
    top = max((_largest(product.left, stages) for product in products), default=0)
    proven = {}
    for _, load, dimension in products:
        given = [c.args[n] for c in calls for n, b in enumerate(func.inputs) if b is load.buffer]
        known = [w.data for w in given if isinstance(w, Constant)]
        words = min((proven_words(w, dimension, top) for w in known), default=0)
        if words and len(known) == len(given):
            proven[load.buffer] = replace(load.buffer, headroom=Headroom(dimension, words))
    return proven


def _largest(byte: Expr, stages: Mapping[Buffer, Stage]) -> int:
    """Return a bound on a byte, taken as unsigned. Only a stage of this kernel can lower it."""
    match byte:
        case Load(buffer) if buffer in stages:
            return _largest(stages[buffer].value, stages)
        case Op("min", (_, Const(top)), "uint8"):
            return int(top)
    return LARGEST_BYTE
