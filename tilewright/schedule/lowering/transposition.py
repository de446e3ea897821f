"""This module lowers the tiles of maps, with shuffles where stores and loads differ in order."""

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Expr, Op
from tilewright.ir.index import Axis, Dim, Symbol
from tilewright.ir.loops import Body, For, If, Kind, Prefetch, Scope, Store, Transpose
from tilewright.ir.structure import is_in_bounds, stride_of
from tilewright.schedule.lowering.storage import allocated, when
from tilewright.schedule.lowering.tile import Tile

FEWEST_TRANSPOSED = 5  # a tile with a shorter side is faster if it loads lane by lane


def mapped(tile: Tile) -> Body:
    """Return the tile of a stage that has no reduction."""
    vector, across = tile.nest.vector, tile.nest.transposed
    special = vector and (
        _transposed(tile, vector, across) if across else _interleaved(tile, vector)
    )
    return special or tile.mapped()


def _transposed(tile: Tile, vector: Axis, across: Axis) -> Body | None:
    """Compute what lies along `across` in that order, transpose it, and then do the rest."""
    stage, storage, lanes = tile.stage, tile.storage, tile.nest.lanes
    columns, rows = tile.ranges[vector], tile.ranges[across]
    parts = _parts(stage.value, vector, across)
    if not parts or min(rows.cap, columns.cap) < min(FEWEST_TRANSPOSED, lanes):
        return None
    row, column = (Symbol(axis.name, 0, lanes - 1) for axis in (across, vector))
    at = {axis: r.start for axis, r in tile.ranges.items()}
    at |= {across: rows.start + row, vector: columns.start + column}
    blocks = {part: Buffer("block", (lanes * lanes,), part.dtype) for part in parts}
    storage.padded |= dict.fromkeys(blocks.values(), lanes)
    fill = tuple(Store(b[column * lanes + row], storage.lower(e, at)) for e, b in blocks.items())

    def fetched(along: Axis) -> Body:
        """Return the prefetches that go with each vector along an axis."""
        own = (load for load in tile.nest.warm if stride_of(load, along) == 1)
        start = at | {along: tile.ranges[along].start}
        return tuple(
            Prefetch(storage.address(load, start), tile.nest.prefetch_level) for load in own
        )

    def loaded(count: Dim) -> Body:
        each = For(row, count, fill, Kind.VECTOR, lanes)
        return (For(column, columns.size, (*fetched(across), each)),)

    loads = loaded(rows.size)
    if not isinstance(rows.size, int):  # some CPUs have no masked loads
        loads = (If(expr.guard(rows.size - lanes), loaded(lanes), loads),)
    # Spare lanes are stored in a padded result, and what a stack holds is often a slow denormal.
    if columns.size != lanes and storage.is_blocked(stage.buffer):
        zeros = (Store(b[column * lanes + row], expr.Const(0, b.dtype)) for b in blocks.values())
        clear = For(column, lanes, (For(row, lanes, tuple(zeros), Kind.VECTOR, lanes),))
        loads = (*when(expr.guard(lanes - 1 - columns.size), clear), *loads)
    value = stage.value
    for part, block in blocks.items():
        value = expr.swap(value, part, block[row * lanes + column])
    store = storage.store(stage, storage.lower(value, at), at)
    stores = For(
        row, rows.size, (*fetched(vector), For(column, columns.size, store, Kind.VECTOR, lanes))
    )
    turns = (Transpose(block[0], lanes) for block in blocks.values())
    return allocated(list(blocks.values()), Scope.REGISTER, (*loads, *turns, stores))


def _parts(value: Expr, vector: Axis, across: Axis) -> list[Expr]:
    """Return the largest parts of a value whose loads lie along `across` and not along `vector`."""
    found, pending = set[Expr](), {(value, False)}
    while pending:
        e, is_lazy = pending.pop()
        loads = expr.loads(e)
        strides = [(stride_of(load, across), stride_of(load, vector)) for load in loads]
        if not any(own == 1 and other not in (0, 1) for own, other in strides):
            continue
        is_safe = not is_lazy or all(map(is_in_bounds, loads))
        if is_safe and all(own in (0, 1) for own, _ in strides):
            found.add(e)
        elif isinstance(e, Op):
            pending |= {(arg, is_lazy or e.name == "select") for arg in e.args}
    # A part comes before those within it, since replacing one of those would rebuild it.
    return [e for e in reversed(expr.nodes(value)) if e in found]


def _interleaved(tile: Tile, vector: Axis) -> Body | None:
    """Merge the vectors of a tile whose one unrolled axis is stored innermost, with no gaps."""
    stage, storage, lanes = tile.stage, tile.storage, tile.nest.lanes
    unrolled = [axis for axis in tile.axes[:-1] if tile.ranges[axis].size != 1]
    if len(unrolled) != 1 or storage.within(stage) is not expr.TRUE:
        return None
    (short,), size = unrolled, tile.ranges[vector].size
    count, place = tile.ranges[short].size, storage.address(stage.read, {}).offset
    is_dense = (ix.stride(place, short), ix.stride(place, vector)) == (1, count)
    if not (is_dense and isinstance(count, int) and isinstance(size, int) and size <= lanes):
        return None
    block = Buffer("block", (count * lanes,), stage.buffer.dtype)
    storage.padded[block] = lanes
    starts = {axis: r.start for axis, r in tile.ranges.items()}
    first, lane, body = storage.address(stage.read, starts), Symbol("lane", 0, lanes - 1), []
    for n in range(count):
        at = starts | {short: starts[short] + n, vector: starts[vector] + lane}
        body.append((size, Store(block[n * lanes + lane], storage.lower(stage.value, at))))
    for start in range(0, count * size, lanes):
        source = block[(start + lane) % count * lanes + (start + lane) // count]
        target = first.buffer[first.offset + start + lane]
        body.append((min(lanes, count * size - start), Store(target, source)))
    vectors = (For(lane, extent, (store,), Kind.VECTOR, lanes) for extent, store in body)
    return allocated([block], Scope.REGISTER, tuple(vectors))
