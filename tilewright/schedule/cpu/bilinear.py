"""This rule runs Winograd or Strassen in strips of tiles, each of which stays in the cache."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.loops import Kind
from tilewright.ir.prim import Stage, rebind
from tilewright.ir.sizes import typical
from tilewright.ir.structure import Contraction
from tilewright.schedule.algorithms.bilinear import Bilinear, Pass
from tilewright.schedule.builder import ScheduleBuilder, moved, still_read
from tilewright.schedule.cpu.product import Product, RegisterTile, block, choose_tile, streamed
from tilewright.schedule.cpu.simple import TASKS_PER_THREAD, map_nest, parallelize
from tilewright.schedule.knobs import Space, part_counts, typical_points
from tilewright.schedule.layout import LINE, Layout
from tilewright.schedule.plan import Fallback, Loop, Nest, Schedule, compute_at

# These bounds on the defaults were found by measurement.
_UNCACHED = 4  # weights or products of more than so many cache budgets come from memory
_STRIP_FOR_LARGE_WEIGHTS = 64  # a strip has so many tiles if the weights come from memory
_SMALLEST_STRIP, _SMALLEST_PART = 24, 4  # a strip's fewest tiles: by default, and among the options
_LONG_TRANSFORM = 12  # a costlier transform takes several vectors at once, to hide its latency
_GATHERED_VECTORS = 4  # a costly input takes so many at once, for the same reason


def schedule_bilinear(
    builder: ScheduleBuilder,
    producers: Sequence[Stage],
    algorithm: Bilinear,
    finish: Sequence[Stage],
    space: Space,
) -> Schedule:
    """Schedule an algorithm, and then the maps in `finish`, which take its staged results."""
    product = algorithm.product
    tile_axis, *points, column = product.axes
    *pieces, depth_axis = product.reduce_axes
    tiles, columns, depth = (typical(a.extent) for a in (tile_axis, column, depth_axis))
    count = math.prod(axis.high + 1 for axis in points)
    budget = space.cache_budget
    tile = choose_tile(space, product.buffer.dtype, tile_axis.extent, column)

    # A strip of tiles is encoded, multiplied and decoded while it is in the cache. But each strip
    # reads all the weights, so large weights call for few strips.
    heavy = count * typical_points(pieces) * depth * columns > _UNCACHED * budget
    fitting = budget / (count * max(depth, columns))
    strip = _STRIP_FOR_LARGE_WEIGHTS if heavy else max(fitting, _SMALLEST_STRIP)
    wanted = max(tiles / strip, space.threads if tiles >= _SMALLEST_STRIP * space.threads else 1)
    row_parts = space.count("row_parts", part_counts(max(tiles // _SMALLEST_PART, 1)), wanted)
    rows = block(tile_axis.extent, row_parts, tile.rows)
    balanced = TASKS_PER_THREAD * space.threads
    uneven = space.threads > 1 and row_parts < balanced and row_parts % space.threads > 0
    wanted = max(min(rows, tiles) * count * columns / budget, balanced * uneven)
    column_parts = space.count("column_parts", part_counts(-(-columns // LINE)), wanted)
    width = block(column.extent, column_parts, tile.columns)

    encoded, weights = algorithm.encode[-1].stage, algorithm.prepare[-1]
    left, right = (e for s in (encoded, weights) for e in product.loads if e.buffer is s.buffer)
    builder.prepared += algorithm.prepare
    builder.layouts |= {s.buffer: Layout.dense(len(s.axes)) for s in algorithm.prepare[:-1]}
    form = Contraction(right, left, (tile_axis,), column, tuple(points))
    blocks = {tile_axis: rows, column: width}
    multiply, _ = Product(product, form, tile, blocks).nest(space, builder)
    # A chain writes its outputs in order, which the hardware prefetches best.
    if space.flag("warm", tiles * count * columns > _UNCACHED * budget and not algorithm.gather):
        multiply = replace(multiply, warm=_prefetched(product, algorithm.decode[-1].stage))
    by_point = Layout.ordered([*range(1, len(points) + 1), 0, len(points) + 1])
    builder.layouts |= {encoded.buffer: by_point, product.buffer: by_point}

    peaks, *sizes = algorithm.measure
    for stage in (*algorithm.measure, *algorithm.judge):  # their vectors run across tiles
        builder.layouts[stage.buffer] = Layout.ordered([*range(1, len(stage.axes)), 0])
    measure = [_peaks_nest(peaks, space.fixed()), *(_across_tiles(s, space) for s in sizes)]
    judge = [_across_tiles(stage, space) for stage in algorithm.judge]
    if algorithm.gather:
        shared = [*(_gather_nest(stage, space.fixed()) for stage in algorithm.gather), *measure]
        over_tiles = Loop(encoded.axes[0])
    else:  # a tile is measured just before it is encoded, so that it is fetched once
        shared, over_tiles = [], Loop(tile_axis, companions=tuple(measure))
    encode = [*shared, _transform_nest(algorithm.encode, over_tiles, space.within("encode"))]
    judged = Loop(tile_axis, fallback=_fallback(algorithm, builder.prepared[-1].buffer, tile))
    decode = _transform_nest(algorithm.decode, judged, space.within("decode"))

    passes = (each.stage for each in (*algorithm.encode, *algorithm.decode))
    feeding = still_read(producers, *algorithm.gather, *passes, *finish)
    first, last = (
        [parallelize(map_nest(stage, space.fixed()), Kind.PARALLEL) for stage in maps]
        for maps in (feeding, finish)
    )
    outer = [Loop(tile_axis, rows, Kind.PARALLEL)]
    if space.flag("encode_first", uneven):
        first += (nest.inside(Loop(nest.loops[0].axis, 1, Kind.PARALLEL)) for nest in encode)
        outer.append(Loop(column, width, Kind.PARALLEL, (*judge, multiply)))
    else:
        outer = list(compute_at(outer, *encode, *judge))
        outer.append(Loop(column, width, producers=(multiply,)))
    return builder.finish(*first, decode.inside(*outer), *last)


def _gather_nest(stage: Stage, space: Space) -> Nest:
    lanes = space.lanes(stage.buffer.dtype, stage.axes[-1].extent)
    return _pass_nest(Pass(stage, stage.axes[1:-1]), lanes, _GATHERED_VECTORS)


def _peaks_nest(stage: Stage, space: Space) -> Nest:
    """Return the nest that finds a tile's largest values along the depth, one line at a time."""
    *outer, depth = stage.reduce_axes
    lanes = space.lanes(stage.buffer.dtype, depth.extent)
    # Several vectors in one turn share the tests for padding, if the registers can hold them.
    fitting = space.target.registers // typical(stage.axes[-1].extent)
    vectors = space.count("vectors", (1, 2, 4), fitting)
    loops = *map(Loop, (*stage.axes[:-1], *outer)), Loop(depth, lanes * vectors)
    return Nest(stage, loops, depth, lanes)


