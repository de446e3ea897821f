"""This module brings operands to the tensor cores, and multiplies their fragments.

Every `mma.sync` multiplies 16×8 32-bit words by 8×8. Thread 4g + t of a warp holds words t and
t + 4 of the left rows g and g + 8, and of the right column g. Its totals are columns 2t and 2t + 1
of rows g and g + 8.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir import expr, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Const, Expr, Load, Op, apply, bitcast
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Body, Statement, Store, WarpMultiply
from tilewright.ir.matrix import WORD, Instruction
from tilewright.ir.types import itemsize
from tilewright.schedule.gpu import plan
from tilewright.schedule.gpu.plan import WARP
from tilewright.schedule.lowering.storage import allocated, when

SIDE = 16  # rows or columns in the four words that a thread loads at once
_CHUNK_BYTES = 16  # what one copy moves, and one row of `ldmatrix`
_BANK_CHUNKS = 8  # so many chunks span all banks of shared memory
_TF32_BITS = 0xFFFFE000
_LOWEST = Const(-3.4e38, "float32")

Planes = Sequence[Sequence[Expr]]  # an operand's words, or their high and then their low parts


@dataclass(frozen=True)
class SharedTiles:
    """Shared memory holds `stages` tiles of an operand, each `size` by `depth` along `k`.

    A tile's lines run the way that the operand does in global memory. The chunks of each line are
    rotated, so that the same chunk of eight lines lies in eight different groups of banks.
    """

    value: Expr
    outer: Axis
    k: Axis
    size: int
    depth: int
    stages: int
    thread: Axis

    @cached_property
    def buffer(self) -> Buffer:
        return Buffer("staged", (self.stages * self.size * self.depth,), self.value.dtype)

    @cached_property
    def _is_transposed(self) -> bool:
        """Lines may run along `outer`, but not for bytes, which `ldmatrix` cannot transpose."""
        along = (ix.stride(load.offset, self.outer) == 1 for load in expr.loads(self.value))
        return itemsize(self.value.dtype) > 1 and any(along)

    @property
    def _chunk(self) -> int:
        return _CHUNK_BYTES // itemsize(self.value.dtype)

    @property
    def _line(self) -> int:
        return self.size if self._is_transposed else self.depth

    @property
    def _is_read_by_words(self) -> bool:
        return self._is_transposed and itemsize(self.value.dtype) == itemsize(WORD)

    def copy(self, stage: Dim, outer: Dim, k: Dim) -> Body:
        """Return the block's copy of the tile at (`outer`, `k`), with zeros past the edges."""
        slow, fast = (self.k, self.outer) if self._is_transposed else (self.outer, self.k)
        first_line, start = (k, outer) if self._is_transposed else (outer, k)
        count, threads = self.size * self.depth // self._chunk, self.thread.high + 1
        turn, lane = Axis("turn", -(-count // threads)), Axis("lane", self._chunk)
        number, in_line = turn * threads + self.thread, self._line // self._chunk
        line, along = number // in_line, number % in_line * self._chunk
        at = {slow: first_line + line, fast: start + along + lane}
        inside = expr.inside([at[slow], at[fast]], [slow.extent, fast.extent])
        value = expr.select(inside, expr.rewrite(self.value, at), 0)
        target = self._at(stage, line, along + lane)
        is_own = expr.guard(count - 1 - number)
        if copy := _asynchronous(target, value, lane):
            return (plan.unrolled(turn, *when(is_own, copy)),)
        # The outer loop is not unrolled, or the addresses of all elements would stay in registers.
        gather = plan.unrolled(lane, Store(target, value))
        return (loops.For(turn, turn.extent, when(is_own, gather)),)

    def load(
        self, words: Load, stage: Dim, outer: Dim, k: Dim, is_left: bool, in_pairs: bool = False
    ) -> Statement:
        """Load a left fragment, or two right ones, into four words.

        With `in_pairs`, a thread gets the 32-bit elements 2t and 2t + 1, the order of its totals.
        """
        lane, word = self.thread % WARP, Axis("word", 4)
        by_words = self._is_read_by_words or in_pairs
        matrix = word if by_words else lane // 8
        outer_half, k_half = (matrix % 2, matrix // 2) if is_left else (matrix // 2, matrix % 2)
        outer += 8 * outer_half
        if by_words:
            k += lane % 4 * 2 + k_half if in_pairs else lane % 4 + 4 * k_half
            place = (k, outer + lane // 4) if self._is_transposed else (outer + lane // 4, k)
            source = bitcast(self._at(stage, *place), WORD)
            return plan.unrolled(word, Store(after(words, word), source))
        k += k_half * self._chunk
        if self._is_transposed:
            return loops.LoadMatrices(words, self._at(stage, k + lane % 8, outer), True)
        return loops.LoadMatrices(words, self._at(stage, outer + lane % 8, k))

    def _at(self, stage: Dim, line: Dim, along: Dim) -> Load:
        group, chunk = math.gcd(self._line // self._chunk, _BANK_CHUNKS), along // self._chunk
        shift = line % 8 // (_BANK_CHUNKS // group)
        if self._is_read_by_words and group == _BANK_CHUNKS:
            # A warp then reads two chunks of four lines, which are neighbours or all even or odd.
            shift = 2 * (line % 4 + line % 8 // 4)
        rotated = chunk // group * group + (chunk % group + shift) % group
        start = stage * self.size * self.depth + line * self._line
        return self.buffer[start + rotated * self._chunk + along % self._chunk]


def _asynchronous(target: Load, value: Expr, lane: Axis) -> Statement | None:
    """Return one copy for all lanes, if they read an aligned chunk or else are all zero."""
    condition: Expr = expr.TRUE
    while isinstance(value, Op) and value.name == "select" and _is_zero(value.args[2]):
        condition, value = apply("and", condition, value.args[0]), value.args[1]
    if not isinstance(value, Load) or isinstance(value.buffer, expr.Table):
        return None
    size, start = lane.high + 1, value.offset - lane
    if lane in ix.leaves(start) or start % size != 0:
        return None
    condition = expr.rewrite(condition, None, lambda e: _for_whole_chunks(e, lane))
    used = expr.symbols(condition, value.buffer[start])
    if any(symbol is lane or isinstance(symbol, Checked) for symbol in used):
        return None
    first = target.buffer[ix.substitute(target.offset, {lane: 0})]
    return loops.AsyncCopy(first, value.buffer[start], condition)


def _for_whole_chunks(e: Expr, lane: Axis) -> Expr:
    """Leave the lane out of a guard whose edge lies between two chunks."""
    if isinstance(e, expr.Guard) and lane in ix.leaves(e.index):
        return expr.guard(e.index // (lane.high + 1))
    return e


def _is_zero(e: Expr) -> bool:
    return isinstance(e, Const) and e.value == 0


def after(first: Load, count: Dim) -> Load:
    return first.buffer[first.offset + count]


def registers(first: Load, count: int) -> list[Expr]:
    return [after(first, n) for n in range(count)]


def planes(words: Sequence[Expr], instruction: Instruction) -> Planes:
    """Return words as an instruction takes them. TF32 needs a high and a low part."""
    if instruction.left != "float32":
        return [words]
    high = [apply("and", word, _TF32_BITS) for word in words]
    pairs = zip(words, high, strict=True)
    return high, [bitcast(bitcast(a, "float32") - bitcast(b, "float32"), WORD) for a, b in pairs]


def multiply(instruction: Instruction, total: Load, left: Planes, right: Planes) -> Body:
    """Add a product to four totals. Low times low is left out, being too small to matter."""
    small = [(low, right[0]) for low in left[1:]] + [(left[0], low) for low in right[1:]]
    if instruction.left != "float32":
        terms, sums = [*small, (left[0], right[0])], registers(total, 4)
        return tuple(WarpMultiply(instruction, total, (*a, *b, *sums)) for a, b in terms)
    # Tensor cores round sums toward zero, too coarsely for float32, so ordinary cores add them.
    part, n = Buffer("part", (4,), total.dtype), Axis("n", 4)
    sums = registers(part[0], 4)
    # An infinite operand makes the small terms NaN. Clearing that leaves high times high to decide.
    finite = [Op("maxnum", (each, _LOWEST), total.dtype) for each in sums]
    body: Body = (
        plan.unrolled(n, Store(part[n], Const(0, total.dtype))),
        *(WarpMultiply(instruction, part[0], (*a, *b, *sums)) for a, b in small),
        WarpMultiply(instruction, part[0], (*left[0], *right[0], *finite)),
        plan.unrolled(n, Store(after(total, n), part[n], "add")),
    )
    return allocated([part], loops.Scope.REGISTER, body)
