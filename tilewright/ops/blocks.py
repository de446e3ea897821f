"""These operators put an image together again, from its blocks or from their maxima."""

from collections.abc import Sequence

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, Load, guard, select
from tilewright.ir.index import Axis, Dim
from tilewright.ir.script import Script
from tilewright.ir.te import Tensor
from tilewright.ops.movement import position
from tilewright.ops.shapes import operator, require


@operator
def fold_blocks(
    x: Tensor,
    *,
    image: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[int],
) -> Tensor:
    """Sum `x`, which is [batch, channels, *block, *positions], into images without their padding.

    Pixels that lie whole strides apart take the same taps of neighbouring blocks. So each such
    phase is summed along the positions, and the phases are interleaved afterwards.
    """
    rank = len(image)

    def source(d: int, phase: Dim, step: Dim) -> tuple[Axis, Dim, Dim, Expr]:
        """Return the axis of a pixel's terms, their taps and positions, and whether they exist."""
        stride, gap, taps = strides[d], dilations[d], ix.upper(x.shape[2 + d])
        if stride == 1:
            tap = te.axis(taps, "w")
            return tap, tap, step + before[d] - tap * gap, guard()
        ahead = (before[d] + stride - 1) // stride
        term = te.axis(max(ahead + ((taps - 1) * gap - before[d]) // stride + 1, 1), "w")
        offset = phase + before[d] + (term - ahead) * stride
        return term, offset // gap, step + ahead - term, guard(-(offset % gap))

    def total(n: Dim, c: Dim, *at: Dim) -> Expr:
        each = (source(d, at[d], at[rank + d]) for d in range(rank))
        axes, taps, positions, conditions = zip(*each, strict=True)
        value = te.read(x, (n, c, *taps, *positions))
        for exists in conditions:
            value = select(exists, value, 0)
        return te.reduce("add", axes, value)

    def pixel(n: Dim, c: Dim, *at: Dim) -> Expr:
        pairs = list(zip(at, strides, strict=True))
        return phases[(n, c, *(i % s for i, s in pairs), *(i // s for i, s in pairs))]

    steps = map(ix.ceil_div, image, strides)
    phases = te.compute((*x.shape[:2], *strides, *steps), total, "fold")
    return te.compute((*x.shape[:2], *image), pixel, "image")


@operator
def unpool(x: Tensor, places: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    """Return zeros, but for the elements of `x`. `places` counts through the whole result."""
    require(x.shape == places.shape, "The indices and the values differ in shape.")
    result, script, size = te.placeholder(shape, x.dtype, "unpool"), Script(), ix.product(shape)
    ones = next((d for d, n in enumerate(shape) if n != 1), 0)

    def element(offset: Dim) -> Load:
        """Leave out any leading sizes of 1, so that the divisions cancel even at free sizes."""
        return result[(*[0] * ones, *ix.unflatten(offset, shape[ones:]))]

    with script.each(size) as (i,):
        script.set(element(i), 0)
    # A bad index is diverted to element 0, so there must be one.
    with script.when(guard(size - 1)), script.each(*x.shape) as at:
        script.set(element(position(places[at], size)), x[at])
    return script.define([result])
