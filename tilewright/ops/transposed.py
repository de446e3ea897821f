"""A transposed convolution runs as a plain one for each phase of its stride, then interleaves.

So it multiplies no inserted zeros, and is scheduled as any convolution is.
"""

import math
from collections.abc import Sequence

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Expr, guard
from tilewright.ir.index import Dim
from tilewright.ir.te import Tensor
from tilewright.ops.movement import transposed
from tilewright.ops.shapes import operator


@operator
def phase_weights(
    w: Tensor, *, strides: Sequence[int], dilations: Sequence[int], groups: int
) -> Tensor:
    """Rearrange weights of [channels, filters of a group, *taps] by group, phase and filter."""
    depth, filters = w.shape[0] // groups, w.shape[1]
    each = zip(w.shape[2:], strides, dilations, strict=True)
    taps = [ix.ceil_div((k - 1) * d + 1, s) for k, s, d in each]

    def element(number: Dim, c: Dim, *at: Dim) -> Expr:
        group, *phases, f = ix.unflatten(number, (groups, *strides, filters))
        each = zip(phases, strides, taps, at, strict=True)
        reach = [phase + s * (n - 1 - t) for phase, s, n, t in each]
        pairs = list(zip(reach, dilations, strict=True))
        value = te.read(w, (group * depth + c, f, *(r // d for r, d in pairs)))
        return te.select(guard(*(-(r % d) for r, d in pairs)), value, 0)

    return te.compute((groups * math.prod(strides) * filters, depth, *taps), element, "phases")


@operator
def interleave(
    x: Tensor, *, strides: Sequence[int], groups: int, starts: Sequence[Dim], size: Sequence[Dim]
) -> Tensor:
    """Interleave the phases into one image, and crop it to `size` from `starts` on."""
    filters = x.shape[1] // (groups * math.prod(strides))

    def element(n: Dim, *rest: Dim) -> Expr:
        *at, f = rest
        places = [(i + start, s) for i, start, s in zip(at, starts, strides, strict=True)]
        phases = (f // filters, *(i % s for i, s in places), f % filters)
        number = ix.flatten(phases, (groups, *strides, filters))
        return te.read(x, (n, number, *(i // s for i, s in places)))

    result = te.compute((x.shape[0], *size, groups * filters), element, "interleave")
    return transposed(result, (0, x.rank - 1, *range(1, x.rank - 1)))
