"""Walks an ONNX graph. A node goes to its translation, or else its function's body is walked."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from tilewright.dtypes import HALVES
from tilewright.errors import TilewrightError
from tilewright.files import PathLike
from tilewright.frontend.emitter import Emitter, blaming, dtype_of
from tilewright.frontend.onnx import inputs
from tilewright.frontend.onnx.functions import Opsets, full_name, opsets_of, standard_body
from tilewright.frontend.onnx.node import Node, Translation
from tilewright.frontend.onnx.operators import TAKE_HALVES, node_name, survey, translation_of
from tilewright.frontend.onnx.reader import ModelFile
from tilewright.ir import BlockBuilder, Constant, IRModule, TensorType
from tilewright.ir.graph import Source, Value


def from_onnx(
    model: PathLike | onnx.ModelProto,
    *,
    shapes: inputs.Shapes | None = None,
    dims: inputs.Dims | None = None,
) -> IRModule:
    """Import a model. `shapes` fixes inputs by name; `dims` gives sizes or (low, high) ranges."""
    return import_file(ModelFile(model), dict(shapes or {}), dict(dims or {}))


def import_file(
    file: ModelFile,
    shapes: inputs.Shapes,
    dims: inputs.Dims,
    on_unknown_size: Callable[[BlockBuilder, Value], None] = lambda builder, value: None,
) -> IRModule:
    graph, opsets = file.proto.graph, opsets_of(file.proto.opset_import)
    title = file.path.name if file.path else "The model"
    with blaming(title):
        survey(graph.node, opsets, file)
        params = inputs.parameters(graph, shapes, dims)
    builder = BlockBuilder()
    with builder.function("main", params), blaming(title):
        emit = Emitter(builder, partial(on_unknown_size, builder))
        results = _Scope(emit, file, opsets, ChainMap(), {}).graph(graph, params)
        for output, value in zip(graph.output, results, strict=True):
            if not isinstance(value.type, TensorType):
                raise TilewrightError(
                    f"The output {output.name!r} is not a tensor. Export it as one."
                )
        builder.origin = ()
        builder.output(results, [output.name for output in graph.output])
    # As plain lists and integers, which is how the database stores them.
    choices = ({k: np.asarray(v).tolist() for k, v in given.items()} for given in (shapes, dims))
    return builder.module(Source(str(file.path), file.digest, *choices) if file.path else None)


@dataclass(frozen=True)
class _Scope:
    """The names that a graph or a function's body can see."""

    emit: Emitter
    file: ModelFile
    opsets: Opsets
    values: ChainMap[str, Value | None]  # None is an optional argument that was left out
    attributes: Mapping[str, onnx.AttributeProto]  # of the call that this is the body of
    is_standard: bool = False  # the nodes are ONNX's own, so their names mean nothing to a user

    def graph(self, graph: onnx.GraphProto, args: Sequence[Value] = ()) -> list[Value]:
        if graph.sparse_initializer:
            raise TilewrightError("Sparse weights are not supported. Export them dense.")
        weights = {tensor.name: Constant(self.file.tensor(tensor)) for tensor in graph.initializer}
        names = [value.name for value in graph.input]
        if len(args) != len(names):
            names = [name for name in names if name not in weights]
        if len(args) != len(names):
            raise TilewrightError(
                f"The graph {graph.name!r} takes {len(names)} inputs, but gets {len(args)}. "
                "Export the model again."
            )
        own: dict[str, Value | None] = {**weights, **dict(zip(names, args, strict=True))}
        inner = replace(self, values=self.values.new_child(own))
        return inner._walk(graph.node, [output.name for output in graph.output])

    def _walk(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Value]:
        origin = self.emit.builder.origin
        for node in nodes:
            self.emit.builder.origin = origin if self.is_standard else (node_name(node),)
            if not self.is_standard:
                self.emit.builder.operators[node_name(node)] = node.op_type
            with blaming(f"Node {node_name(node)!r} ({node.op_type})"):
                results = self._node(self._resolved(node))
                if extra := [name for name in node.output[len(results) :] if name]:
                    raise TilewrightError(f"It has no output {extra[0]!r}. Leave that out.")
            self.values.update(zip(node.output, results, strict=False))
        self.emit.builder.origin = origin
        return [self._value(name) for name in outputs]

    def _node(self, node: onnx.NodeProto) -> list[Value]:
        args = [self._value(name) if name else None for name in node.input]
        while args and args[-1] is None:
            args.pop()
        if (function := self.file.function(node)) is not None:
            return self._call(function, node, args, self.is_standard)
        if translate := translation_of(node):
            return self._translated(translate, node, args)
        function = standard_body(node, self.opsets, args)
        survey(function.node, self.opsets | opsets_of(function.opset_import), self.file)
        return self._call(function, node, args, is_standard=True)

    def _translated(
        self, translate: Translation, node: onnx.NodeProto, args: list[Value | None]
    ) -> list[Value]:
        own = {"opset": self.opsets.get("", 1), "outputs": len(node.output), "subgraph": self.graph}
        emit = Node(**vars(self.emit), **own)  # type: ignore[arg-type]
        attributes = {a.name: self._attribute(a) for a in node.attribute}

        def run(*args: Value | None) -> list[Value]:
            result = translate(emit, *args, **attributes)
            return result if isinstance(result, list) else [result]

        if full_name(node) in TAKE_HALVES:
            return run(*args)
        floats = [dtype_of(arg) for arg in args if arg and "float" in dtype_of(arg)]
        results = run(*(arg and emit.widened(arg) for arg in args))
        # A layer norm's statistics stay as they were computed.
        count = 1 if node.op_type == "LayerNormalization" else len(results)
        half = floats[0] if floats and floats[0] in HALVES else None
        rounded = (
            emit.cast(r, half) if half and dtype_of(r) == "float32" else r for r in results[:count]
        )
        return [*rounded, *results[count:]]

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
        body = _Scope(self.emit, self.file, opsets, values, attributes, is_standard)
        # A body need not define the optional outputs that this call leaves out.
        wanted = [inner for inner, name in zip(function.output, node.output, strict=False) if name]
        results = iter(body._walk(function.node, wanted))
        unused = Constant(np.zeros(0, np.float32))
        return [next(results) if name else unused for name in node.output[: len(function.output)]]

    def _resolved(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """A node of a function's body, with what the call gave and without what it left out."""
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
                f"The value {name!r} is used before anything defines it, so it is missing or "
                "the graph has a cycle. Export the model again."
            )
        return value
