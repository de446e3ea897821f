"""ONNX's Resize. Which elements each output reads, and how much of each, is worked out here."""

import math
from collections.abc import Callable
from operator import truediv
from typing import Any

import numpy as np

from tilewright.frontend.onnx.emitter import Emitter, Known, numbers, rank_of, shape_of
from tilewright.ir.graph import Constant, Value, tensor_type
from tilewright.ops import movement
from tilewright.ops.shapes import axis_number, require

_ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


def Resize(
    emit: Emitter,
    x: Value,
    roi: Value | None = None,
    scales: Known | None = None,
    sizes: Known | None = None,
    *,
    axes: Known | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Value:
    if emit.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    require(
        coordinate_transformation_mode != "tf_crop_and_resize",
        "tf_crop_and_resize is not supported.",
    )
    over = [
        axis_number(a, rank_of(x)) for a in (range(rank_of(x)) if axes is None else numbers(axes))
    ]
    old = [shape_of(x)[d] for d in over]
    plans = _plans(
        old,
        [] if scales is None else numbers(scales),
        [] if sizes is None else numbers(sizes),
        keep_aspect_ratio_policy,
    )
    for d, (n, size, scale) in ((d, plan) for d, plan in zip(over, plans, strict=True) if plan):
        at = _source(coordinate_transformation_mode, n, size, scale)
        if mode == "nearest":
            picks = np.clip(_ROUNDING[nearest_mode](at), 0, n - 1).astype(np.int64)
            x = emit(movement.gather(x, Constant(picks), axis=d))
            continue
        dtype = tensor_type(x).dtype
        require(dtype.startswith("float"), f"Only floats can be interpolated, not {dtype}.")
        squeeze = min(scale, 1) if antialias else 1
        reach = math.ceil({"linear": 1, "cubic": 2}[mode] / squeeze)
        taps = np.floor(at)[:, None].astype(np.int64) + np.arange(1 - reach, 1 + reach)
        weights = _kernel(mode, abs(taps - at[:, None]) * squeeze, cubic_coeff_a)
        weights *= (taps >= 0) & (taps < n) if exclude_outside else 1
        weights /= weights.sum(axis=1, keepdims=True)
        tables = Constant(np.clip(taps, 0, n - 1)), Constant(weights.astype(dtype))
        x = emit(movement.resample(x, *tables, axis=d))
    return x


def _plans(
    old: list[Any], scales: list[float], sizes: list[Any], policy: str
) -> list[tuple[int, int, float] | None]:
    """For each axis that changes: its size before and after, and its scale."""
    if sizes and policy != "stretch":
        scale = {"not_larger": min, "not_smaller": max}[policy](map(truediv, sizes, old))
        return [(n, int(scale * n + 0.5), scale) for n in old]
    plans: list[tuple[int, int, float] | None] = []
    given: list[Any] = sizes or scales
    for n, wanted in zip(old, given, strict=True):
        if wanted == (n if sizes else 1):
            plans.append(None)
            continue
        require(
            isinstance(n + wanted, int | float),
            "A free dimension cannot be resized. Fix it with --dim.",
        )
        plans.append((n, wanted, wanted / n) if sizes else (n, int(n * wanted), wanted))
    return plans


def _source(mode: str, n: int, size: int, scale: float) -> np.ndarray:
    """Where each output lies in the input."""
    at = np.arange(size, dtype=float)
    centred = (at + 0.5) / scale - 0.5
    sources: dict[str, np.ndarray] = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (n - size / scale) / 2,
        "pytorch_half_pixel": centred * (size > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
        "asymmetric": at / scale,
        "align_corners": at * (n - 1) / max(size - 1, 1),
    }
    return sources[mode]


def _kernel(mode: str, distance: np.ndarray, a: float) -> np.ndarray:
    if mode == "linear":
        return np.where(distance < 1, 1 - distance, 0)
    near, far = (
        np.polyval([a + 2, -a - 3, 0, 1], distance),
        a * np.polyval([1, -5, 8, -4], distance),
    )
    return np.where(distance <= 1, near, far * (distance < 2))
