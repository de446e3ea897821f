"""This module writes the loops of a matrix product on a GPU's tensor cores.

Slices of both operands pass through a ring of stages in shared memory, and the copies run several
slices ahead. Each warp loads the next instruction's fragments before it runs the current one.
"""

from collections.abc import Callable

from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Const, Expr
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import AwaitCopies, Barrier, Body, CommitCopies, For, Scope, Store
from tilewright.ir.matrix import WORD
from tilewright.ir.prim import Stage
from tilewright.schedule.builder import substituted
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.fragments import SIDE, SharedTiles, multiply, planes, registers
from tilewright.schedule.gpu.plan import WARP
from tilewright.schedule.gpu.product import Matmul
from tilewright.schedule.gpu.tiles import WarpTiles
from tilewright.schedule.lowering.storage import Storage, allocated, when


def tensor_product(product: Matmul, tiles: WarpTiles, storage: Storage) -> For:
    (_, row, column), instruction, stages = product.result.axes, tiles.instruction, tiles.stages
    blocks = _, down, along = product.blocks(tiles.rows, tiles.columns)
    thread, across = Axis("thread", tiles.warps * WARP), tiles.columns // tiles.own_columns
    top = thread // WARP // across * tiles.own_rows
    side = thread // WARP % across * tiles.own_columns
    depth = tiles.steps * instruction.depth
    left, right = (storage.lower(e, {}) for e in (product.left, product.right))
    a = SharedTiles(left, row, product.k, tiles.rows, depth, stages, thread)
    b = SharedTiles(right, column, product.k, tiles.columns, depth, stages, thread)

    i, j = Axis("i", tiles.own_rows // SIDE), Axis("j", tiles.own_columns // 8)
    size = tiles.own_rows * tiles.own_columns // WARP
    acc, n = Buffer("acc", (size,), instruction.total), Axis("n", size)
    lefts = [Buffer("left", (4 * i.extent,), WORD) for _ in range(2)]
    rights = [Buffer("right", (2 * j.extent,), WORD) for _ in range(2)]
    slices, pair = ix.ceil_div(product.k.extent, depth), Axis("pair", j.extent // 2)

    def copy(number: Dim) -> Body:
        own = Axis("slice", slices)
        both = (
            *a.copy(number % stages, down * tiles.rows, own * depth),
            *b.copy(number % stages, along * tiles.columns, own * depth),
        )
        return (*plan.at(own, number, both), CommitCopies())

    def load(number: Dim, part: int) -> Body:
        stage, k = number % stages, part * instruction.depth
        ours = a.load(lefts[part % 2][4 * i], stage, top + SIDE * i, k, is_left=True)
        theirs = b.load(rights[part % 2][4 * pair], stage, side + SIDE * pair, k, is_left=False)
        arrival = (AwaitCopies(stages - 2), Barrier()) if part == 0 else ()
        return (*arrival, plan.unrolled(i, ours), plan.unrolled(pair, theirs))

    now, turn = Axis("now", slices), Body()
    for part in range(tiles.steps):
        turn += load(now + (part + 1) // tiles.steps, (part + 1) % tiles.steps)
        turn += copy(now + stages - 1) if part == 0 else ()
        ours = planes(registers(lefts[part % 2][4 * i], 4), instruction)
        theirs = planes(registers(rights[part % 2][2 * j], 2), instruction)
        products = multiply(instruction, acc[4 * (i * j.extent + j)], ours, theirs)
        turn += (plan.unrolled(i, plan.unrolled(j, *products)),)

    corner = down * tiles.rows + top + SIDE * i, along * tiles.columns + side + 8 * j
    finish = stored_totals(
        product.result, product.holes[2], lambda n: acc[4 * (i * j.extent + j) + n], corner, thread,
        storage,
    )  # fmt: skip
    body: Body = (
        *(statement for number in range(stages - 1) for statement in copy(number)),
        plan.unrolled(n, Store(acc[n], Const(0, acc.dtype))),
        *load(0, 0),
        For(now, slices, turn),
        plan.unrolled(i, plan.unrolled(j, finish)),
    )
    body = allocated([acc, *lefts, *rights], Scope.REGISTER, body)
    return plan.grid(blocks, thread, allocated([a.buffer, b.buffer], Scope.BLOCK, body))


def stored_totals(
    result: Stage,
    hole: Buffer,
    total: Callable[[Dim], Expr],
    corner: tuple[Dim, Dim],
    thread: Axis,
    storage: Storage,
) -> For:
    """Apply the epilogue to a thread's four totals of one instruction, and store the results."""
    (_, row, column), half, lane = result.axes, Axis("half", 2), Axis("lane", 2)
    i, j = corner[0] + thread % WARP // 4 + 8 * half, corner[1] + thread % 4 * 2
    at = {row: i, column: j + lane}
    value = storage.lower(substituted(result.value, {hole: total(2 * half + lane)}), at)
    store = storage.store(result, value, at)
    # With an even width, both neighbours share one condition, so they can become one store.
    second = expr.guard(column.extent - 1 - j - lane) if column.extent % 2 != 0 else expr.TRUE
    inside = expr.guard(row.extent - 1 - i, column.extent - 1 - j)
    return plan.unrolled(half, *when(inside, plan.unrolled(lane, *when(second, *store))))
