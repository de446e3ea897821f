"""Walks an FX graph, and gives each node that a result needs to its translation."""

import operator
import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from tilewright.errors import TilewrightError
from tilewright.frontend import custom, flow, ranks
from tilewright.frontend.emitter import NODE_REMEDY, Emitter, blaming
from tilewright.frontend.torch import (  # noqa: F401
    complexes,
    indexing,
    layers,
    quantized,
    recurrent,
    reducing,
    resampling,
    signals,
)
from tilewright.frontend.torch.arithmetic import SCALAR_FUNCTIONS
from tilewright.frontend.torch.assumptions import is_assertion
from tilewright.frontend.torch.node import TRANSLATIONS, Node, array_of, dtype_name
from tilewright.ir import Constant, Symbol
from tilewright.ir.graph import Value

# These say where and how a result is stored. Its type is read off the traced result.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def _cond(
    emit: Node, condition: Any, then: GraphModule, otherwise: GraphModule, operands: Sequence[Any]
) -> list[Value]:
    def arm(graph: GraphModule) -> Callable[[], list[Value]]:
        return lambda: as_tensors(emit, emit.subgraph(graph, operands))

    return flow.branch(emit, emit.tensor(condition, "bool"), arm(then), arm(otherwise))


def _while_loop(
    emit: Node, test: GraphModule, body: GraphModule, carried: Sequence[Any], others: Sequence[Any]
) -> list[Value]:
    def holds(_: Value, state: list[Value]) -> Value:
        return emit.tensor(emit.subgraph(test, [*state, *others])[0], "bool")

    def turn(_: Value, state: list[Value]) -> tuple[list[Value], list[Value]]:
        return as_tensors(emit, emit.subgraph(body, [*state, *others])), []

    return flow.loop(emit, as_tensors(emit, carried), holds, turn)[0]


def as_tensors(emit: Emitter, values: Sequence[Any]) -> list[Value]:
    return [value if isinstance(value, Value) else emit.number(value) for value in values]


def _item(emit: Node, results: Sequence[Any], index: int) -> Any:
    if index >= len(results):
        raise TilewrightError("This result is for training, and is not supported.")
    return results[index]


def _registered(emit: Node, *args: Any, **kwargs: Any) -> Value | list[Value]:
    """Translate a user's operator. Its definition gets tensors by position, the rest by name."""
    schema = emit.fx.target._schema
    defaults = {a.name: a.default_value for a in schema.arguments}
    given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    tensors = [a.name for a in schema.arguments if "Tensor" in str(a.type)]
    attrs = {name: value for name, value in given.items() if name not in tensors}
    results = custom.translate(
        emit, custom.TORCH[schema.name], *filter(None, map(given.get, tensors)), **attrs
    )
    return results if len(schema.returns) > 1 else results[0]


_OTHERS: dict[Any, Callable[..., Any]] = {
    **SCALAR_FUNCTIONS,
    operator.getitem: _item,
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
}


def _translation(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, torch._ops.OpOverload):
        return _OTHERS.get(target)
    if target._schema.name in custom.TORCH:
        return _registered
    return TRANSLATIONS.get(target._schema.name.removeprefix("aten::"))


def has_translation(target: Any) -> bool:
    return _translation(target) is not None


def _needed(graph: GraphModule) -> list[torch.fx.Node]:
    """Return the live nodes. Those that only assertions need come last, which helps fusion."""
    *computing, output = _ancestry(graph, lambda node: node.op == "output")
    return [*dict.fromkeys([*computing, *_ancestry(graph, is_assertion)]), output]


def _ancestry(graph: GraphModule, is_root: Callable[[torch.fx.Node], bool]) -> list[torch.fx.Node]:
    live: set[torch.fx.Node] = set()
    for node in reversed(graph.graph.nodes):
        if node in live or is_root(node):
            live.update([node, *node.all_input_nodes])
    return [node for node in graph.graph.nodes if node in live]


def _source_line(node: torch.fx.Node) -> str:
    """Return the innermost line of a node's stack trace that is not in PyTorch itself."""
    frames = re.findall(
        r'File "(.*)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or ""
    )
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    return "{}:{}: {}".format(*own[-1]) if own else f"the node {node.name!r}"


def survey(graph: GraphModule) -> None:
    """Raise an error that names every operator that is not supported, if there is one."""
    unknown: defaultdict[str, list[torch.fx.Node]] = defaultdict(list)
    for part in (m for m in graph.modules() if isinstance(m, GraphModule)):
        for node in _needed(part):
            if node.op.startswith("call") and not has_translation(node.target):
                unknown[str(node.target)].append(node)
    if unknown:
        lines = (
            f"  {op} ({len(at)}×), at {_source_line(at[0])}" for op, at in sorted(unknown.items())
        )
        raise TilewrightError(
            "\n".join(["The model has operators that are not supported:", *lines])
            + "\nWrite those lines another way, or define the operators with tw.register_op."
        )


def translate(
    emit: Emitter,
    graph: GraphModule,
    args: Sequence[Any],
    outside: Callable[[], Collection[Symbol]] | None = None,
) -> list[Any]:
    """Return the graph's results, which are tensors, sizes and plain values.

    For a subgraph, `outside` returns the run-time sizes that the enclosing graph knows too.
    """
    placeholders = (node for node in graph.graph.nodes if node.op == "placeholder")
    values = ChainMap(dict(zip(placeholders, args, strict=True)))
    origin, (*nodes, output) = emit.builder.origin, _needed(graph)
    reads, define = operator.attrgetter("all_input_nodes"), partial(_defined, emit, graph)
    ranks.Walk(emit, nodes, reads(output), reads, define, outside).run(values)
    emit.builder.origin = origin
    results = torch.fx.node.map_arg(output.args[0], values.__getitem__)
    return list(results) if isinstance(results, Sequence) else [results]


def _defined(
    emit: Emitter, graph: GraphModule, node: torch.fx.Node, values: ranks.Names
) -> dict[torch.fx.Node, Any]:
    if node.op == "get_attr":
        held = operator.attrgetter(node.target)(graph)
        return {node: Constant(array_of(held).copy()) if isinstance(held, torch.Tensor) else held}
    if node.op != "call_function":
        return {}
    given, named = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    emit.builder.origin = (node.name,)
    operator_name = getattr(node.target, "__name__", "").partition(".")[0]
    emit.builder.operators[node.name] = operator_name.strip("_")

    def outside() -> set[Symbol]:
        return ranks.symbols_of(map(values.get, node.all_input_nodes))

    own = Node(**vars(emit), fx=node, subgraph=partial(translate, emit, outside=outside))
    with blaming(f"{node.target}, at {_source_line(node)}", NODE_REMEDY):
        return {node: _call(own, given, named)}


def _call(emit: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = _translation(emit.fx.target)
    if function is None:
        raise TilewrightError("Tilewright has no kernel for it.")
    ignored = () if function is _registered else _PLACEMENT
    function = complexes.translate if complexes.involves_complex(emit.fx) else function
    result = function(emit, *args, **{k: v for k, v in kwargs.items() if k not in ignored})

    def typed(value: Any, traced: Any) -> Any:
        if isinstance(value, list):
            return list(map(typed, value, traced))
        return (
            emit.cast(value, dtype_name(traced.dtype))
            if isinstance(traced, torch.Tensor)
            else value
        )

    return typed(result, emit.fx.meta.get("val"))
