"""Translates `F.interpolate`, with the sizes and the pixels that PyTorch's CPU kernels choose.

Those kernels round a scale to float32 first, and some ignore it when the size does not change.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontend.emitter import LARGEST_FOUND, dtype_of, rank_of, shape_of
from tilewright.frontend.resizing import PLAIN_DENOMINATOR, Filter, pass_order
from tilewright.frontend.torch.node import Node, Scalar, translates
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, select
from tilewright.ir.graph import Value
from tilewright.ir.index import Dim
from tilewright.ops.shapes import require

Sizes = Sequence[Scalar] | None
Scales = Sequence[float] | None
Rule = Callable[[Expr, Expr, Expr], Expr]  # where output i lies, given the sizes before and after

OPERATORS: list[str] = []
_SMALL_IMAGE = 128  # height plus width, up to which PyTorch takes its channels-last kernel


def _resizes(names: str, translate: Callable[..., Value]) -> None:
    OPERATORS.extend(names.split())
    translates(names)(translate)


def _axes(
    emit: Node, x: Value, sizes: Sizes, scales: Scales
) -> list[tuple[int, Dim, Dim, float | None]]:
    """Return the axes to resize, in turn, with their sizes before and after, and any scale."""
    before = shape_of(x)[2:]
    after = map(partial(_scaled, emit), before, scales) if scales else emit.shape(sizes or ())
    factors: Sequence[float | None] = list(scales) if scales else [None] * len(before)
    axes = list(zip(range(2, rank_of(x)), before, after, factors, strict=True))
    return [axes[d] for d in pass_order(before, [size for _, _, size, _ in axes])]


def _scaled(emit: Node, n: Dim, scale: float) -> Dim:
    """Return a size times a scale, truncated after rounding to float64, so that 10 × 0.6 is 6."""
    require(isinstance(scale, int | float), "A scale must be a fixed number.")
    if isinstance(n, int):
        return int(n * scale)
    if (exact := Fraction(scale)).denominator <= PLAIN_DENOMINATOR:
        return n * exact.numerator // exact.denominator
    size = emit.map(lambda n: te.cast(te.cast(n, "float64") * scale, "int64"), emit.number(n))
    return emit.size(size, math.ceil(ix.upper(n) * scale) or LARGEST_FOUND)


def _places(emit: Node, rule: Rule, n: Dim, size: Dim) -> Value:
    return emit.map(rule, *(emit.number(e, "float64") for e in (emit.arange(size), n, size)))


def _rounded(x: Expr, dtype: str) -> Expr:
    return te.cast(te.cast(x, dtype), "float64")


def _spacing(n: Expr, m: Expr, scale: float | None, corners: bool, dtype: str) -> Expr:
    """Return the distance in the input between neighbouring outputs."""
    if corners:
        return _rounded(select(m > 1, (n - 1) / (m - 1), 0), dtype)
    return _rounded(n / m if scale is None else te.const(1 / scale, "float64"), dtype)


def _takes_channels_last_kernel(emit: Node, sizes: Sequence[Dim]) -> Value:
    x = emit.example(0)
    # An ordinary comparison would add guards on the free sizes.
    is_stored_so = len(sizes) > 1 and statically_known_true((x.stride(1) == 1) & (x.shape[1] > 3))
    if is_stored_so or len(sizes) != 2:
        return emit.tensor(is_stored_so, "bool")
    return emit.map(lambda total: total <= _SMALL_IMAGE, emit.number(ix.total(sizes)))


def _nearest_pixels(
    emit: Node, n: Dim, size: Dim, scale: float | None, exact: bool, channels_last: Value
) -> Value:
    dtype = "float64" if emit.dtype == "float64" else "float32"

    def by_pixel(i: Expr, n: Expr, m: Expr) -> Expr:
        place = _rounded((i + 0.5 * exact) * _spacing(n, m, scale, False, "float32"), "float32")
        is_plain = apply("or", apply("eq", m, n), apply("eq", m, 2 * n))
        return place if exact else select(is_plain, i * n / m, place)

    def by_plane(i: Expr, n: Expr, m: Expr) -> Expr:
        place = (i + 0.5 * exact) * _spacing(n, m, scale, False, dtype)
        return _rounded(_rounded(place - 0.5, dtype) + 0.5 if exact else place, "float32")

    either = (_places(emit, rule, n, size) for rule in (by_pixel, by_plane))
    return emit.map(select, channels_last, *either)


def _rounding_is_harmless(n: Dim, size: Dim, scale: float | None) -> bool:
    """Return whether exact arithmetic picks PyTorch's pixels at every size of an axis."""
    factor = ix.upper(size) / max(ix.upper(n), 1) if scale is None else scale
    whole = max(factor, 1 / factor)
    if whole != int(whole) or (scale is None and size != n * int(factor)):
        return False
    i = np.arange(min(ix.upper(size), 1 << 22))
    return np.array_equal(np.floor(i / factor), np.floor(np.float32(i) * np.float32(1 / factor)))


def _exact_pixel(scale: float | None, i: Expr, n: Expr, m: Expr) -> Expr:
    return i * n / m if scale is None else i / scale


