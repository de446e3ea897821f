"""This pass gives cumulative sums and products a form in which every element is independent."""

from tilewright.ir import BlockBuilder, IRModule
from tilewright.ir.graph import Binding, Call, Value
from tilewright.ir.traverse import rewrite
from tilewright.ops import reductions


def scan_in_parallel(module: IRModule) -> IRModule:
    def in_blocks(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node:
            case Call(reductions.cumulative, args, attrs):
                return builder.emit(reductions.cumulative_in_blocks(*args, **attrs))
        return None

    return rewrite(module, in_blocks)
