"""ONNX's control flow. Each signature mirrors the operator's."""

import onnx

from tilewright.frontend.onnx.emitter import Emitter, numbers
from tilewright.ir.graph import Value


def If(
    emit: Emitter, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Value]:
    (holds,) = numbers(condition)
    return emit.subgraph(then_branch if holds else else_branch)
