"""Translates ONNX Runtime's own versions of standard operators."""

from typing import Any

from tilewright.frontend.emitter import dtype_of, rank_of, shape_of
from tilewright.frontend.onnx import images, indexing, layers, quantized, sorting, tensors
from tilewright.frontend.onnx.microsoft.fused import FusedMatMul
from tilewright.frontend.onnx.node import Node, Translation
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops import reductions
from tilewright.ops.shapes import require

# These differ from other operators only in name, or in having fewer attributes.
ALIASES: dict[str, Translation] = {
    "ExpandDims": tensors.Unsqueeze,
    "GatherND": indexing.GatherND,
    "GridSample": images.GridSample,
    "TransposeMatMul": FusedMatMul,
    "Trilu": tensors.Trilu,
}


def Range(emit: Node, start: Value, limit: Value, delta: Value | None = None) -> Value:
    given = start, limit, delta or emit.number(1, dtype_of(start))
    return tensors.Range(emit, *(emit.reshape(x, ()) for x in given))


def Pad(
    emit: Node, x: Value, pads: Value, value: Value | None = None, *, mode: str = "constant"
) -> Value:
    return tensors.Pad(emit, x, pads, value and emit.reshape(value, ()), mode=mode)


def Unique(emit: Node, x: Value) -> list[Value]:
    items, _, places, counts = sorting.Unique(emit, x, sorted=0)
    return [items, places, counts]


def MatMulInteger16(emit: Node, a: Value, b: Value) -> Value:
    dtype = "uint32" if dtype_of(a) == dtype_of(b) == "uint16" else "int32"
    return emit.matmul(emit.cast(a, dtype), emit.cast(b, dtype))


def CDist(emit: Node, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    require(
        metric in ("euclidean", "sqeuclidean"),
        f"The metric {metric!r} is not supported. Use euclidean or sqeuclidean.",
    )
    require(rank_of(a) == rank_of(b) == 2, "It needs two matrices. Export it again.")
    b = emit.conformed(b, [shape_of(b)[0], shape_of(a)[1]])
    squares = emit.map(lambda a, b: (a - b) * (a - b), emit.unsqueeze(a, 1), b)
    sums = emit.squeeze(emit(reductions.reduce(squares, combine="add", axes=(2,))), 2)
    return emit(ew.sqrt(sums)) if metric == "euclidean" else sums


def ConvTransposeWithDynamicPads(
    emit: Node, x: Value, w: Value, pads: Value | None = None, b: Value | None = None, **attrs: Any
) -> Value:
    return layers.ConvTranspose(emit, x, w, b, pads=emit.numbers(pads) if pads else (), **attrs)


def QLinearConv(emit: Node, x: Value, *args: Value, channels_last: int = 0, **attrs: Any) -> Value:
    channels = -1 if channels_last else 1
    y = quantized.QLinearConv(emit, emit.move_axis(x, channels, 1), *args, **attrs)
    return emit.move_axis(y, 1, channels)


def NhwcMaxPool(emit: Node, x: Value, **attrs: Any) -> Value:
    return emit.move_axis(layers.MaxPool(emit, emit.move_axis(x, -1, 1), **attrs)[0], 1, -1)
