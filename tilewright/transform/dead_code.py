"""Removes the bindings and functions that the result of `main` does not need."""

from dataclasses import replace

from tilewright.ir import IRModule
from tilewright.ir.graph import Block, Call, Function, GlobalVar, Intrinsic, Value
from tilewright.ir.traverse import arguments, map_node


def remove_dead_code(module: IRModule) -> IRModule:
    live: set[Value] = set()
    wanted = ["main"]

    def prune(block: Block) -> Block:
        live.add(block.result)
        kept = []
        for binding in reversed(block.bindings):
            node = binding.node
            if binding.var in live or (isinstance(node, Call) and node.op is Intrinsic.BIND_DIM):
                live.update(arguments(node))
                kept.append(replace(binding, node=map_node(node, lambda value: value, prune)))
                if isinstance(node, Call):
                    callees = (node.op, node.attrs.get("func"))
                    wanted.extend(f.name for f in callees if isinstance(f, GlobalVar))
        return Block(tuple(reversed(kept)), block.result)

    functions = {}
    for name in wanted:
        if name not in functions:
            f = module.functions[name]
            functions[name] = replace(f, body=prune(f.body)) if isinstance(f, Function) else f
    return replace(module, functions=functions)
