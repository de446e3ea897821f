"""The walks over the graph that passes share. Only control flow recurses."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.ir.builder import BlockBuilder
from tilewright.ir.graph import (
    Binding,
    Block,
    Call,
    Function,
    If,
    IRModule,
    Node,
    Tuple,
    TupleGetItem,
    Value,
    While,
)
from tilewright.ir.types import ANY_DEVICE, TensorType, VirtualDevice


def arguments(node: Node) -> tuple[Value, ...]:
    match node:
        case Call(_, values) | Tuple(values):
            return values
        case TupleGetItem(value) | If(value) | While(_, value):
            return (value,)


def blocks(node: Node) -> tuple[Block, ...]:
    if isinstance(node, If):
        return node.then, node.otherwise
    return (node.condition, node.body) if isinstance(node, While) else ()


def map_node(node: Node, value: Callable[[Value], Value], block: Callable[[Block], Block]) -> Node:
    match node:
        case Call():
            return replace(node, args=tuple(map(value, node.args)))
        case Tuple():
            return Tuple(tuple(map(value, node.fields)))
        case TupleGetItem():
            return TupleGetItem(value(node.value), node.index)
        case If():
            return If(value(node.condition), block(node.then), block(node.otherwise))
        case While():
            initial, condition = value(node.initial), block(node.condition)
            return While(node.state, initial, condition, block(node.body), node.trips)


def bindings(block: Block) -> Iterator[Binding]:
    """Every binding, nested ones too, in the order of execution."""
    for binding in block.bindings:
        for inner in blocks(binding.node):
            yield from bindings(inner)
        yield binding


def placed(function: Function) -> Iterator[tuple[Binding, VirtualDevice]]:
    """Every binding with its device: its own if it has one, else that of the enclosing scope."""

    def visit(block: Block, scope: VirtualDevice) -> Iterator[tuple[Binding, VirtualDevice]]:
        for binding in block.bindings:
            kind = binding.var.type
            own = kind.device if isinstance(kind, TensorType) else ANY_DEVICE
            device = scope if own == ANY_DEVICE else own
            for inner in blocks(binding.node):
                yield from visit(inner, device)
            yield binding, device

    return visit(function.body, function.device)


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
        builder.origin = binding.origin
        replacement = rule(builder, Binding(binding.var, node, binding.origin))
        if replacement is None:
            builder.bind(binding.var, node)
        else:
            values[binding.var] = replacement
    return current(block.result)


def rewrite(module: IRModule, rule: Rule) -> IRModule:
    """Offer each binding to `rule`, which returns a value to take its place, or None to keep it."""
    builder = BlockBuilder(module)
    for name, function in graph_functions(module).items():
        with builder.function(name, function.params, function.device):
            builder.output(replay(builder, function.body, rule, {}), function.output_names)
    return builder.module()
