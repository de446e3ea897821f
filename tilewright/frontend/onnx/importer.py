"""Walks an ONNX graph, and hands each node to the function that bears its operator's name."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from tilewright.errors import TilewrightError
from tilewright.files import PathLike
from tilewright.frontend.onnx import arithmetic, inputs, layers, resize, tensors
from tilewright.frontend.onnx.emitter import Emitter
from tilewright.frontend.onnx.reader import ModelFile
from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Source, Value

_STANDARD = ("", "ai.onnx")

TRANSLATIONS: dict[str, Callable[..., Value | list[Value]]] = {
    name: translate
    for family in (arithmetic, layers, resize, tensors)
    for name, translate in vars(family).items()
    if onnx.defs.has(name)
}


def from_onnx(
    model: PathLike | onnx.ModelProto,
    *,
    shapes: inputs.Shapes | None = None,
    dims: inputs.Dims | None = None,
) -> IRModule:
    """Import a model. `shapes` fixes inputs by name; `dims` gives sizes or (low, high) ranges."""
    file, shapes, dims = ModelFile(model), dict(shapes or {}), dict(dims or {})
    graph = file.proto.graph
    _require_supported(graph)
    params = inputs.parameters(graph, shapes, dims)
    values: dict[str, Value] = {param.name: param for param in params}
    values.update((tensor.name, Constant(file.tensor(tensor))) for tensor in graph.initializer)
    used = {name for node in graph.node for name in node.input} | {o.name for o in graph.output}

    builder = BlockBuilder()
    emit = Emitter(builder, _opset(file.proto))
    with builder.function("main", params):
        for node in graph.node:
            builder.origin = (_name(node),)
            try:
                results = _translate(node, emit, values, file)
                for name in used.intersection(node.output[len(results) :]) - {""}:
                    raise TilewrightError(f"Its output {name!r} is not supported. Leave it out.")
            except TilewrightError as error:
                raise TilewrightError(f"Node {_name(node)!r} ({node.op_type}): {error}") from error
            values.update(zip(node.output, results, strict=False))
        names = [output.name for output in graph.output]
        builder.origin = ()
        builder.output([_defined(name, values) for name in names], names)
    # As plain lists and integers, which is how the database stores them.
    choices = ({k: np.asarray(v).tolist() for k, v in given.items()} for given in (shapes, dims))
    return builder.module(Source(str(file.path), file.digest, *choices) if file.path else None)


def _translate(
    node: onnx.NodeProto, emit: Emitter, values: dict[str, Value], file: ModelFile
) -> list[Value]:
    args = [_defined(name, values) if name else None for name in node.input]
    emit.outputs = len(node.output)
    try:
        attrs = {attribute.name: _attribute(attribute, file) for attribute in node.attribute}
        result = TRANSLATIONS[node.op_type](emit, *args, **attrs)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise TilewrightError(
            f"Its inputs or attributes are malformed or not supported ({error}). "
            "Check the model with onnx.checker."
        ) from error
    return result if isinstance(result, list) else [result]


def _attribute(attribute: onnx.AttributeProto, file: ModelFile) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return file.tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def _defined(name: str, values: dict[str, Value]) -> Value:
    if name not in values:
        raise TilewrightError(
            f"The value {name!r} is used before anything defines it. Export the model again."
        )
    return values[name]


def _name(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def _opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in _STANDARD), default=1)


def _require_supported(graph: onnx.GraphProto) -> None:
    unknown: defaultdict[str, list[str]] = defaultdict(list)
    for node in graph.node:
        if node.domain not in _STANDARD:
            unknown[f"{node.domain}.{node.op_type}"].append(_name(node))
        elif node.op_type not in TRANSLATIONS:
            unknown[node.op_type].append(_name(node))
    if unknown:
        lines = (f"  {op} ({len(at)}×, first at {at[0]!r})" for op, at in sorted(unknown.items()))
        raise TilewrightError(
            "\n".join(["The model has operators that are not supported:", *lines])
            + "\nExport it without them. docs/operators.md lists those that are supported."
        )
