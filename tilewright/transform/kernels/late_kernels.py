"""This pass moves each kernel of a model with a state down to where its result is first needed.

Fusion stops at any node that is not a kernel, such as an append. If such a node stood between a
view of a cache and the attention that reads the view, the view would become a copy.
"""

from collections.abc import Iterable
from dataclasses import replace

from tilewright.ir import IRModule
from tilewright.ir.graph import Binding, Block, Call, Intrinsic, Value
from tilewright.ir.traverse import count_uses, map_node


def readers_of_old_size(
    module: IRModule, binding: Binding, earlier: Iterable[Binding]
) -> list[Binding]:
    """Return the kernels that must stay above a binding, as they take a size that it replaces.

    A loop binds the sizes of its state again on each turn.
    """
    if not (isinstance(node := binding.node, Call) and node.op is Intrinsic.BIND_DIM):
        return []
    symbol = node.attrs["symbol"]
    return [b for b in earlier if (func := module.kernel(b.node)) and symbol in func.symbols]


def delay_kernels(module: IRModule) -> IRModule:
    def delayed(block: Block) -> Block:
        waiting = {binding.var: n for n, binding in enumerate(block.bindings)}
        order: list[int] = []
        for position, binding in enumerate(block.bindings):
            if module.kernel(binding.node):
                continue
            readers = readers_of_old_size(module, binding, block.bindings[:position])
            needed, stack = [], list[Value](each.var for each in (binding, *readers))
            while stack:
                if (n := waiting.pop(stack.pop(), None)) is not None:  # type: ignore[arg-type]
                    needed.append(n)
                    stack += count_uses(Block(block.bindings[n : n + 1], binding.var))
            order += sorted(needed)
        moved = (block.bindings[n] for n in (*order, *waiting.values()))
        nested = (replace(b, node=map_node(b.node, lambda value: value, delayed)) for b in moved)
        return Block(tuple(nested), block.result)

    if not module.state:
        return module
    main = replace(module.main, body=delayed(module.main.body))
    return replace(module, functions={**module.functions, "main": main})
