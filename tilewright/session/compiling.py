"""Reads and compiles a session's ONNX model. It is slow to import, so a cached build avoids it."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx

from tilewright.compiler.assembly.assemble import free_dims, tensor_info
from tilewright.compiler.compilation import Compilation
from tilewright.errors import TilewrightError
from tilewright.frontend.emitter import blaming
from tilewright.frontend.onnx import inputs
from tilewright.frontend.onnx.functions import full_name
from tilewright.frontend.onnx.importer import surveyed
from tilewright.frontend.onnx.opening import import_open
from tilewright.frontend.onnx.reader import ModelFile, dtype_name
from tilewright.frontend.onnx.weights import location_of, nodes_of, tensors_of
from tilewright.ir import Var
from tilewright.ir import index as ix
from tilewright.ir.graph import tensor_type
from tilewright.options.config import Options
from tilewright.options.settings import Settings
from tilewright.session.description import (
    Description,
    ModelMetadata,
    NodeArg,
    Shapes,
    Signature,
    Tuned,
)


def describe(file: ModelFile) -> Description:
    surveyed(file)
    graph = file.proto.graph
    weights, outputs = {tensor.name for tensor in graph.initializer}, graph.output
    if not all(value.type.tensor_type.HasField("shape") for value in outputs):
        with contextlib.suppress(ValueError, onnx.shape_inference.InferenceError):
            outputs = onnx.shape_inference.infer_shapes(file.proto).graph.output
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


def compilation_for(
    file: ModelFile, shapes: Shapes, tuned: Tuned | None, settings: Settings
) -> Compilation:
    """Import a model for the sizes that were tuned, or else for wide ranges round these shapes."""
    imported = partial(import_open, file, free_ranks=True)
    if tuned:
        return Compilation(imported(tuned.shapes, tuned.dims), settings)
    graph = file.proto.graph
    ranked = {value.name for value in graph.input if value.type.tensor_type.HasField("shape")}
    ranked -= {tensor.name for tensor in graph.initializer}
    fixed = {name: shape for name, shape in shapes.items() if name not in ranked}
    module = imported(fixed, {}, samples=lambda declared: [shapes], widens=True)
    return Compilation(module, settings)


def tuned_as(file: ModelFile, stored: Mapping[str, Any]) -> Tuned:
    """Return the sizes in a database's options, and the shapes that a build with them takes."""
    graph, options, signature = file.proto.graph, Options(**stored), None
    with contextlib.suppress(TilewrightError):
        if not inputs.unset(graph, options.shapes, options.dims):
            signature = signature_of(inputs.parameters(graph, options.shapes, options.dims))
    return Tuned(options.shapes, options.dims, signature)


def signature_of(params: Sequence[Var]) -> Signature:
    kinds = {param.name: tensor_type(param) for param in params}
    free = ix.leaves(*(dim for kind in kinds.values() for dim in kind.shape))
    return Signature([tensor_info(*pair) for pair in kinds.items()], **free_dims(free))


def digest_with_weights(file: ModelFile) -> str:
    """Return the digest that an import gives a file, and by which the database knows it."""
    for _, tensor in tensors_of(file.proto):
        if location_of(tensor) is not None:
            file.constant(tensor)
    return file.digest


def _node_arg(value: onnx.ValueInfoProto) -> NodeArg:
    if not value.type.HasField("tensor_type"):
        raise TilewrightError(f"{value.name!r} is not a tensor. Export it as one.")
    kind = value.type.tensor_type
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in kind.shape.dim
    )
    return NodeArg.of(value.name, dtype_name(kind.elem_type), list(sizes))
