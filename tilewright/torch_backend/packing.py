"""Decides which of a graph's weights are packed into its build. The others are read in place."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tilewright.torch_backend.symbols import Symbols

_aten = torch.ops.aten
_LOOKUPS = {_aten.embedding, _aten.index, _aten.index_select, _aten._embedding_bag_forward_only}
_PRODUCTS = {_aten.linear, _aten.matmul, _aten.mm, _aten.addmm, _aten.bmm}
_SMALL_WEIGHT = 1 << 18  # bytes; comparing fewer costs about as much as passing an input
_FEWEST_USES = 24  # of each element in a call, for packing to gain more than comparing costs


def is_weight(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def may_pack(weight: torch.Tensor) -> bool:
    """Return whether a weight may be packed. One made in inference mode counts no writes."""
    return not weight.is_inference() and not weight.is_complex()


def separate_tables(graph: Graph, weights: Collection[int]) -> list[int]:
    """Give each large weight a further input for its lookups, which gain nothing by a copy.

    Return the positions of those weights. The new inputs follow the others, in that order.
    """
    inputs, tables = graph.find_nodes(op="placeholder"), []
    for n in weights:
        weight = inputs[n]
        lookups = [user for user in weight.users if _operator(user) in _LOOKUPS]
        if lookups and not is_small(weight.meta["val"]):
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                (table := graph.placeholder(f"table_{n}")).meta["val"] = weight.meta["val"]
            weight.replace_all_uses_with(table, lookups.__contains__)
            tables.append(n)
    return tables


def is_reused(weight: Node, symbols: Symbols) -> bool:
    """Return whether a call reads a weight so often that the time does not go to fetching it."""
    return bool(_uses(weight, symbols) >= _FEWEST_USES * weight.meta["val"].numel())


def is_small(weight: torch.Tensor) -> bool:
    return bool(weight.nbytes < _SMALL_WEIGHT)


def _operator(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _uses(weight: Node, symbols: Symbols) -> float:
    """Estimate how many operations read a weight. A reader of no known kind counts as endless."""

    def count(size: Any) -> float:
        is_from_data = has_free_unbacked_symbols(size)
        return math.inf if is_from_data else symbols.value_of(size, symbols.first)

    total = 0.0
    for user in weight.users:
        if (kind := _operator(user)) in _PRODUCTS:
            left = user.args[kind is _aten.addmm].meta["val"]
            total += count(user.meta["val"].numel() * left.shape[-1])
        elif kind is _aten.convolution:
            image = user.args[0] if user.args[6] else user  # a transposed one works per input pixel
            total += count(image.meta["val"].numel() * math.prod(weight.meta["val"].shape[1:]))
        elif getattr(user.target, "is_view", False) or user.target is operator.getitem:
            total += _uses(user, symbols)
        elif kind not in _LOOKUPS:
            return math.inf
    return total
