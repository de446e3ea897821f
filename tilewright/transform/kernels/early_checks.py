"""This pass moves the checks of sizes in a convolutional network up past its kernels.

Layout and fusion stop at any node that is not a kernel. An image that lived across a check would be
stored channels-first, and every convolution that reads or writes it would have to transpose it.
Other networks have no layout to lose, so their kernels stay as they are.
"""

from dataclasses import replace

from tilewright.ir import IRModule, PrimFunc, expr
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Block, Call, Intrinsic
from tilewright.ir.prim import Stage
from tilewright.ir.traverse import arguments, bindings, map_node
from tilewright.transform.kernels.late_kernels import readers_of_old_size

_LARGEST_SHAPE = 32  # a kernel that touches no more elements than this computes with sizes


def check_sizes_early(module: IRModule) -> IRModule:
    def is_small(binding: Binding) -> bool:
        func = module.kernel(binding.node)
        assert func is not None
        sizes = (ix.upper(ix.product(buffer.shape)) for buffer in (*func.inputs, *func.outputs))
        return max(sizes) <= _LARGEST_SHAPE

    def hoisted(block: Block) -> Block:
        done, run = list[Binding](), list[Binding]()
        for each in block.bindings:
            binding = replace(each, node=map_node(each.node, lambda value: value, hoisted))
            if module.kernel(node := binding.node):
                run.append(binding)
                continue
            binds_size = isinstance(node, Call) and node.op is Intrinsic.BIND_DIM
            can_move = binds_size and not readers_of_old_size(module, binding, run)
            if not (can_move and all(map(is_small, needed := _needed(binding, run)))):
                needed = run
            done += [*needed, binding]
            moved = {earlier.var for earlier in needed}
            run = [earlier for earlier in run if earlier.var not in moved]
        return Block((*done, *run), block.result)

    funcs = filter(None, (module.kernel(each.node) for each in bindings(module.main.body)))
    if not any(map(_sets_layout, funcs)):
        return module
    main = replace(module.main, body=hoisted(module.main.body))
    return replace(module, functions={**module.functions, "main": main})


def _needed(binding: Binding, run: list[Binding]) -> list[Binding]:
    """Return those of the earlier bindings that a binding depends on, in their order."""
    wanted = set(arguments(binding.node))
    for earlier in reversed(run):
        if earlier.var in wanted:
            wanted.update(arguments(earlier.node))
    return [earlier for earlier in run if earlier.var in wanted]


def _sets_layout(func: PrimFunc) -> bool:
    """Return whether a kernel sums in one order and returns another, as a convolution does."""
    *earlier, last = func.stages
    sums = any(isinstance(stage, Stage) and stage.reduction is not None for stage in earlier)
    is_copy = isinstance(last, Stage) and isinstance(last.value, expr.Load)
    return sums and is_copy
