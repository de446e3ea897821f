"""This pass moves the slices and masks of an `If`'s results into both of its branches.

The analysis of demand takes one block at a time, and a merged decoder has all its layers in two
branches.
"""

from dataclasses import replace

from tilewright.ir import Constant, IRModule, PrimFunc, Var
from tilewright.ir import index as ix
from tilewright.ir.expr import Op
from tilewright.ir.graph import Binding, Block, If, Tuple, TupleGetItem, Value
from tilewright.ir.prim import Stage
from tilewright.ir.traverse import arguments, count_uses, map_node
from tilewright.ir.types import ANY_DEVICE, TupleType


def sink_into_branches(module: IRModule) -> IRModule:
    main, uses = module.main, count_uses(module.main.body)
    done: dict[Value, Binding] = {}
    last: Binding | None = None  # the last `If`, unless a size may have been bound since
    for binding in main.body.bindings:
        node, func = binding.node, module.kernel(binding.node)
        done[binding.var] = binding
        if not (func or isinstance(node, TupleGetItem)):
            is_plain = isinstance(node, If) and binding.var.type.device == ANY_DEVICE
            last = binding if is_plain else None
        own = [x for x in arguments(node) if not (isinstance(x, Constant) or x in main.params)]
        if not (last and func and len(own) == 1 and uses[own[0]] == 1 and _drops_elements(func)):
            continue
        field = done[own[0]].node
        if not (isinstance(field, TupleGetItem) and field.value is last.var):
            continue
        users = [x for x in main.body.bindings if last.var in arguments(x.node)]
        if [getattr(x.node, "index", field.index) for x in users].count(field.index) == 1:
            old = done[last.var].node
            assert isinstance(old, If)
            arms = [
                _with_call(arm, field.index, binding, own[0]) for arm in (old.then, old.otherwise)
            ]
            if arms[0] and arms[1]:
                done[last.var] = replace(last, node=If(old.condition, arms[0], arms[1]))
                done[binding.var] = replace(binding, node=field)
                del done[own[0]]
    return _retyped(module, list(done.values()))


def _drops_elements(func: PrimFunc) -> bool:
    """Return whether a kernel is a map that slices or masks its input."""
    is_map = all(isinstance(stage, Stage) and not stage.reduce_axes for stage in func.stages)
    if not is_map or len(func.outputs) > 1 or not func.inputs:
        return False
    result, *inputs = (ix.upper(ix.product(b.shape)) for b in (*func.outputs, *func.inputs))
    return result < max(inputs) or any(isinstance(e, Op) and e.name == "select" for e in func.nodes)


def _with_call(arm: Block, index: int, call: Binding, operand: Value) -> Block | None:
    """Return a branch in which one of the results passes through a kernel."""
    if not arm.bindings or arm.bindings[-1].var is not arm.result:
        return None
    *body, last = arm.bindings
    if not isinstance(last.node, Tuple):
        return None
    fields = list(last.node.fields)
    node = map_node(call.node, lambda x: fields[index] if x is operand else x, lambda block: block)
    fields[index] = made = Var("v", call.var.type)
    result = Var("v", TupleType(tuple(field.type for field in fields)))
    added = Binding(made, node, call.origin), Binding(result, Tuple(tuple(fields)))
    return Block((*body, *added), result)


def _retyped(module: IRModule, bindings: list[Binding]) -> IRModule:
    """Give each changed `If` a variable of its new type."""
    new: dict[Value, Value] = {}
    for n, binding in enumerate(bindings):
        node, var = binding.node, binding.var
        if isinstance(node, TupleGetItem):
            node = replace(node, value=new.get(node.value, node.value))
        elif isinstance(node, If) and node.then.result.type != var.type:
            var = new[binding.var] = Var(var.name, node.then.result.type)
        bindings[n] = Binding(var, node, binding.origin)
    main = replace(module.main, body=Block(tuple(bindings), module.main.body.result))
    return replace(module, functions={**module.functions, "main": main})
