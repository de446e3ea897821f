"""This pass replaces each call of a graph function by its body, so fusion sees across calls."""

from tilewright.ir import BlockBuilder, IRModule, Var, device_copy
from tilewright.ir.graph import Binding, Call, GlobalVar, Value
from tilewright.ir.traverse import device_map, graph_functions, replay, rewrite
from tilewright.ir.types import ANY_DEVICE, TensorType, VirtualDevice, located


def inline_functions(module: IRModule) -> IRModule:
    functions = graph_functions(module)
    devices = device_map(module) if len(functions) > 1 else {}

    def inline(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node:
            case Call(GlobalVar(name), args):
                callee = functions[name]
                values: dict[Value, Value] = {
                    param: _moved(builder, arg, param.type.device)
                    for param, arg in zip(callee.params, args, strict=True)
                }
                return replay(builder, callee.body, copy, values)
        return None

    def copy(builder: BlockBuilder, binding: Binding) -> Value:
        # A body may be inlined twice, so each copy needs variables of its own.
        fresh = Var(binding.var.name, located(binding.var.type, devices[binding.var]))
        return inline(builder, binding) or builder.bind(fresh, binding.node)

    return rewrite(module, inline)


def _moved(builder: BlockBuilder, value: Value, device: VirtualDevice) -> Value:
    """Copy an argument to the device that its parameter is pinned to, if there is one."""
    pinned = device != ANY_DEVICE and isinstance(value.type, TensorType)
    return builder.emit(device_copy(value, device)) if pinned else value