def _across_tiles(stage: Stage, space: Space) -> Nest:
    tile, *others = stage.axes
    lanes = space.fixed().lanes(stage.buffer.dtype, tile.extent)
    loops = Loop(tile, lanes), *map(Loop, (*others, *stage.reduce_axes[:-1]))
    return Nest(stage, loops, tile, lanes)


def _fallback(algorithm: Bilinear, panels: Buffer, tile: RegisterTile) -> Fallback:
    """Return the direct method for one tile, in short code, since it seldom runs."""
    direct, moved = algorithm.direct, {algorithm.prepare[-1].buffer: panels}
    *outputs, column = direct.axes
    nests = (_pass_nest(each, tile.lanes, 1) for each in algorithm.recover)
    *earlier, last = (replace(nest, stage=rebind(nest.stage, moved)) for nest in nests)
    recover = replace(last, loops=(*compute_at(last.loops[:1], *earlier), *last.loops[1:]))
    by_panel = Loop(column, tile.columns, producers=(recover,))
    loops = by_panel, *map(Loop, (*outputs, *direct.reduce_axes))
    return Fallback(algorithm.judge[-1].read > 0, Nest(direct, loops, column, tile.lanes))


def _prefetched(product: Stage, last: Stage) -> tuple[Load, ...]:
    """Return the accesses by which each point's product prefetches one of the tile's outputs."""
    points, outputs = product.axes[1:-1], last.axes[1:-1]
    shape = [axis.extent for axis in outputs]
    number = ix.flatten(points, [axis.extent for axis in points]) % ix.product(shape)
    at = dict(zip(outputs, ix.unflatten(number, shape), strict=True))
    return tuple(moved(load, at) for load in streamed(last))


def _transform_nest(passes: Sequence[Pass], over_tiles: Loop, space: Space) -> Nest:
    """Return a nest that runs all passes on one tile and a few channels before it moves on."""
    last = passes[-1].stage
    lanes = space.lanes(last.buffer.dtype, last.axes[-1].extent)
    usual = 4 if expr.cost(last.value) > _LONG_TRANSFORM else 1 + (len(passes) == 1)
    vectors = space.choose("vectors", (1, 2, 4), usual)
    group = space.choose("group", (8, 32), 8)
    *earlier, final = (_pass_nest(each, lanes, vectors) for each in passes)
    if not earlier:
        return replace(final, loops=(over_tiles, *final.loops[1:]))
    channels = Loop(last.axes[-1], lanes * group, producers=tuple(earlier))
    return final.inside(over_tiles, channels)


def _pass_nest(transform: Pass, lanes: int, vectors: int) -> Nest:
    first, *_, channel = transform.stage.axes
    loops = *map(Loop, (first, *transform.rolled)), Loop(channel, lanes * vectors)
    return Nest(transform.stage, loops, channel, lanes)
