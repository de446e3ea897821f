"""This pass removes the bindings and functions that the result of `main` does not need."""

from dataclasses import replace

from tilewright.ir import IRModule, Symbol
from tilewright.ir.graph import Block, Call, Function, GlobalVar, Intrinsic, Node, Value, While
from tilewright.ir.traverse import arguments, blocks, map_node


def _has_effects(node: Node) -> bool:
    """Return whether a node binds a symbol or writes a cache, and so is needed even if unused."""
    if isinstance(node, Call):
        return node.op in (Intrinsic.BIND_DIM, Intrinsic.APPEND, Intrinsic.FILL)
    binds_trips = isinstance(node, While) and isinstance(node.trips, Symbol)
    nested = (binding.node for inner in blocks(node) for binding in inner.bindings)
    return binds_trips or any(map(_has_effects, nested))


def remove_dead_code(module: IRModule) -> IRModule:
    live: set[Value] = set()
    wanted = ["main"]

    def prune(block: Block) -> Block:
        live.add(block.result)
        kept = []
        for binding in reversed(block.bindings):
            node = binding.node
            # An `on_device` constrains its argument even if its own result is unused.
            is_pin = isinstance(node, Call) and node.op is Intrinsic.ON_DEVICE
            if binding.var in live or _has_effects(node) or is_pin:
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
