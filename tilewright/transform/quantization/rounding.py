"""Quantises a product's input at run time, with a scale for each row, pixel, image or block."""

from dataclasses import replace

from tilewright.ir.graph import Value, tensor_type
from tilewright.ops import movement, packed, row_scales
from tilewright.transform.quantization.product import NO_BIAS, NO_ZERO, Product, Quantized

# By Cauchy and Schwarz, rows and columns whose codes have these norms cannot overflow an int32 sum.
ROW_NORM, COLUMN_NORM = 32000, 65000


def rounded(
    product: Product, x: Value, kind: str | None, form: packed.Format | None, top: int = 255
) -> Quantized:
    """Round `x` to a `kind` as in `Variant.operands`. `form` is that of packed weights, or None.

    Unsigned bytes go up to `top`.
    """
    if kind is None or kind in ("bfloat16", tensor_type(x).dtype):  # these need no scale
        return Quantized(product.cast(x, kind) if kind else x)
    if form:
        return _in_blocks(product, x, form)
    emit, (x, rows) = product.emit, _rows(product, product.cast(x, "float32"))
    if kind == "float16":
        scale = emit(row_scales.half_scales(x, **rows))
        return Quantized(emit(row_scales.to_halves(x, scale)), scale)
    if kind == "int16":
        scale = emit(row_scales.norm_scales(x, norm=ROW_NORM, **rows))
        return Quantized(emit(row_scales.to_codes(x, scale, NO_BIAS, dtype="int16")), scale)
    ranges = emit(row_scales.byte_ranges(x, top=top, **rows))
    *shape, _ = tensor_type(ranges).shape
    halves = (emit(movement.slice_(ranges, axis=len(shape), start=n, size=1)) for n in range(2))
    scale, zero = (emit(movement.reshape(half, shape=tuple(shape))) for half in halves)
    x = product.padded(x, NO_ZERO)  # so that the padding gets its image's zero point
    return Quantized(emit(row_scales.to_bytes(x, scale, zero, top=top)), scale, zero)


def _rows(product: Product, x: Value) -> tuple[Value, dict[str, object]]:
    """Return the rows of `x` that a product reads, with their axis and the axes that share a scale.

    All pixels of an image share one if windows overlap, since a sum then covers several.
    """
    if not (window := product.window):
        return x, {"axis": -1, "shared": ()}
    pixels = tuple(range(2, 2 + len(window.size)))
    if set(window.size) != {1} or any((*window.before, *window.after)):
        return x, {"axis": 1, "shared": pixels}
    for axis, step in zip(pixels, window.strides, strict=True):
        size = (tensor_type(x).shape[axis] + step - 1) // step
        x = product.emit(movement.slice_(x, axis=axis, start=0, size=size, step=step))
    product.window = replace(window, strides=(1,) * len(pixels))
    return x, {"axis": 1, "shared": ()}


def _in_blocks(product: Product, x: Value, form: packed.Format) -> Quantized:
    """Return `x` as signed bytes that lie by group and block, if the packed matrix admits that."""
    if not (block := form.input_block):
        return Quantized(x)
    shape = *tensor_type(x).shape[:-1], form.groups, form.group // block, block
    x = product.emit(movement.reshape(product.in_whole_groups(x, form), shape=shape))
    care = {"any_magnitude": product.any_magnitude}
    scale = product.emit(row_scales.signed_byte_scales(x, **care))
    codes = row_scales.to_codes(x, scale, NO_BIAS, dtype="int8", **care)
    return Quantized(product.emit(codes), scale)
