"""This pass moves into a branch the operators that only it needs.

A quantiser puts the rounding of a merged decoder's encoded input before the `If`. Every step would
then compute it, and would need that input.
"""

from collections import Counter
from dataclasses import replace

from tilewright.ir import IRModule
from tilewright.ir.graph import Binding, Block, Call, If, Operator, TupleGetItem, Value
from tilewright.ir.traverse import arguments, count_uses


def sink_operators(module: IRModule) -> IRModule:
    body = module.main.body
    uses, done = count_uses(body), list[Binding]()
    for binding in body.bindings:
        if isinstance(node := binding.node, If):
            arms = (_with_own_operators(arm, done, uses) for arm in (node.then, node.otherwise))
            binding = replace(binding, node=If(node.condition, *arms))
        done.append(binding)
    main = replace(module.main, body=Block(tuple(done), body.result))
    return replace(module, functions={**module.functions, "main": main})


def _with_own_operators(arm: Block, earlier: list[Binding], uses: Counter[Value]) -> Block:
    """Return a branch that begins with the bindings that only it uses, which leave `earlier`."""
    inside, moved = count_uses(arm), list[Binding]()
    for binding in reversed(earlier):
        node = binding.node
        is_pure = (
            isinstance(node.op, Operator)
            if isinstance(node, Call)
            else isinstance(node, TupleGetItem)
        )
        if is_pure and 0 < inside[binding.var] == uses[binding.var]:
            moved.append(binding)
            inside.update(arguments(node))
    gone = set(moved)
    earlier[:] = (binding for binding in earlier if binding not in gone)
    return Block((*reversed(moved), *arm.bindings), arm.result)
