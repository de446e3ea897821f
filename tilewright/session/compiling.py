"""Reads and compiles a session's ONNX model. It is slow to import, so a cached build avoids it."""

import contextlib
from collections.abc import Iterator

import onnx

from tilewright.compiler.assemble import free_dims, tensor_info
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.records import recorded_knobs
from tilewright.database.store import Database
from tilewright.errors import TilewrightError
from tilewright.frontend.emitter import blaming
from tilewright.frontend.onnx import inputs
from tilewright.frontend.onnx.importer import surveyed
from tilewright.frontend.onnx.opening import import_open
from tilewright.frontend.onnx.reader import ModelFile, dtype_name
from tilewright.ir import index as ix
from tilewright.ir.graph import tensor_type
from tilewright.options.config import Options
from tilewright.options.settings import Settings
from tilewright.runtime.model import Model
from tilewright.session.description import Description, ModelMetadata, NodeArg, Shapes, Signature


def describe(file: ModelFile, db: str | None) -> Description:
    surveyed(file)
    graph = file.proto.graph
    weights, outputs = {tensor.name for tensor in graph.initializer}, graph.output
    if not all(value.type.tensor_type.HasField("shape") for value in outputs):
        with contextlib.suppress(ValueError, onnx.shape_inference.InferenceError):
            outputs = onnx.shape_inference.infer_shapes(file.proto).graph.output
    with blaming(file.title):
        return Description(
            [_node_arg(value) for value in graph.input if value.name not in weights],
            list(map(_node_arg, outputs)),
            ModelMetadata(**file.metadata),
            [_node_arg(value) for value in graph.input if value.name in weights],
            sorted(set(_external_files(graph))),
            _signature(file, _last_tuned(file, db)),
        )


def compile_for(file: ModelFile, shapes: Shapes, threads: int, db: str | None) -> Model:
    """Build for the sizes that were tuned if these are among them, and else for wide ranges."""
    last, graph = _last_tuned(file, db), file.proto.graph
    if last and (tuned := _signature(file, last)) and tuned.takes(shapes):
        module = import_open(file, last.shapes, last.dims)
    else:
        ranked = {value.name for value in graph.input if value.type.tensor_type.HasField("shape")}
        ranked -= {tensor.name for tensor in graph.initializer}
        fixed = {name: shape for name, shape in shapes.items() if name not in ranked}
        module = import_open(file, fixed, {}, samples=lambda declared: [shapes], widens=True)
    compilation = Compilation(module, Settings.of(threads=threads))
    if db is None:
        return compilation.build({})
    with Database(db) as database:
        return compilation.build(recorded_knobs(database, compilation.tasks))


def _node_arg(value: onnx.ValueInfoProto) -> NodeArg:
    if not value.type.HasField("tensor_type"):
        raise TilewrightError(f"{value.name!r} is not a tensor. Export it as one.")
    kind = value.type.tensor_type
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in kind.shape.dim
    )
    return NodeArg.of(value.name, dtype_name(kind.elem_type), list(sizes))


def _external_files(graph: onnx.GraphProto) -> Iterator[str]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        yield from (entry.value for entry in tensor.external_data if entry.key == "location")
    for attribute in attributes:
        yield from _external_files(attribute.g) if attribute.HasField("g") else ()


def _last_tuned(file: ModelFile, db: str | None) -> Options | None:
    if db is None:
        return None
    with Database(db) as database:
        known = database.models()
    own = (each for each in known if each.path == str(file.path) or each.digest == file.digest)
    return next((Options(**entry.options) for entry in own if "state" not in entry.options), None)


def _signature(file: ModelFile, options: Options | None) -> Signature | None:
    """Return the shapes that a build with these options takes, if they still suit the model."""
    with contextlib.suppress(TilewrightError):
        if options and not inputs.unset(file.proto.graph, options.shapes, options.dims):
            params = inputs.parameters(file.proto.graph, options.shapes, options.dims)
            kinds = {param.name: tensor_type(param) for param in params}
            free = ix.leaves(*(dim for kind in kinds.values() for dim in kind.shape))
            return Signature([tensor_info(*pair) for pair in kinds.items()], **free_dims(free))
    return None
