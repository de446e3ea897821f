"""This pass moves a kernel that updates a tensor below the other readers of the old value.

The old value is then no longer needed when the kernel runs, so it is updated in place.
"""

from dataclasses import replace
from itertools import groupby

from tilewright.ir import IRModule
from tilewright.ir.graph import Binding, Block, Value
from tilewright.ir.traverse import arguments, map_node


def delay_updates(module: IRModule) -> IRModule:
    def delayed(block: Block) -> Block:
        order: list[Binding] = []
        # Only kernels change places, since any other node may bind a size that they take.
        for _, group in groupby(block.bindings, lambda each: bool(module.kernel(each.node))):
            run = list(group)
            for binding in reversed(run.copy()):
                if (func := module.kernel(binding.node)) and func.is_opaque and func.reusable:
                    old = arguments(binding.node)[func.inputs.index(func.reusable)]
                    run = _after_readers(run, binding, old)
            order += run
        nested = (replace(b, node=map_node(b.node, lambda value: value, delayed)) for b in order)
        return Block(tuple(nested), block.result)

    main = replace(module.main, body=delayed(module.main.body))
    return replace(module, functions={**module.functions, "main": main})


def _after_readers(run: list[Binding], update: Binding, old: Value) -> list[Binding]:
    """Move an update, and what needs its result, below the last other reader of `old`."""
    start = end = run.index(update)
    moved: set[Value] = {update.var}
    for n in range(start + 1, len(run)):
        if not moved.isdisjoint(arguments(run[n].node)):
            moved.add(run[n].var)
        elif old in arguments(run[n].node):
            end = n + 1
    return [*run[:start], *sorted(run[start:end], key=lambda b: b.var in moved), *run[end:]]
