"""Finds and replaces the weights of an ONNX model, in its subgraphs and functions too."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx

from tilewright.errors import TilewrightError


def nodes_of(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            yield node
            for attribute in node.attribute:
                yield from walk(attribute.g.node)

    for body in (model.graph, *model.functions):
        yield from walk(body.node)


def tensors_of(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Yield every tensor with its name in the graph. A tensor attribute has an empty name."""
    yield from ((tensor.name, tensor) for tensor in model.graph.initializer)
    defaults = (("", each) for function in model.functions for each in function.attribute_proto)
    given = (
        ("".join(node.output) if node.op_type == "Constant" else "", attribute)
        for node in nodes_of(model)
        for attribute in node.attribute
    )
    for name, attribute in (*given, *defaults):
        yield from ((tensor.name, tensor) for tensor in attribute.g.initializer)
        if attribute.HasField("t"):
            yield name, attribute.t


def location_of(tensor: onnx.TensorProto) -> str | None:
    """Return the file that holds a tensor, if it is external."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    return fields.get("location", "") if is_external else None


def replace_weights(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
    for name, tensor in tensors_of(model) if arrays else ():
        if name in arrays:
            new = onnx.numpy_helper.from_array(arrays[name], tensor.name)
            if _type_of(new) != _type_of(tensor):
                raise TilewrightError(
                    f"The session's options replace the initializer {name!r}, which is "
                    f"{_type_of(tensor)}, with {_type_of(new)}. Give the same type and shape."
                )
            tensor.CopyFrom(new)


def _type_of(tensor: onnx.TensorProto) -> str:
    return f"{onnx.TensorProto.DataType.Name(tensor.data_type).lower()} {list(tensor.dims)}"
