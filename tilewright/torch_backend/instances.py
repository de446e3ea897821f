"""Turns a segment's graph into a module, for one choice of its sizes and of its packed weights."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from tilewright.compiler import cache
from tilewright.compiler.assembly.weights import digest
from tilewright.errors import TilewrightError
from tilewright.frontend import custom
from tilewright.frontend.torch.importer import import_graph, type_of
from tilewright.frontend.torch.node import array_of, as_real
from tilewright.frontend.torch.sizes import Sizes, dim_of, fits_int64
from tilewright.ir import Constant, IRModule, TensorType, Var
from tilewright.ir import index as ix
from tilewright.ir.graph import Value, WeightInput, tensor_type
from tilewright.ir.index import Dim
from tilewright.torch_backend.symbols import Values

_NUMBER_TYPES = {torch.SymFloat: "float64", torch.SymBool: "bool"}


class Instance:
    """Describes a build's inputs: tensors, then numbers, then the free sizes that no tensor has.

    A build reads its free sizes off its inputs' shapes, so such a size is given as an empty array.
    """

    def __init__(
        self, graph: GraphModule, sizes: Sizes, weights: Collection[int], packed: Collection[int]
    ) -> None:
        self._graph, self._sizes, self._weights = graph, sizes, weights
        self._args: dict[int, Value | Dim] = {}
        self.tensors, self._numbers = list[int](), dict[int, str]()  # by position in the graph
        nodes = graph.graph.find_nodes(op="placeholder")
        self._count = len(nodes)
        for n, node in enumerate(nodes):
            if node.users and n not in packed:
                self._args[n] = self._argument(n, node)
        params = [self._args[n] for n in (*self.tensors, *self._numbers)]
        self._params = [param for param in params if isinstance(param, Var)]
        shown = {dim for param in self._params for dim in tensor_type(param).shape}
        used = ix.leaves(*shown, *(arg for arg in self._args.values() if isinstance(arg, Dim)))
        hidden = {n: s for n, s in enumerate(sizes.values()) if s in used and s not in shown}
        self._hidden = list(hidden)
        self._params += [Var(f"size{n}", TensorType((0, s), "uint8")) for n, s in hidden.items()]

    def _argument(self, position: int, node: Node) -> Value | Dim:
        if isinstance(example := node.meta["val"], torch.Tensor):
            self.tensors.append(position)
            kind = WeightInput if position in self._weights else Var
            return kind(node.name, type_of(example, self._sizes))
        if isinstance(example, int):
            return example
        if isinstance(example, torch.SymInt) and fits_int64(example):
            with contextlib.suppress(TilewrightError):
                return dim_of(example, self._sizes)
        self._numbers[position] = dtype = _NUMBER_TYPES.get(type(example), "int64")
        return Var(node.name, TensorType((), dtype))

    def inputs(self, values: Values, args: Sequence[Any]) -> list[Any]:
        return [
            *[as_real(args[n]) for n in self.tensors],
            *[np.array(args[n], dtype) for n, dtype in self._numbers.items()],
            *[np.empty((0, values[n]), np.uint8) for n in self._hidden],
        ]

    def module(self, weights: Mapping[int, torch.Tensor]) -> IRModule:
        """Import the graph. The module views the packed weights, and must be built at once."""
        given = self._args | {n: Constant(_read_only(x)) for n, x in weights.items()}
        return import_graph(self._graph, self._params, [given.get(n) for n in range(self._count)])

    def key(self, weights: Mapping[int, torch.Tensor]) -> str | None:
        """Return a key of all that the module is made from, or None if users' code is among it."""
        parts = [part for part in self._graph.modules() if isinstance(part, GraphModule)]
        nodes = [(part, node) for part in parts for node in part.graph.nodes]
        schemas = (getattr(node.target, "_schema", None) for _, node in nodes)
        if any(schema and schema.name in custom.TORCH for schema in schemas):
            return None
        sizes = [(s, ix.bounds(n), getattr(n, "likely", ())) for s, n in self._sizes.items()]
        contents = {n: digest(array_of(x)) for n, x in weights.items()}
        text = [_description(*each) for each in nodes]
        pytorch = torch.__version__, torch.get_default_dtype()
        return cache.key_of("graph", pytorch, text, sizes, self._weights, self._numbers, contents)


def _read_only(x: torch.Tensor) -> np.ndarray:
    (array := array_of(x)).flags.writeable = False
    return array


def _description(module: GraphModule, node: Node) -> str:
    held = attrgetter(node.target)(module) if node.op == "get_attr" else None
    contents = digest(array_of(held)) if isinstance(held, torch.Tensor) else None
    forms = [
        (x.dtype, x.shape, x.stride(), x.storage_offset()) if isinstance(x, torch.Tensor) else x
        for x in pytree.tree_leaves(node.meta.get("val"))
    ]
    numbers = (x for x in pytree.tree_leaves([node.args, node.kwargs]) if isinstance(x, float))
    return repr((node.format_node(), contents, forms, np.signbit([*numbers]).tolist()))  # of NaNs
