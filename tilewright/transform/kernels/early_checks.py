"""This pass moves the checks of sizes in a network of long filters up past its kernels.

Layout and fusion stop at any node that is not a kernel. A signal that lived across a check would be
stored channels-first, and every filter that reads or writes it would have to transpose it. Other
networks are left as they are, since their kernels would change and lose their tuning records.
"""

from dataclasses import replace

from tilewright.ir import IRModule
from tilewright.ir.graph import Binding, Block, Call, Intrinsic
from tilewright.ir.prim import Stage
from tilewright.ir.slides import slides_of
from tilewright.ir.structure import contraction
from tilewright.ir.traverse import arguments, bindings, map_node


def check_sizes_early(module: IRModule) -> IRModule:
    def hoisted(block: Block) -> Block:
        done, run = list[Binding](), list[Binding]()
        for each in block.bindings:
            binding = replace(each, node=map_node(each.node, lambda value: value, hoisted))
            if module.kernel(node := binding.node):
                run.append(binding)
                continue
            needed = [earlier for earlier in run if earlier.var in arguments(node)]
            binds_size = isinstance(node, Call) and node.op is Intrinsic.BIND_DIM
            if not binds_size or any(arguments(earlier.node) for earlier in needed):
                needed = run
            done += [*needed, binding]
            moved = {earlier.var for earlier in needed}
            run = [earlier for earlier in run if earlier.var not in moved]
        return Block((*done, *run), block.result)

    funcs = filter(None, (module.kernel(each.node) for each in bindings(module.main.body)))
    if not any(isinstance(s, Stage) and _is_long_filter(s) for func in funcs for s in func.stages):
        return module
    main = replace(module.main, body=hoisted(module.main.body))
    return replace(module, functions={**module.functions, "main": main})


def _is_long_filter(stage: Stage) -> bool:
    slides = slides_of(stage, form) if (form := contraction(stage)) else []
    return len(slides) == 1 and slides[0].is_long
