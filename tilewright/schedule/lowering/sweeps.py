"""This module generates a CPU kernel's loops from the nests and sweeps of its schedule."""

from collections.abc import Callable, Sequence

from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, apply
from tilewright.ir.index import Axis, Symbol
from tilewright.ir.loops import Alloc, Body, For, If, Kind, Let, LoopFunc, Scope, Store
from tilewright.ir.prim import Opaque
from tilewright.schedule.lowering.nests import counter, in_parallel, lower_nest, private
from tilewright.schedule.lowering.opaque import lower_opaque
from tilewright.schedule.lowering.region import Range, Ranges
from tilewright.schedule.lowering.storage import Storage, allocated
from tilewright.schedule.plan import Limit, Loop, Nest, Schedule, Sweep


def lower(schedule: Schedule) -> LoopFunc:
    func, storage = schedule.func, Storage(schedule)
    shared = [storage.place(buffer) for buffer in schedule.writes if buffer not in func.outputs]
    body = allocated(shared[::-1], Scope.SHARED, _in_turn(schedule.nests, storage, {}))
    reusable = func.reusable if func.reusable in schedule.parameters else None
    flat = reusable and storage.flat(reusable)
    return LoopFunc(storage.parameters, func.symbols, body, storage.padded, flat)


def _in_turn(parts: Sequence[Nest | Sweep], storage: Storage, ranges: Ranges) -> Body:
    def lowered(part: Nest | Sweep) -> Body:
        if isinstance(part, Sweep):
            return _sweep(part, part.loops, storage, ranges)
        if isinstance(part.stage, Opaque):
            return lower_opaque(part, part.stage, storage)
        return lower_nest(part, storage, ranges)

    return tuple(statement for part in parts for statement in lowered(part))


def _range(axis: Axis, ranges: Ranges) -> Range:
    return ranges.get(axis) or Range.of(0, axis.extent)


def _sweep(sweep: Sweep, loops: Sequence[Loop], storage: Storage, ranges: Ranges) -> Body:
    """Lower the loops that remain of a sweep. Parallel ones come first, and take whole axes."""

    def inside(ranges: Ranges) -> Body:
        regions = {s.buffer: tuple(_range(axis, ranges) for axis in s.axes) for s in sweep.private}
        buffers = [storage.place(buffer, region) for buffer, region in regions.items()]
        body = _in_turn(sweep.body, storage, ranges)
        for buffer in buffers:
            body = private(buffer, body)
        return body

    if not loops:
        return _limited(sweep.limit, storage, ranges, inside) if sweep.limit else inside(ranges)
    if tasks := [loop for loop in loops if loop.kind is Kind.PARALLEL]:
        numbers = {x: counter(x.axis, ix.upper(ix.ceil_div(x.axis.extent, x.step))) for x in tasks}
        pieces = {x.axis: Range.of(0, x.axis.extent).piece(n, x.step) for x, n in numbers.items()}
        body = _sweep(sweep, loops[len(tasks) :], storage, {**ranges, **pieces})
        return in_parallel(
            [(n, ix.ceil_div(x.axis.extent, x.step)) for x, n in numbers.items()], body
        )
    (loop, *rest), whole = loops, _range(loops[0].axis, ranges)
    if whole.cap <= loop.step and whole.sizes and not sweep.dealt:
        return _sweep(sweep, rest, storage, ranges)
    number, count = (
        counter(loop.axis, -(-whole.cap // loop.step)),
        ix.ceil_div(whole.size, loop.step),
    )
    body = _sweep(sweep, rest, storage, {**ranges, loop.axis: whole.piece(number, loop.step)})
    if rest or sweep.dealt is None:
        return (For(number, count, body),)
    turn, own = counter(loop.axis, number.high + 1), ranges[sweep.dealt].start
    hands = sweep.dealt.extent
    return (
        For(turn, (count - own + hands - 1) // hands, (Let(number, turn * hands + own, body),)),
    )


def _limited(
    limit: Limit, storage: Storage, ranges: Ranges, inside: Callable[[Ranges], Body]
) -> Body:
    """Return a body that finds a limit's range, and runs what is `inside` unless it is empty."""
    whole, unit, most = _range(limit.axis, ranges), limit.unit, limit.axis.high + 1
    ends = Buffer("ends", (2,), "int64")
    axes = [axis for axis in expr.symbols(limit.first, limit.end) if isinstance(axis, Axis)]
    offsets = {axis: counter(axis, _range(axis, ranges).cap) for axis in axes}
    at = {axis: _range(axis, ranges).start + offset for axis, offset in offsets.items()}
    first, end = (expr.cast(storage.lower(e, at), "int64") for e in (limit.first, limit.end))
    low, high = te.index(whole.start), te.index(whole.start + whole.size)
    first, end = apply("max", first, low), apply("min", end, high)
    search: Body = (If(first < end, (Store(ends[0], first, "min"), Store(ends[1], end, "max"))),)
    for axis, offset in offsets.items():
        search = (For(offset, _range(axis, ranges).size, search),)
    units, size = Symbol("units", 0, (most - 1) // unit), Symbol("size", 1, whole.cap)
    narrowed = whole if whole.cap == 1 else Range.of(units * unit, size)
    body = inside({**ranges, limit.axis: narrowed})
    body = (Let(size, te.checked(ends[1], most + 1) - units * unit, body),)
    body = (Let(units, te.checked(ends[0], most) // unit, body),)
    start = Store(ends[0], high), Store(ends[1], low)
    return (Alloc(ends, Scope.REGISTER, (*start, *search, If(ends[0] < ends[1], body))),)