def _nearest(emit: Node, x: Value, sizes: Sizes, scales: Scales) -> Value:
    x, axes = emit.widened(x), _axes(emit, x, sizes, scales)
    kernel = _takes_channels_last_kernel(emit, [size for _, _, size, _ in axes])
    for d, n, size, scale in axes:
        if size == n and scale in (None, 1):
            continue
        if _rounding_is_harmless(n, size, scale):
            at = _places(emit, partial(_exact_pixel, scale), n, size)
        else:
            at = _nearest_pixels(emit, n, size, scale, False, kernel)
        x = Filter("nearest").apply(emit, x, d, at)
    return x


def _nearest_exact(emit: Node, x: Value, sizes: Sizes, scales: Scales) -> Value:
    axes = _axes(emit, x, sizes, scales)
    kernel = _takes_channels_last_kernel(emit, [size for _, _, size, _ in axes])
    for d, n, size, scale in axes:
        x = Filter("nearest").apply(emit, x, d, _nearest_pixels(emit, n, size, scale, True, kernel))
    return x


def _rounded_rule(scale: float | None, corners: bool, dtype: str) -> Rule:
    def rule(i: Expr, n: Expr, m: Expr) -> Expr:
        spacing = _spacing(n, m, scale, corners, dtype)
        return _rounded(spacing * i if corners else spacing * (i + 0.5) - 0.5, dtype)

    return rule


def _exact_rule(scale: float | None, corners: bool) -> Rule:
    """Return the rule for free sizes. It differs from PyTorch's only by float32 rounding."""
    if corners:
        return lambda i, n, m: i * (n - 1) / apply("max", m - 1, 1)
    return lambda i, n, m: (i + 0.5) / (m / n if scale is None else scale) - 0.5


def _copying_equal_sizes(emit: Node, at: Value, n: Dim, size: Dim, scale: float | None) -> Value:
    """Return `at`, or the identity when the scale is so near 1 that the size does not change."""
    if scale is None or not 1 < scale < 1 + 1 / max(ix.lower(n), 2):
        return at
    same = emit.map(lambda n, m: apply("eq", n, m), emit.number(n), emit.number(size))
    return emit.map(select, same, emit.number(emit.arange(size), "float64"), at)


def _floats(emit: Node, x: Value) -> Value:
    problem = f"Only floats can be interpolated, not {dtype_of(x)}. Convert the image first."
    require("float" in dtype_of(x), problem)
    return emit.widened(x)


def _smooth(mode: str, emit: Node, x: Value, sizes: Sizes, corners: bool, scales: Scales) -> Value:
    x = _floats(emit, x)
    for d, n, size, scale in _axes(emit, x, sizes, scales):
        if size == n and (mode == "linear" or corners or scale in (None, 1)):
            continue
        rule = _rounded_rule(scale, corners, emit.dtype)
        at = _places(emit, _exact_rule(scale, corners) if ix.leaves(n, size) else rule, n, size)
        at = _copying_equal_sizes(emit, at, n, size, scale) if mode == "linear" else at
        x = Filter(mode).apply(emit, x, d, at)
    return x


def _centre(spacing: Expr | float, dtype: str, i: Expr, n: Expr, m: Expr) -> Expr:
    return _rounded((i + 0.5) * spacing, dtype) - 0.5


def _free_centre(corners: bool, dtype: str, i: Expr, n: Expr, m: Expr) -> Expr:
    spacing = select(apply("eq", n, m), 1, _spacing(n, m, None, corners, dtype))
    return _centre(spacing, dtype, i, n, m)


def _free_shrink(corners: bool, dtype: str, n: Expr, m: Expr) -> Expr:
    return 1 / apply("max", _spacing(n, m, None, corners, dtype), 1)


def _antialiased(
    mode: str, emit: Node, x: Value, sizes: Sizes, corners: bool, scales: Scales
) -> Value:
    """Resize as Pillow does: the filter widens as the image shrinks, and stops at its edge."""
    x = _floats(emit, x)
    for d, n, size, scale in _axes(emit, x, sizes, scales):
        if size == n:
            continue
        shrink: float | Value
        if (scale is None or corners) and ix.leaves(n, size):
            at = _places(emit, partial(_free_centre, corners, emit.dtype), n, size)
            sizes_now = (emit.number(each, "float64") for each in (n, size))
            shrink = emit.map(partial(_free_shrink, corners, emit.dtype), *sizes_now)
        else:
            before, after = ix.upper(n) - corners, ix.upper(size) - corners
            spacing = 1 / scale if scale and not corners else before / after if after else 0
            spacing = float(np.array(spacing, emit.dtype))
            at = _places(emit, partial(_centre, spacing, emit.dtype), n, size)
            at, shrink = _copying_equal_sizes(emit, at, n, size, scale), 1 / max(spacing, 1)
        x = Filter(mode, cubic_a=-0.5, exclude_outside=True).apply(emit, x, d, at, shrink)
    return x


_resizes("upsample_nearest1d upsample_nearest2d upsample_nearest3d", _nearest)
_resizes(" ".join(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)), _nearest_exact)
_resizes("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", partial(_smooth, "linear"))
_resizes("upsample_bicubic2d", partial(_smooth, "cubic"))
_resizes("_upsample_bilinear2d_aa", partial(_antialiased, "linear"))
_resizes("_upsample_bicubic2d_aa", partial(_antialiased, "cubic"))
