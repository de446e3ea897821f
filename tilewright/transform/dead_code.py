"""Removes the bindings and functions that the result of `main` does not need."""

from dataclasses import replace

from tilewright.ir import IRModule, Symbol
from tilewright.ir.graph import Block, Call, Function, GlobalVar, Intrinsic, Node, Value, While
from tilewright.ir.traverse import arguments, blocks, map_node


def _binds_sizes(node: Node) -> bool:
    """Shapes refer to symbols, and not to the nodes that give them their sizes."""
    if isinstance(node, Call):
        return node.op is Intrinsic.BIND_DIM
    counts_turns = isinstance(node, While) and isinstance(node.trips, Symbol)
    return counts_turns or any(
        _binds_sizes(b.node) for inner in blocks(node) for b in inner.bindings
    )


def _is_pin(node: Node) -> bool:
    """It holds for its argument, whoever reads it. Planning removes it."""
    return isinstance(node, Call) and node.op is Intrinsic.ON_DEVICE


def remove_dead_code(module: IRModule) -> IRModule:
    live: set[Value] = set()
    wanted = ["main"]

    def prune(block: Block) -> Block:
        live.add(block.result)
        kept = []
        for binding in reversed(block.bindings):
            node = binding.node
            if binding.var in live or _binds_sizes(node) or _is_pin(node):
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
