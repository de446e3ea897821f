"""Defines `Node`, the emitter that the translation of one ONNX node is given.

A translation is named after its operator, and its signature mirrors the operator's. An argument
that was an attribute in early opsets and is an input in later ones is taken either way.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.frontend.emitter import Emitter
from tilewright.ir.graph import Value

Translation = Callable[..., Value | list[Value]]


@dataclass(frozen=True, kw_only=True)
class Node(Emitter):
    opset: int
    outputs: int  # how many the node has
    # `subgraph(graph, args=())` imports a nested graph, in the scope of this node.
    subgraph: Callable[..., list[Value]]
