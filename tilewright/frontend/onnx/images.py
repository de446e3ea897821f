"""ONNX operators that resample images, or put their pieces back."""

from collections.abc import Sequence
from operator import truediv
from typing import Any

from tilewright.frontend import layers, resizing
from tilewright.frontend.emitter import Known, like, rank_of, shape_of
from tilewright.frontend.onnx.indexing import ScatterElements
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops import sampling
from tilewright.ops.shapes import axis_number, replaced


def Resize(
    emit: Node,
    x: Value,
    roi: Value | None = None,
    scales: Known | None = None,
    sizes: Known | None = None,
    *,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Value:
    transformation = coordinate_transformation_mode
    if emit.opset < 11:
        scales, transformation, nearest_mode = scales or roi, "asymmetric", "floor"
    over = [axis_number(a, rank_of(x)) for a in (range(rank_of(x)) if axes is None else axes)]
    plans = _plans(emit, [shape_of(x)[d] for d in over], scales, sizes, keep_aspect_ratio_policy)
    taps = resizing.Filter(mode, nearest_mode, cubic_coeff_a, bool(exclude_outside))
    outside = []
    for number, (d, (size, scale)) in enumerate(zip(over, plans, strict=True)):
        n: Any = shape_of(x)[d]
        if transformation == "tf_crop_and_resize" and roi:
            ends = (emit.pick(roi, 0, at) for at in (number, number + len(over)))
            args = emit.arange(size), n - 1, size - 1, *ends
            at = emit.map(_cropped, *(emit.number(arg, "float64") for arg in args))
            last = emit.number(n - 1, "float64")
            beyond = emit.map(lambda at, last: apply("or", at < 0, at > last), at, last)
            outside.append(emit.reshape(beyond, replaced([1] * rank_of(x), d, size)))
        elif size == n and scale in (None, 1):
            continue
        else:
            at = resizing.sources(emit, transformation, n, size, scale)
        x = taps.apply(emit, x, d, at, min(scale or size / n, 1) if antialias else 1)
    for beyond in outside:
        x = emit(ew.where(beyond, like(extrapolation_value, x), x))
    return x


def _cropped(i: Expr, last: Expr, steps: Expr, start: Expr, end: Expr) -> Expr:
    spread = start * last + i * (end - start) * last / steps
    return te.select(steps > 0, spread, (start + end) / 2 * last)


def _plans(
    emit: Node, old: list[Any], scales: Known | None, sizes: Known | None, policy: str
) -> list[tuple[Dim, float | None]]:
    """For each axis its new size, and its scale unless that is the ratio of the sizes."""
    wanted = [] if sizes is None else emit.sizes(sizes)
    if wanted and policy != "stretch":
        scale = {"not_larger": min, "not_smaller": max}[policy](map(truediv, wanted, old))
        return [(int(scale * n + 0.5), scale) for n in old]
    if wanted or scales is None:
        return [(size, None) for size in wanted]
    pairs = zip(old, emit.numbers(scales), strict=True)
    return [(resizing.scaled_size(emit, n, scale), scale) for n, scale in pairs]


def Upsample(emit: Node, x: Value, scales: Known, *, mode: str = "nearest") -> Value:
    placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return Resize(emit, x, None, scales, mode=mode.replace("bilinear", "linear"), **placing)  # type: ignore[arg-type]


def GridSample(
    emit: Node,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    form = {"mode": mode.removeprefix("bi"), "padding": padding_mode}
    return emit(sampling.grid_sample(x, grid, corners=bool(align_corners), **form))


def RoiAlign(
    emit: Node,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    call = sampling.roi_align(
        *(x, rois, emit.conformed(batch_indices, shape_of(rois)[:1])),
        size=(output_height, output_width),
        samples=sampling_ratio,
        scale=spatial_scale,
        half_pixel=emit.opset >= 16 and coordinate_transformation_mode == "half_pixel",
        combine={"avg": "add", "max": "max"}[mode],
    )
    return emit(call)


def MaxUnpool(
    emit: Node,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    each = zip(shape_of(x)[2:], strides, kernel_shape, pads, pads[rank:], strict=False)
    shape = [*shape_of(x)[:2], *((n - 1) * s + k - a - b for n, s, k, a, b in each)]
    shape = emit.sizes(output_shape) if output_shape else shape
    zeros = emit.expand(like(0, x), [ix.product(shape)])
    flat = ScatterElements(emit, zeros, emit.reshape(indices, [-1]), emit.reshape(x, [-1]))
    return emit.reshape(flat, shape)


def Col2Im(
    emit: Node,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    return layers.fold_blocks(
        emit, x, emit.numbers(image_shape), emit.numbers(block_shape), strides, dilations, pads
    )
