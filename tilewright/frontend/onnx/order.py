"""Sorts a graph's nodes topologically. A graph that is already sorted keeps its order."""

from collections.abc import Container, Iterator, Sequence

import onnx

from tilewright.errors import TilewrightError
from tilewright.frontend.onnx.operators import node_name

_LONGEST_CYCLE_SHOWN = 8  # nodes, so that the message stays readable


def in_order(nodes: Sequence[onnx.NodeProto], defined: Container[str]) -> list[onnx.NodeProto]:
    """Sort the nodes. `defined` holds the names that exist before the first node runs."""
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in node.output:
            if name and name not in defined:
                producers.setdefault(name, number)

    def needs(number: int) -> Iterator[int]:
        return (producers[name] for name in names_read(nodes[number]) if name in producers)

    done: dict[int, None] = {}
    for first in range(len(nodes)):
        # Each node on the path waits for the next one.
        path = {} if first in done else {first: needs(first)}
        while path:
            number = next(reversed(path))
            needed = next((n for n in path[number] if n not in done), None)
            if needed is None:
                done[path.popitem()[0]] = None
            elif needed in path:
                raise _cycle([nodes[n] for n in list(path)[list(path).index(needed) :]])
            else:
                path[needed] = needs(needed)
    return [nodes[number] for number in done]


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and the names that its subgraphs take from outside."""
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        read += [output.name for output in graph.output]
        yield from (name for name in read if name not in own)


def _cycle(nodes: Sequence[onnx.NodeProto]) -> TilewrightError:
    names = [repr(node_name(node)) for node in nodes]
    names[_LONGEST_CYCLE_SHOWN:] = ["..."] * (len(names) > _LONGEST_CYCLE_SHOWN)
    return TilewrightError(
        f"The node {names[0]} needs its own result, so the graph has a cycle: "
        f"{' needs '.join([*names, names[0]])}. Export the model again."
    )
