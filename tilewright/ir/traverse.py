"""Passes share these walks over the graph. Only control flow recurses."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.ir import graph
from tilewright.ir.builder import BlockBuilder
from tilewright.ir.graph import Binding, Block, Function, GlobalVar, IRModule, Node, Value, Var
from tilewright.ir.types import ANY_DEVICE, VirtualDevice


def arguments(node: Node) -> tuple[Value, ...]:
    match node:
        case graph.Call(_, values) | graph.Tuple(values):
            return values
        case graph.TupleGetItem(value) | graph.If(value) | graph.While(_, value):
            return (value,)


def blocks(node: Node) -> tuple[Block, ...]:
    if isinstance(node, graph.If):
        return node.then, node.otherwise
    return (node.condition, node.body) if isinstance(node, graph.While) else ()


def map_node(node: Node, value: Callable[[Value], Value], block: Callable[[Block], Block]) -> Node:
    match node:
        case graph.Call():
            return replace(node, args=tuple(map(value, node.args)))
        case graph.Tuple():
            return graph.Tuple(tuple(map(value, node.fields)))
        case graph.TupleGetItem():
            return graph.TupleGetItem(value(node.value), node.index)
        case graph.If():
            return graph.If(value(node.condition), block(node.then), block(node.otherwise))
        case graph.While():
            initial, condition = value(node.initial), block(node.condition)
            return graph.While(node.state, initial, condition, block(node.body), node.trips)


def bindings(block: Block) -> Iterator[Binding]:
    """Yield every binding, nested ones too, in the order of execution."""
    for binding in block.bindings:
        for inner in blocks(binding.node):
            yield from bindings(inner)
        yield binding


def placed(function: Function) -> Iterator[tuple[Binding, VirtualDevice]]:
    """Yield every binding with the device that its scope gives it, which may be partly open.

    The device comes from the binding's type, else from an `on_device` of its variable, else from
    the enclosing `If`, `While` or function.
    """
    calls = (b.node for b in bindings(function.body) if isinstance(b.node, graph.Call))
    pins = {c.args[0]: c.attrs["device"] for c in calls if c.op is graph.Intrinsic.ON_DEVICE}

    def visit(block: Block, scope: VirtualDevice) -> Iterator[tuple[Binding, VirtualDevice]]:
        for binding in block.bindings:
            device = binding.var.type.device.filled(pins.get(binding.var, ANY_DEVICE)).filled(scope)
            for inner in blocks(binding.node):
                yield from visit(inner, device)
            yield binding, device

    return visit(function.body, function.device)


def device_map(module: IRModule) -> dict[Var | GlobalVar, VirtualDevice]:
    """Return the device of every variable, and of each graph function's result."""
    devices: dict[Var | GlobalVar, VirtualDevice] = {}
    functions = graph_functions(module)
    for name, function in functions.items():
        devices[GlobalVar(name)] = function.body.result.type.device.filled(function.device)
    for function in functions.values():
        devices |= {p: p.type.device.filled(function.device) for p in function.params}
        for binding, device in placed(function):
            match binding.node:
                case graph.While(state):
                    devices[state] = state.type.device.filled(device)
                case graph.Call(GlobalVar() as callee):
                    device = binding.var.type.device.filled(devices[callee]).filled(device)
            devices[binding.var] = device
    return devices


def count_uses(block: Block) -> Counter[Value]:
    uses = Counter([block.result])
    for binding in bindings(block):
        uses.update(arguments(binding.node))
        uses.update(inner.result for inner in blocks(binding.node))
    return uses


def graph_functions(module: IRModule) -> dict[str, Function]:
    return {name: f for name, f in module.functions.items() if isinstance(f, Function)}


def module_uses(module: IRModule) -> Counter[Value]:
    return sum((count_uses(f.body) for f in graph_functions(module).values()), Counter())


Rule = Callable[[BlockBuilder, Binding], Value | None]


def replay(builder: BlockBuilder, block: Block, rule: Rule, values: dict[Value, Value]) -> Value:
    """Emit a block again, with `values` standing in for its variables, and return its result."""

    def current(value: Value) -> Value:
        return values.get(value, value)

    def nested(inner: Block) -> Block:
        return builder.block(lambda: replay(builder, inner, rule, values))

    for binding in block.bindings:
        node = map_node(binding.node, current, nested)
        builder.origin, builder.device = binding.origin, binding.var.type.device
        replacement = rule(builder, Binding(binding.var, node, binding.origin))
        if replacement is None:
            builder.bind(binding.var, node)
        else:
            values[binding.var] = replacement
    builder.device = ANY_DEVICE
    return current(block.result)


def rewrite(module: IRModule, rule: Rule) -> IRModule:
    """Offer each binding to `rule`, which returns a value to take its place, or None to keep it.

    What the rule emits goes on that binding's device, which it finds in `builder.device`.
    """
    builder = BlockBuilder(module)
    for name, function in graph_functions(module).items():
        with builder.function(name, function.params, function.device):
            builder.output(replay(builder, function.body, rule, {}), function.output_names)
    return builder.module()
