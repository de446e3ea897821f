"""Translates the ONNX operators that resample images, or reassemble them from blocks."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.frontend import layers, resizing
from tilewright.frontend.emitter import Known, dtype_of, like, rank_of, shape_of
from tilewright.frontend.onnx import coordinates
from tilewright.frontend.onnx.node import Node
from tilewright.ir import index as ix
from tilewright.ir.graph import Value
from tilewright.ops import blocks, movement, regions, sampling
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import axis_number, replaced, require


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
    transformation, dtype = coordinate_transformation_mode, dtype_of(x)
    require(nearest_mode in resizing.ROUNDING, f"There is no nearest_mode {nearest_mode!r}.")
    if emit.opset < 11:
        scales, transformation, nearest_mode = scales or roi, "asymmetric", coordinates.BY_SCALE
    over = [axis_number(a, rank_of(x)) for a in (range(rank_of(x)) if axes is None else axes)]
    old = [shape_of(x)[d] for d in over]
    plans = coordinates.plans(emit, old, scales, sizes, keep_aspect_ratio_policy)
    require(mode in sampling.TAPS, f"There is no mode {mode!r}.")
    require(mode == "nearest" or dtype != "bool", "Booleans cannot be interpolated. Cast them.")
    outside = []
    for number in resizing.pass_order(old, [plan.after for plan in plans]):
        d, plan, rounding = over[number], plans[number], nearest_mode
        if transformation == "tf_crop_and_resize" and roi:
            ends = [emit.pick(roi, 0, at) for at in (number, number + len(over))]
            nearest = rounding if mode == "nearest" else None
            at, beyond = coordinates.cropped(emit, plan, ends, nearest)
            outside.append(emit.reshape(beyond, replaced([1] * rank_of(x), d, plan.after)))
        elif plan.is_identity:
            continue
        elif mode == "nearest":
            at, rounding = coordinates.nearest_places(emit, transformation, rounding, plan)
        else:
            at = coordinates.places(emit, transformation, plan)
        taps = resizing.Filter(mode, rounding, cubic_coeff_a, bool(exclude_outside))
        shrink = coordinates.antialias_scale(emit, plan) if antialias else 1
        x = taps.apply(emit, x, d, at, shrink)
    for beyond in outside:
        x = emit(ew.where(beyond, like(extrapolation_value, x), x))
    if dtype_of(x) != dtype and (antialias or mode == "cubic"):  # else ONNX Runtime truncates
        x = emit(ew.round_even(x))
    return emit.cast(x, dtype)


def Upsample(emit: Node, x: Value, scales: Known, *, mode: str = "nearest") -> Value:
    return Resize(replace(emit, opset=10), x, None, scales, mode=mode.replace("bilinear", "linear"))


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
    if rank_of(x) == rank_of(grid) > 2:
        grid = emit.conformed(grid, (shape_of(x)[0], *shape_of(grid)[1:-1], rank_of(x) - 2))
    return emit(sampling.grid_sample(x, grid, corners=bool(align_corners), **form))


def AffineGrid(emit: Node, theta: Value, size: Known, *, align_corners: int = 0) -> Value:
    batch, _, *image = emit.sizes(size)
    theta = emit.conformed(theta, (batch, len(image), len(image) + 1))
    return emit(sampling.affine_grid(theta, image=tuple(image), corners=bool(align_corners)))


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
    rois = emit.conformed(rois, (*shape_of(rois)[:1], 4))
    call = regions.roi_align(
        *(x, rois, emit.conformed(batch_indices, shape_of(rois)[:1])),
        size=(output_height, output_width),
        samples=sampling_ratio,
        scale=spatial_scale,
        half_pixel=emit.opset >= 16 and coordinate_transformation_mode == "half_pixel",
        combine={"avg": "add", "max": "max"}[mode],
    )
    return emit(call)


def CenterCropPad(
    emit: Node, x: Value, shape: Known, *, axes: Sequence[int] | None = None
) -> Value:
    sizes, rank = list(shape_of(x)), rank_of(x)
    for axis, size in zip(range(rank) if axes is None else axes, emit.sizes(shape), strict=True):
        sizes[axis_number(axis, rank)] = size
    gaps = [n - size for n, size in zip(shape_of(x), sizes, strict=True)]
    starts = tuple(ix.maximum(gap, 0) // 2 - ix.maximum(-gap, 0) // 2 for gap in gaps)
    return emit(movement.window(x, starts=starts, shape=tuple(sizes), steps=(1,) * rank))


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
    return emit(blocks.unpool(x, emit.conformed(indices, shape_of(x)), shape=tuple(shape)))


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
    image, block = emit.numbers(image_shape), emit.numbers(block_shape)
    return layers.fold_blocks(emit, x, image, block, strides, dilations, pads)
