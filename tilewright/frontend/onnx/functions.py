"""Finds the body of a node that is a call: a model's own function, or one that ONNX defines."""

from collections.abc import Iterable, Sequence

import onnx
from onnx import helper

from tilewright.errors import TilewrightError
from tilewright.frontend.onnx.reader import dtype_code
from tilewright.frontend.sequences import TensorList
from tilewright.ir.graph import Value, tensor_type

Opsets = dict[str, int]  # by domain; the standard one is ""


def domain_of(item: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> Opsets:
    return {domain_of(each): each.version for each in imports}


def full_name(node: onnx.NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}".removeprefix(".")


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> onnx.defs.OpSchema | None:
    """Return ONNX's definition of a node's operator, if it has one."""
    # For an opset that it does not know, onnx would silently give an older definition.
    if not domain_of(node) and opsets.get("", 1) > (known := onnx.defs.onnx_opset_version()):
        raise TilewrightError(
            f"{node.op_type} of opset {opsets['']} needs a later onnx, since this one knows opsets "
            f"up to {known}. Upgrade it: pip install --upgrade onnx"
        )
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(domain_of(node), 1), domain_of(node))
    except (onnx.defs.SchemaError, TypeError):
        return None


def body_versions(schema: onnx.defs.OpSchema | None) -> list[int]:
    """Return the opsets for which ONNX defines an operator as a function."""
    if schema is None:
        return []
    return list(schema.all_function_opset_versions)  # type: ignore[attr-defined]


def standard_body(
    node: onnx.NodeProto, opsets: Opsets, args: Sequence[Value | None]
) -> onnx.FunctionProto:
    """Return ONNX's body for a node, which may depend on its attributes and argument types."""
    schema = schema_of(node, opsets)
    assert schema is not None
    versions = body_versions(schema)
    version = max((v for v in versions if v <= opsets.get("", 1)), default=min(versions))
    if version in schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [_type_proto(arg).SerializeToString() for arg in args]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), types
        )
    else:
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    if not text:
        raise TilewrightError(
            "ONNX does not define it for these attributes and types. Export the model again."
        )
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.type)
    return body


def _type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, TensorList):
        return helper.make_sequence_type_proto(onnx.TypeProto())
    kind = tensor_type(value)
    shape = [n if isinstance(n, int) else repr(n) for n in kind.shape]
    return helper.make_tensor_type_proto(dtype_code(kind.dtype), shape)
