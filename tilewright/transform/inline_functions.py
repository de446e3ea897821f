"""Replaces each call of a graph function by its body, so that fusion sees across the call."""

from tilewright.ir import BlockBuilder, IRModule, Var
from tilewright.ir.graph import Binding, Call, GlobalVar, Value
from tilewright.ir.traverse import graph_functions, replay, rewrite


def inline_functions(module: IRModule) -> IRModule:
    functions = graph_functions(module)

    def inline(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node:
            case Call(GlobalVar(name), args):
                callee = functions[name]
                values: dict[Value, Value] = dict(zip(callee.params, args, strict=True))
                return replay(builder, callee.body, copy, values)
        return None

    def copy(builder: BlockBuilder, binding: Binding) -> Value:
        # A body may be inlined twice, so each copy needs variables of its own.
        fresh = Var(binding.var.name, binding.var.type)
        return inline(builder, binding) or builder.bind(fresh, binding.node)

    return rewrite(module, inline)
