"""Cuts a functional ATen graph into segments that we build, and nodes that PyTorch runs."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from tilewright.errors import TilewrightError
from tilewright.frontend.torch.assumptions import is_assertion
from tilewright.frontend.torch.importer import decompositions
from tilewright.frontend.torch.translator import has_translation
from tilewright.torch_backend.builds import Builder
from tilewright.torch_backend.results import NUMBERS
from tilewright.torch_backend.segments import Segment
from tilewright.torch_backend.symbols import Symbols

_aten = torch.ops.aten
# These only restate what Dynamo's guards or an assertion check.
_ASSUMPTIONS = {
    _aten._assert_tensor_metadata.default,
    _aten.sym_constrain_range.default,
    _aten.sym_constrain_range_for_size.default,
}


class Roles(NamedTuple):
    """Says what some of a graph's nodes are."""

    sizes: Sequence[Node]  # the inputs that give the symbols' values
    weights: Mapping[Node, bool]  # whether each may be packed
    updates: Mapping[Node, Node]  # the input that each of some results is written back to


def partitioned(
    module: GraphModule, roles: Roles, symbols: Symbols, builder: Builder
) -> tuple[GraphModule, dict[str, str]]:
    """Return an equal module that calls our segments, and a reason for each part that is eager."""
    segment = partial(Segment, symbols, builder)
    graph = module.graph
    graph.eliminate_dead_code(lambda node: node.is_impure() and node.target not in _ASSUMPTIONS)
    eager = {node for node in _calls(graph) if is_assertion(node)}
    for result in aliased_results(graph):
        graph.output_node().replace_input_with(result, _eager_view(result, eager, roles.updates))
    try:
        return _program(module, eager, roles, segment), {}
    except TilewrightError as error:
        obstacle = {"A part of a graph": str(error)}
        lacking = _lacking(module, [node for node in _calls(graph) if node not in eager], segment)
    eager |= lacking.keys()
    for node in lacking:
        eager.update(user for user in node.users if user.target is operator.getitem)
    for node in lacking:
        for source in node.all_input_nodes:
            node.replace_input_with(source, _eager_view(source, eager, {}))
    graph.eliminate_dead_code()
    names = {f"The operator {_name(node)}": why for node, why in lacking.items() if why}
    return _program(module, eager, roles, segment), names or obstacle


def aliased_results(graph: Graph) -> list[Node]:
    """Return the results that share memory with an input or with another result."""
    results = graph.output_node().all_input_nodes
    owners = Counter(map(_storage, {*results, *graph.find_nodes(op="placeholder")}))
    return [
        node
        for node in results
        if _storage(node) and (node.op == "placeholder" or owners[_storage(node)] > 1)
    ]


def _calls(graph: Graph) -> list[Node]:
    """Return the calls, but for the arithmetic on the inputs' sizes."""
    early = _arithmetic(graph)
    return [node for node in graph.nodes if node.op == "call_function" and node not in early]


def _arithmetic(graph: Graph) -> dict[Node, None]:
    """Return the numbers that follow from the inputs' sizes. Python computes those first."""
    found: dict[Node, None] = {}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        is_early = all(x.op == "placeholder" or x in found for x in node.all_input_nodes)
        if is_early and isinstance(value := node.meta.get("val"), NUMBERS) and _can_pass(value):
            found[node] = None
    return found


def _can_pass(x: Any) -> bool:
    """Return whether a segment can take a value from a neighbour, or give it to one."""
    if isinstance(x, torch.Tensor) and x.layout != torch.strided:
        return True  # the segment says why not
    return isinstance(x, (torch.Tensor, *NUMBERS)) and not has_free_unbacked_symbols(x)


def _name(node: Node) -> str:
    """Return the operator's name without its overload, looking inside AOTAutograd's wrappers."""
    operators = [x for x in (node.target, *node.args) if isinstance(x, torch._ops.OpOverload)]
    return str(operators[0].overloadpacket if operators else node.target.__name__)


def _storage(node: Any) -> int | None:
    """Return what identifies the memory of a node's result, or of the first of several."""
    values = pytree.tree_leaves(node.meta.get("val")) if isinstance(node, Node) else []
    first = values[0] if values else None
    is_dense = isinstance(first, torch.Tensor) and first.layout == torch.strided
    return first.untyped_storage()._cdata if is_dense and first is not None else None


def _eager_view(node: Node, eager: set[Node], updates: Mapping[Node, Node]) -> Node:
    """If the node is a view, return a copy of it that PyTorch runs, so that it stays a view.

    A view of an argument's new contents becomes one of that argument, whose offset it needs.
    """
    chain = []
    while node.op == "call_function" and node not in eager and node.args and _storage(node):
        if _storage(node) != _storage(node.args[0]):
            break
        chain.append(node)
        node = node.args[0]
    node = updates.get(node, node) if chain else node
    for view in reversed(chain):
        with view.graph.inserting_after(view):
            copy = view.graph.node_copy(view)
        copy.update_arg(0, node)
        eager.add(node := copy)
    return node


