"""This operator pools regions of images into bins of a fixed number, as `RoiAlign` does."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir import te
from tilewright.ir.expr import Expr, apply, identity, select
from tilewright.ir.index import Dim
from tilewright.ir.script import Script
from tilewright.ir.te import Tensor
from tilewright.ops.movement import transposed
from tilewright.ops.sampling import clamp, linear_weight, weighted
from tilewright.ops.shapes import operator, require

_MOST_SAMPLES = 1 << 12  # along one side of a bin, so that a huge region takes bounded time
_LANES = 16  # so many channels are taken as one vector


@dataclass(frozen=True)
class _Side:
    """A side says where a region's bins lie along one axis of an image of `size` pixels."""

    start: Expr
    step: Expr
    size: Dim

    def tap(self, at: Dim, sample: Expr, count: Expr, upper: Dim) -> tuple[Expr, Expr]:
        """Return the lower or the upper pixel around a sample of a bin, and its weight."""
        n, offset = (te.index(each, self.start.dtype) for each in (self.size, upper))
        place = self.start + (te.index(at, n.dtype) + (sample + 0.5) / count) * self.step
        seen, place = apply("and", place >= -1, place <= n), clamp(place, 0, n - 1)
        low = apply("floor", place)
        return low + offset, select(seen, linear_weight(place - low, upper), 0)


@operator
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    size: tuple[int, int],
    samples: int,
    scale: float,
    half_pixel: bool,
    combine: str,
) -> Tensor:
    """Pool each region's bins from `samples`² bilinear samples, or one per pixel if that is 0."""
    require(x.rank == 4 and rois.shape == (*images.shape, 4), "The regions do not fit the images.")

    def side(region: Dim, d: int) -> _Side:
        low, high = (rois[region, at - d] * scale - 0.5 * half_pixel for at in (1, 3))
        length = high - low if half_pixel else apply("max", high - low, 1)
        return _Side(low, length / size[d], x.shape[2 + d])

    def element(region: Dim, c: Dim, *at: Dim) -> Expr:
        count, axes, pixels, weights = te.const(samples, x.dtype), [], [], []
        for d in range(2):
            sample, upper = te.axis(samples, "s"), te.axis(2, "w")
            pixel, weight = side(region, d).tap(at[d], te.index(sample, x.dtype), count, upper)
            axes += [sample, upper]
            pixels.append(te.clamped(pixel, x.shape[2 + d]))
            weights.append(weight)
        value = x[(te.checked(images[region], x.shape[0]), c, *pixels)]
        total = te.reduce(combine, axes, weighted(weights[0] * weights[1], value))
        return total * (1 / samples**2) if combine == "add" else total

    if samples <= 0:
        return _pooled_by_pixel(x, images, size, side, combine)
    return te.compute((rois.shape[0], x.shape[1], *size), element, "roi_align")


def _pooled_by_pixel(
    x: Tensor, images: Tensor, size: Sequence[int], side: Callable[[Dim, int], _Side], combine: str
) -> Tensor:
    """Pool with as many samples as each region needs. That takes loops whose ends are data."""
    channels, script = x.shape[1], Script()
    result = te.placeholder((images.shape[0], *size, channels), x.dtype, "roi_align")
    axes, (region, *at) = te.grid(result.shape[:-1])

    def for_channels(update: Callable[[Dim], None]) -> None:
        vectors = channels // _LANES
        if vectors != 0:
            with script.each(vectors) as (v,):
                start = te.index(v * _LANES)
                with script.lanes(start, _LANES, channels) as c:
                    update(c)
        with script.each(channels % _LANES) as (c,):
            update(vectors * _LANES + c)

    def add_sample(c: Dim) -> None:
        terms = []
        for (p, u), (q, v) in itertools.product(*taps):
            pixel = te.clamped(p, x.shape[2]), te.clamped(q, x.shape[3])
            terms.append(weighted(u * v, x[(image, c, *pixel)]))
        total = terms[0]
        for term in terms[1:]:
            total = apply(combine, total, term)
        script.set(result[(region, *at, c)], total, combine)

    def taps_of(d: int, sample: Expr) -> list[tuple[Expr, Expr]]:
        pairs = (sides[d].tap(at[d], sample, counts[d], upper) for upper in range(2))
        return [(script.variable(pixel), script.variable(weight)) for pixel, weight in pairs]

    sides = [side(region, d) for d in range(2)]
    counts = [script.variable(clamp(apply("ceil", each.step), 0, _MOST_SAMPLES)) for each in sides]
    image = te.checked(script.variable(images[region]), x.shape[0])
    count = counts[0] * counts[1]
    start = select(count > 0, identity(combine, x.dtype), 0)
    for_channels(lambda c: script.set(result[(region, *at, c)], start))
    row = script.variable(te.const(0, x.dtype))
    with script.as_long_as(row < counts[0]):
        rows, column = taps_of(0, row), script.variable(te.const(0, x.dtype))
        with script.as_long_as(column < counts[1]):
            taps = rows, taps_of(1, column)
            for_channels(add_sample)
            script.set(column, 1, "add")
        script.set(row, 1, "add")
    if combine == "add":
        share = script.variable(select(count > 0, 1 / count, 0))
        for_channels(lambda c: script.set(result[(region, *at, c)], share, "mul"))
    return transposed(script.define([result], axes), (0, 3, 1, 2))
