"""Reads and imports a session's ONNX file. It needs `onnx`, which a warm start does not load."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import onnx

from tilewright.compiler.reuse.signature import Shapes, Signature
from tilewright.errors import TilewrightError
from tilewright.frontend.decoders import as_decoder
from tilewright.frontend.emitter import blaming
from tilewright.frontend.onnx import inputs
from tilewright.frontend.onnx.functions import full_name
from tilewright.frontend.onnx.importer import surveyed
from tilewright.frontend.onnx.opening import import_open
from tilewright.frontend.onnx.reader import ModelFile, dtype_name
from tilewright.frontend.onnx.weights import location_of, nodes_of, tensors_of
from tilewright.ir import IRModule
from tilewright.session.description import Description, ModelMetadata, NodeArg


def describe(file: ModelFile) -> Description:
    surveyed(file)
    graph = file.proto.graph
    weights, outputs = {tensor.name for tensor in graph.initializer}, graph.output
    if not _declares_outputs(graph):
        with contextlib.suppress(ValueError, onnx.shape_inference.InferenceError):
            outputs = onnx.shape_inference.infer_shapes(_without_weights(file.proto)).graph.output
    tensors = list(tensors_of(file.proto))
    dims = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    with blaming(file.title):
        return Description(
            [_node_arg(value) for value in graph.input if value.name not in weights],
            list(map(_node_arg, outputs)),
            ModelMetadata(**file.metadata),
            [_node_arg(value) for value in graph.input if value.name in weights],
            sorted({name for name, _ in tensors if name}),
            [(name, at) for name, tensor in tensors if (at := location_of(tensor)) is not None],
            frozenset(map(full_name, nodes_of(file.proto))),
            {name: [dim.denotation.lower() for dim in each] for name, each in dims.items()},
        )


def imported(file: ModelFile, shapes: Shapes, sizes: Mapping[str, Any] | None) -> IRModule:
    """Import a model for the `shapes` and `dims` in `sizes`, or for wide ranges round `shapes`."""
    if sizes:
        return import_open(file, **sizes, free_ranks=True)
    graph = file.proto.graph
    ranked = {value.name for value in graph.input if value.type.tensor_type.HasField("shape")}
    ranked -= {tensor.name for tensor in graph.initializer}
    fixed = {name: shape for name, shape in shapes.items() if name not in ranked}
    wide = import_open(file, fixed, {}, samples=lambda _: [shapes], widens=True, free_ranks=True)
    return as_decoder(wide)


def signature(file: ModelFile, sizes: Mapping[str, Any]) -> Signature | None:
    """Return the shapes that a build for `sizes` takes, or None if they do not fit the model."""
    with contextlib.suppress(TilewrightError):
        if not inputs.unset(file.proto.graph, **sizes):
            return Signature.of(inputs.parameters(file.proto.graph, **sizes))
    return None


def digest_with_weights(file: ModelFile) -> str:
    """Return the digest of a file and of its external weights, as an import computes it."""
    for _, tensor in tensors_of(file.proto):
        if location_of(tensor) is not None:
            file.constant(tensor)
    return file.digest


def serialized(file: ModelFile, renamed: Mapping[str, str]) -> bytes:
    """Return a model's bytes, with new locations for its external weights."""
    proto = copy.deepcopy(file.proto) if renamed else file.proto
    for _, tensor in tensors_of(proto):
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            entry.value = renamed.get(entry.value, entry.value)
    return bytes(proto.SerializeToString())


def _declares_outputs(graph: onnx.GraphProto) -> bool:
    """Return whether each size of each output is a number, or a name that an input has."""
    named = {dim.dim_param for x in graph.input for dim in x.type.tensor_type.shape.dim} - {""}
    return all(
        kind.HasField("shape")
        and all(dim.HasField("dim_value") or dim.dim_param in named for dim in kind.shape.dim)
        for kind in (output.type.tensor_type for output in graph.output)
    )


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model whose matrices have no data, which no shape depends on and is slow to copy."""
    tensors = (
        onnx.TensorProto(name=x.name, dims=x.dims, data_type=x.data_type) if x.dims[1:] else x
        for x in model.graph.initializer
    )
    graph = onnx.GraphProto(initializer=tensors, **_fields(model.graph, "initializer"))
    return onnx.ModelProto(graph=graph, **_fields(model, "graph"))


def _fields(message: Any, except_for: str) -> dict[str, Any]:
    return {each.name: value for each, value in message.ListFields() if each.name != except_for}


def _node_arg(value: onnx.ValueInfoProto) -> NodeArg:
    if not value.type.HasField("tensor_type"):
        raise TilewrightError(f"{value.name!r} is not a tensor. Export it as one.")
    kind = value.type.tensor_type
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in kind.shape.dim
    )
    return NodeArg.of(value.name, dtype_name(kind.elem_type), list(sizes))