def _lacking(
    module: GraphModule, nodes: Sequence[Node], segment: Callable[..., Segment]
) -> dict[Node, str]:
    """Return the nodes that cannot be built alone, with the reasons.

    The reason is empty where only sizes from data, or values of other kinds, are in the way.
    """
    reasons: dict[str, str | None] = {}
    lacking = {}
    for node in (node for node in nodes if node.target is not operator.getitem):
        examples = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val", x))
        given = [x.meta.get("val") for x in node.all_input_nodes if x.op != "get_attr"]
        values = [x for x in pytree.tree_leaves([given, node.meta.get("val")]) if x is not None]
        if not all(map(_can_pass, values)):
            is_known = has_translation(node.target) or node.target in decompositions()
            lacking[node] = "" if is_known else "Tilewright has no kernel for it."
            continue
        items = [user for user in node.users if user.target is operator.getitem]
        forms = pytree.tree_map_only(torch.Tensor, lambda x: (x, x.stride()), examples)
        if (key := repr((node.target, forms, [item.args[1] for item in items]))) not in reasons:
            try:
                segment(_extracted(module, [node, *items])[0], {}, {})
                reasons[key] = None
            except TilewrightError as error:
                reasons[key] = str(error)
        if (reason := reasons[key]) is not None:
            lacking[node] = reason
    return lacking


def _stages(graph: Graph, eager: Collection[Node]) -> Iterator[tuple[list[Node], list[Node]]]:
    """Yield a segment's nodes, and the eager nodes that follow it. Each kind keeps its order."""
    ours: list[Node] = []
    theirs: dict[Node, None] = {}
    for node in _calls(graph):
        if node in eager:
            theirs[node] = None
            continue
        if any(source in theirs for source in node.all_input_nodes):
            yield ours, list(theirs)
            ours, theirs = [], {}
        ours.append(node)
        if _has_several_results(node):  # a list cannot pass from one segment to another
            for item in list(node.users):
                node.append(item)
    yield ours, list(theirs)


def _has_several_results(node: Node) -> bool:
    return isinstance(node.meta.get("val"), tuple | list)


def _extracted(
    module: GraphModule, nodes: Sequence[Node]
) -> tuple[GraphModule, list[Node], list[Node]]:
    """Return these nodes as a module of their own, and which nodes are its inputs and results."""
    graph, inside = Graph(), set(nodes)
    read = {source: None for node in nodes for source in node.all_input_nodes}
    outside = [source for source in read if source not in inside]
    inputs = sorted(source for source in outside if source.op != "get_attr")
    copies = {source: graph.placeholder(source.name) for source in inputs}
    for source, copy in copies.items():
        copy.meta["val"] = source.meta.get("val")
    for node in (*(source for source in outside if source.op == "get_attr"), *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = [node for node in nodes if not inside.issuperset(node.users) or not node.users]
    graph.output([copies[node] for node in results])
    return GraphModule(module, graph), inputs, results


def _program(
    module: GraphModule, eager: Collection[Node], roles: Roles, segment: Callable[..., Segment]
) -> GraphModule:
    graph, early = Graph(), _arithmetic(module.graph)
    given = (node for node in module.graph.nodes if node.op in ("placeholder", "get_attr"))
    copies = {node: graph.node_copy(node) for node in given}
    for node in early:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    # A result may overwrite its argument if it is returned for nothing else, and no assertion that
    # should have stopped the write can fail afterwards.
    (returned,), may_fail = module.graph.output_node().args, any(map(is_assertion, eager))
    replaced = {y: x for y, x in roles.updates.items() if returned.count(y) == 1 and not may_fail}
    sizes = tuple(copies[node] for node in roles.sizes)
    for ours, theirs in _stages(module.graph, eager):
        if ours:
            part, inputs, results = _extracted(module, ours)
            weights = {n: roles.weights[x] for n, x in enumerate(inputs) if x in roles.weights}
            inside = {*ours, *early}
            updates = {
                n: inputs.index(old)
                for n, old in enumerate(map(replaced.get, results))
                if old and old in inputs and inside.issuperset(old.users)
            }
            run = segment(part, weights, updates).run
            call = graph.call_function(run, (sizes, *(copies[x] for x in inputs)))
            for n, result in enumerate(results):
                copies[result] = graph.call_function(operator.getitem, (call, n))
        for node in theirs:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.node_copy(module.graph.output_node(), copies.__getitem__)
    return GraphModule(module, graph)
