"""Walks an ONNX graph. Each node is translated directly, or its function's body is inlined."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from tilewright.base.dtypes import HALVES
from tilewright.base.garbage import collecting_seldom
from tilewright.errors import TilewrightError
from tilewright.frontend import ranks
from tilewright.frontend.emitter import NODE_REMEDY, Emitter, blaming, dtype_of
from tilewright.frontend.onnx import inputs
from tilewright.frontend.onnx.casts import refuse_narrow
from tilewright.frontend.onnx.functions import Opsets, full_name, opsets_of, standard_body
from tilewright.frontend.onnx.node import Node, Translation
from tilewright.frontend.onnx.operators import (
    TAKE_HALVES,
    TAKE_NARROW,
    WIDENED_BODIES,
    node_name,
    survey,
    translation_of,
)
from tilewright.frontend.onnx.order import in_order, names_read
from tilewright.frontend.onnx.reader import ModelFile
from tilewright.frontend.onnx.signatures import translated
from tilewright.frontend.ties import with_ties
from tilewright.ir import BlockBuilder, Constant, IRModule, Symbol, TensorType
from tilewright.ir.graph import Defaults, Source, Value

# The second and third outputs of these operators are a mean and an inverse deviation.
_WITH_STATISTICS = {
    "LayerNormalization",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
}


def surveyed(file: ModelFile) -> None:
    """Refuse a model that has unsupported operators, or is too large."""
    with blaming(file.title):
        survey(file.proto.graph.node, opsets_of(file.proto.opset_import), file)


@collecting_seldom()
def import_file(
    file: ModelFile,
    shapes: inputs.Shapes,
    dims: inputs.Dims,
    on_unknown_size: Callable[[BlockBuilder, Value], None] = lambda builder, value: None,
    state: Mapping[str, str] | None = None,
    free_ranks: bool = False,
) -> IRModule:
    """Import a model whose dimensions all have sizes or ranges.

    With `free_ranks`, an output's rank may depend on the run. In that case the module has one more
    output for each of the model's, which holds the shape that the caller must reshape it to.
    """
    graph, opsets = file.proto.graph, opsets_of(file.proto.opset_import)
    with blaming(file.title):
        params = inputs.parameters(graph, shapes, dims)
    builder = BlockBuilder()
    with builder.function("main", params), blaming(file.title):
        emit = Emitter(builder, partial(on_unknown_size, builder))
        scope = _Scope(emit, file, opsets, ChainMap(), {}, free_ranks=free_ranks)
        results = scope.graph_by_name(graph, {param.name: param for param in params})
        for output, value in zip(graph.output, results, strict=False):
            if not isinstance(value.type, TensorType):
                raise TilewrightError(
                    f"The output {output.name!r} is not a tensor. Export it as one."
                )
        builder.origin = ()
        outputs = [output.name for output in graph.output]
        outputs += [ranks.shape_name(name) for name in outputs if len(results) > len(outputs)]
        builder.output(results, outputs)
    # The database stores these choices as plain lists and integers.
    fixed, sized = ({k: np.asarray(v).tolist() for k, v in x.items()} for x in (shapes, dims))
    source = Source(str(file.path), file.digest, fixed, sized) if file.path else None
    module = builder.module(source)
    module = replace(with_ties(module, state), metadata=file.metadata)
    if names := inputs.defaults(graph, shapes):
        kept = file if file.path else ModelFile(deepcopy(file.proto))  # callers may edit theirs
        again = partial(import_file, kept, dims=dims, state=state, free_ranks=free_ranks)
        defaults = Defaults(tuple(names), lambda more: again({**shapes, **more}))
        return replace(module, defaults=defaults)
    return module


@dataclass(frozen=True)
class _Scope:
    """Holds the names that a graph or a function's body can see."""

    emit: Emitter
    file: ModelFile
    opsets: Opsets
    values: ChainMap[str, Value | None]  # None is an optional argument that was left out
    attributes: Mapping[str, onnx.AttributeProto]  # in a function's body, those of the call
    is_standard: bool = False  # the nodes are ONNX's own, so their names mean nothing to a user
    # `ranks.Walk` explains these two.
    outside: Callable[[], Collection[Symbol]] | None = None
    free_ranks: bool = False

    def graph(self, graph: onnx.GraphProto, args: Sequence[Value] = ()) -> list[Value]:
        names = [value.name for value in graph.input]
        if len(args) != len(names):
            weights = {tensor.name for tensor in graph.initializer}
            names = [name for name in names if name not in weights]
        if len(args) != len(names):
            raise TilewrightError(
                f"The graph {graph.name!r} takes {len(names)} inputs, but gets {len(args)}. "
                "Export the model again."
            )
        return self.graph_by_name(graph, dict(zip(names, args, strict=True)))

    def graph_by_name(self, graph: onnx.GraphProto, args: Mapping[str, Value]) -> list[Value]:
        if graph.sparse_initializer:
            raise TilewrightError("Sparse weights are not supported. Export them dense.")
        weights = self.file.initializers(graph)
        own: dict[str, Value | None] = {**weights, **args}
        inner = replace(self, values=self.values.new_child(own))
        results = inner._walk(graph.node, [output.name for output in graph.output])
        for output, result in zip(graph.output, results, strict=False):
            refuse_narrow([result], f"The output {output.name!r} is")
        return results

    def _walk(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Value]:
        origin = self.emit.builder.origin
        define = partial(self._defined, origin)
        walk = partial(ranks.Walk, outside=self.outside, free_ranks=self.free_ranks)
        walk(self.emit, in_order(nodes, self.values), outputs, names_read, define).run(self.values)
        self.emit.builder.origin = origin
        results = [self._value(name) for name in outputs]
        known: ranks.Names = self.values
        if self.free_ranks and any(shapes := [known.get(("shape", name)) for name in outputs]):
            pairs = zip(results, shapes, strict=True)
            results += [shape or ranks.shape_constant(x) for x, shape in list(pairs)]
        return results

    def _defined(
        self, origin: tuple[str, ...], node: onnx.NodeProto, values: ranks.Names
    ) -> dict[str, Value]:
        """Import a node in the scope `values`, and return its outputs by name."""

        def outside() -> set[Symbol]:
            return ranks.symbols_of(map(values.get, names_read(node)))

        scope = replace(self, values=values, outside=outside, free_ranks=False)
        self.emit.builder.origin = origin if self.is_standard else (node_name(node),)
        if not self.is_standard:
            self.emit.builder.operators[node_name(node)] = node.op_type
        with blaming(f"Node {node_name(node)!r} ({node.op_type})", NODE_REMEDY):
            results = scope._node(scope._resolved(node))
            if extra := [name for name in node.output[len(results) :] if name]:
                raise TilewrightError(f"It has no output {extra[0]!r}. Leave that out.")
        return {name: x for name, x in zip(node.output, results, strict=False) if name}

    def _node(self, node: onnx.NodeProto) -> list[Value]:
        args = [self._value(name) if name else None for name in node.input]
        while args and args[-1] is None:
            args.pop()
        if (function := self.file.function(node)) is not None:
            return self._call(function, node, args, self.is_standard)
        translate, name = translation_of(node), full_name(node)
        if name not in TAKE_NARROW:
            refuse_narrow(args, "It takes")
        run = partial(self._translated, translate) if translate else self._expanded
        is_wide = name not in TAKE_HALVES if translate else name in WIDENED_BODIES
        return self._in_float32(run, node, args) if is_wide else run(node, args)

    def _expanded(self, node: onnx.NodeProto, args: list[Value | None]) -> list[Value]:
        function = standard_body(node, self.opsets, args)
        survey(function.node, self.opsets | opsets_of(function.opset_import), self.file)
        return self._call(function, node, args, is_standard=True)

    def _translated(
        self, translate: Translation, node: onnx.NodeProto, args: list[Value | None]
    ) -> list[Value]:
        own = {"opset": self.opsets.get("", 1), "outputs": len(node.output), "subgraph": self.graph}
        emit = Node(**vars(self.emit), **own)  # type: ignore[arg-type]
        attributes = {a.name: self._attribute(a) for a in node.attribute}
        result = translated(translate, emit, args, attributes)
        return result if isinstance(result, list) else [result]

    def _in_float32(
        self, run: Callable[..., list[Value]], node: onnx.NodeProto, args: list[Value | None]
    ) -> list[Value]:
        """Compute a node on widened half floats, and round its results once."""
        emit = self.emit
        floats = [dtype_of(arg) for arg in args if arg and "float" in dtype_of(arg)]
        results = run(node, [arg and emit.widened(arg) for arg in args])
        # A layer norm's statistics stay as they were computed.
        kept = (1, 2) if node.op_type in _WITH_STATISTICS else ()
        half = floats[0] if floats and floats[0] in HALVES else None
        return [
            emit.cast(r, half) if half and dtype_of(r) == "float32" and n not in kept else r
            for n, r in enumerate(results)
        ]

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        args: Sequence[Value | None],
        is_standard: bool,
    ) -> list[Value]:
        given = [*args, *[None] * (len(function.input) - len(args))]
        values = ChainMap(dict(zip(function.input, given, strict=True)))
        attributes = {a.name: a for a in (*function.attribute_proto, *node.attribute)}
        opsets = self.opsets | opsets_of(function.opset_import)
        body = _Scope(self.emit, self.file, opsets, values, attributes, is_standard, self.outside)
        # A body need not define the optional outputs that this call leaves out.
        wanted = [inner for inner, name in zip(function.output, node.output, strict=False) if name]
        results = iter(body._walk(function.node, wanted))
        unused = Constant(np.zeros(0, np.float32))
        return [next(results) if name else unused for name in node.output[: len(function.output)]]

    def _resolved(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """Apply a call's attributes and omitted inputs to a node of the function's body."""
        absent = [name for name in node.input if self.values.get(name, name) is None]
        if not (absent or any(attribute.ref_attr_name for attribute in node.attribute)):
            return node
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        copy.input[:] = ["" if name in absent else name for name in node.input]
        del copy.attribute[:]
        for attribute in node.attribute:
            reference = attribute.ref_attr_name
            if (given := self.attributes.get(reference) if reference else attribute) is not None:
                copy.attribute.append(given)
                copy.attribute[-1].name = attribute.name
        return copy

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.file.tensor(value)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [each.decode() for each in value]
        return value.decode() if isinstance(value, bytes) else value

    def _value(self, name: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise TilewrightError(
                f"The value {name!r} is used, but nothing defines it. Export the model again."
            )
        return value
