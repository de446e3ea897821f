"""Schedules an algorithm that trades multiplications for additions.

Winograd and Strassen have one shape: encode tiles of the input, multiply each encoded point by
its own matrix of weights (encoded at build time), and decode the products into the output.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load, Op
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Kind
from tilewright.ir.prim import Stage
from tilewright.ir.structure import Contraction, is_constant
from tilewright.schedule.draft import Draft, inlined, still_read
from tilewright.schedule.knobs import Space, blended, ladder, sampled, typical
from tilewright.schedule.layout import Layout
from tilewright.schedule.plan import Loop, Nest, Schedule, computing
from tilewright.schedule.product import Product, block, choose_tile, streamed
from tilewright.schedule.simple import map_nest, spread
from tilewright.target import Target


@dataclass(frozen=True)
class Pass:
    """One step of encoding or decoding. Its axes are the tile, small ones, then the channel."""

    stage: Stage
    rolled: tuple[Axis, ...] = ()  # the small axes that no table depends on


@dataclass(frozen=True)
class Bilinear:
    encode: Sequence[Pass]
    weights: Stage  # over (points..., depth, column)
    product: Stage  # over (tile, points..., column)
    decode: Sequence[Pass]


@dataclass(frozen=True)
class Algorithm:
    name: str
    cost: float  # the time expected, as a fraction of the direct method's
    rewrite: Callable[[Sequence[Stage]], Bilinear]  # given the maps that feed the contraction


def is_real_product(stage: Stage, form: Contraction) -> bool:
    """Whether a contraction is a float32 sum of activations times weights."""
    assert stage.reduction is not None
    body = stage.reduction.body
    multiplies = isinstance(body, Op) and body.name == "mul" and body.dtype == "float32"
    plain = isinstance(body, Op) and set(body.args) == {form.left, form.right} and not form.batch
    weighted = is_constant(form.right) and not is_constant(form.left)
    # Tiles overhang, and only a store that has a dimension for each axis can clip them.
    clips = stage.is_plain
    return stage.reduction.combine == "add" and multiplies and plain and weighted and clips


def with_epilogue(
    last: Pass, original: Stage, position: Mapping[Axis, Dim], producers: Sequence[Stage]
) -> Pass:
    """The last pass of decoding, made to end as the original stage does, at its `position`."""
    assert original.reduction is not None
    hole = Buffer("hole", (), original.reduction.dtype)
    epilogue = inlined(expr.swap(original.value, original.reduction, hole[()]), producers)
    value = expr.rewrite_loads(
        epilogue, lambda load: last.stage.value if load.buffer is hole else load, position
    )
    store = tuple(ix.substitute(index, position) for index in original.store)
    return Pass(Stage(original.buffer, last.stage.axes, store, value), last.rolled)


def relative_cost(
    target: Target, direct: Dim, tiles: Dim, points: int, depth: int, columns: int, additions: float
) -> float:
    """`direct` counts the plain method's multiply-adds, `additions` those to code one point."""
    # With fewer rows, fetching a weight from memory outlasts its use.
    rows_to_hide_weights = max(10, target.vector_bytes * 5 // 16)

    def cost(direct: int, tiles: int) -> float:
        multiplying = max(tiles, rows_to_hide_weights) * points * depth * columns
        coding = tiles * points * (depth + columns) * additions
        # At the smallest sizes the plain method waits for its weights too.
        return min((multiplying + coding) / max(direct, 1), 3)

    return blended([cost(*sizes) for sizes in sampled(direct, tiles)])


def schedule_bilinear(
    draft: Draft, producers: Sequence[Stage], algorithm: Bilinear, space: Space
) -> Schedule:
    product = algorithm.product
    tile_axis, *points, column = product.axes
    (depth_axis,) = product.reduce_axes
    tiles, columns, depth = (typical(a.extent) for a in (tile_axis, column, depth_axis))
    count = math.prod(axis.high + 1 for axis in points)
    room = space.target.l2_bytes // 8  # half the cache, in elements
    tile = choose_tile(space, product.buffer.dtype, tile_axis.extent, column)

    # A band of tiles is encoded, multiplied and decoded while it is in the cache. But each band
    # reads all the weights, so large weights call for few bands.
    heavy = count * depth * columns > 4 * room
    band = 64 if heavy else max(room / (count * max(depth, columns)), 24)
    wanted = max(tiles / band, space.threads if tiles >= 24 * space.threads else 1)
    row_parts = space.count("row_parts", ladder(max(tiles // 4, 1)), wanted)
    rows = block(tile_axis.extent, row_parts, tile.rows)
    uneven = space.threads > 1 and row_parts < 4 * space.threads and row_parts % space.threads > 0
    wanted = max(min(rows, tiles) * count * columns / room, 4 * space.threads * uneven)
    column_parts = space.count("column_parts", ladder(-(-columns // 16)), wanted)
    width = block(column.extent, column_parts, tile.columns)

    encoded = algorithm.encode[-1].stage
    assert product.reduction is not None
    left, right = (
        e for b in (encoded, algorithm.weights) for e in product.loads if e.buffer is b.buffer
    )
    draft.prepared.append(algorithm.weights)
    form = Contraction(right, left, (tile_axis,), column, tuple(points))
    multiply, _ = Product(product, form, tile, {tile_axis: rows, column: width}).nest(space, draft)
    if space.flag("warm", tiles * count * columns > 4 * room):
        multiply = replace(multiply, warm=_to_warm(product, algorithm.decode[-1].stage))
    by_point = Layout.ordered([*range(1, len(points) + 1), 0, len(points) + 1])
    draft.layouts |= {encoded.buffer: by_point, product.buffer: by_point}

    encode = _coder(algorithm.encode, space.within("encode"))
    decode = _coder(algorithm.decode, space.within("decode"))
    passes = (step.stage for step in (*algorithm.encode, *algorithm.decode))
    first = [map_nest(stage, space.fixed()) for stage in still_read(producers, *passes)]
    outer = [Loop(decode.stage.axes[0], rows, Kind.PARALLEL)]
    if space.flag("encode_first", uneven):
        first.append(encode)
        outer.append(Loop(decode.stage.axes[-1], width, Kind.PARALLEL, (multiply,)))
    else:
        outer = [
            *computing(outer, encode),
            Loop(decode.stage.axes[-1], width, producers=(multiply,)),
        ]
    return draft.finish(*(spread(nest, Kind.PARALLEL) for nest in first), decode.inside(*outer))


def _to_warm(product: Stage, last: Stage) -> tuple[Load, ...]:
    """The product of each point fetches ahead for one of the tile's outputs."""
    points, outputs = product.axes[1:-1], last.axes[1:-1]
    shape = [axis.extent for axis in outputs]
    number = ix.flatten(points, [axis.extent for axis in points]) % ix.product(shape)
    at = dict(zip(outputs, ix.unflatten(number, shape), strict=True))
    return tuple(e.buffer[[ix.substitute(i, at) for i in e.indices]] for e in streamed(last))


def _coder(passes: Sequence[Pass], space: Space) -> Nest:
    """All the passes over one tile and a few channels, before the next channels."""
    last = passes[-1].stage
    lanes = space.lanes(last.buffer.dtype, last.axes[-1].extent)
    vectors = space.choose(
        "vectors", (1, 2, 4), 4 if expr.cost(last.value) > 12 else 1 + (len(passes) == 1)
    )
    group = space.choose("group", (8, 32), 8)

    def nest(step: Pass) -> Nest:
        tile, *_, channel = step.stage.axes
        loops = (Loop(tile), *map(Loop, step.rolled), Loop(channel, lanes * vectors))
        return Nest(step.stage, loops, channel, lanes)

    *earlier, final = map(nest, passes)
    if not earlier:
        return final
    return final.inside(
        Loop(last.axes[0]), Loop(last.axes[-1], lanes * group, producers=tuple(earlier))
    )
