"""This module measures the host's peak arithmetic and memory bandwidth with generated loops."""

import functools
import itertools
import timeit
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.backend.kernel import Kernel, Linked, thread_pool
from tilewright.base.target import host
from tilewright.codegen import machine
from tilewright.codegen.kernel import emit_kernel
from tilewright.codegen.text import Module
from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.index import Axis, Dim, upper
from tilewright.ir.loops import (
    Alloc,
    Body,
    For,
    Fragment,
    FragmentCopy,
    FragmentMultiply,
    FragmentZero,
    Kind,
    LoopFunc,
    Role,
    Scope,
    Statement,
    Store,
)
from tilewright.ir.matrix import INSTRUCTIONS, WORD, Instruction
from tilewright.runtime.native import allocate

_CHAINS = 12  # independent sums, enough to hide the latency of an FMA
_TURNS = 1 << 21  # a few milliseconds of arithmetic
_CACHES_STREAMED = 8  # times the last-level cache, so that nearly all comes from memory
_REPEATS = 9  # the quickest of so many timings is the least disturbed


@dataclass(frozen=True)
class Peaks:
    flops: float  # all figures are per second
    bytes: float
    instructions: Mapping[str, float] = field(default_factory=dict)  # operations, by instruction


def measure_peaks(threads: int, instructions: Collection[str] = ()) -> Peaks:
    """Measure the peaks, and those of the named instructions that this machine has."""
    rows = (INSTRUCTIONS[name] for name in sorted(instructions) if name in INSTRUCTIONS)
    own = {row.name: _instruction_peak(threads, row) for row in rows if row.feature_of(host())}
    return Peaks(*_vector_peaks(threads), own)


@functools.cache
def _vector_peaks(threads: int) -> tuple[float, float]:
    width = _CHAINS * host().vector_bytes // 4
    rows = _CACHES_STREAMED * host().l3_bytes // (4 * width * threads)
    spin, stream = _vector_seconds(threads, _TURNS, False), _vector_seconds(threads, rows, True)
    return 2 * width * _TURNS * threads / spin, 4 * width * rows * threads / stream


def _vector_seconds(threads: int, turns: int, streams: bool) -> float:
    """Time a loop of multiply-adds in each thread, which reads new data if it `streams`."""
    lanes = host().vector_bytes // 4
    width, share = _CHAINS * lanes, turns if streams else 1
    data, sums = Buffer("data", (threads * share * width,)), Buffer("sums", (threads * width,))
    acc = Buffer("acc", (width,))
    task, turn = Axis("task", threads), Axis("turn", turns)
    chain, lane = Axis("chain", _CHAINS), Axis("lane", lanes)
    slot: Dim = chain * lanes + lane

    def each(store: Store) -> For:
        return For(chain, _CHAINS, (For(lane, lanes, (store,), Kind.VECTOR, lanes),), Kind.UNROLLED)

    operand: Expr = data[(task * turns + turn) * width + slot if streams else lane]
    body: Body = (
        each(Store(acc[slot], sums[task * width + slot])),
        For(turn, turns, (each(Store(acc[slot], operand * data[lane], "add")),)),
        each(Store(sums[task * width + slot], acc[slot])),
    )
    return _seconds(data, sums, task, (Alloc(acc, Scope.REGISTER, body),))


@functools.cache
def _instruction_peak(threads: int, instruction: Instruction) -> float:
    """Return an instruction's operations per second, in a tile whose operands are cached."""
    down, across = (2, 2) if instruction.tiles else (_CHAINS // 2, 2)
    numbers = itertools.count()
    totals, lefts, rights = (
        [Fragment(instruction, role, next(numbers)) for _ in range(count)]
        for role, count in ((Role.TOTAL, down * across), (Role.LEFT, down), (Role.RIGHT, across))
    )
    size = max(each.size for each in (*totals, *lefts, *rights))
    data = Buffer("data", (2 * next(numbers) * size,), WORD)
    sums = Buffer("sums", (threads * len(totals) * size,), instruction.total)
    task, turn = Axis("task", threads), Axis("turn", _TURNS // instruction.rows)

    def loaded(operand: Fragment) -> FragmentCopy:
        # Operands alternate, so that no product can be taken out of the loop.
        return FragmentCopy(operand, data[(2 * operand.number + turn % 2) * size], operand.shape[1])

    def stored(total: Fragment) -> FragmentCopy:
        place = sums[(task * len(totals) + total.number) * size]
        return FragmentCopy(total, place, total.shape[1], is_store=True)

    products: list[Statement] = list(map(loaded, rights))
    for i, left in enumerate(lefts):
        row = zip(totals[i * across :], rights, strict=False)
        products += [loaded(left), *(FragmentMultiply(total, left, right) for total, right in row)]
    loop = For(turn, turn.extent, tuple(products))
    body: Body = (*map(FragmentZero, totals), loop, *map(stored, totals))
    each = 2 * instruction.rows * instruction.depth * instruction.columns
    return each * len(totals) * (turn.high + 1) * threads / _seconds(data, sums, task, body)


def _seconds(data: Buffer, sums: Buffer, task: Axis, body: Body) -> float:
    """Return the shortest time in which some threads each run a body."""
    loops = LoopFunc((data, sums), (), (For(task, task.extent, body, Kind.PARALLEL),))
    scratch = emit_kernel(module := Module(host()), loops, "peak")
    compiled = Kernel(machine.object_code(module), "", "peak", [], scratch)
    kernel = Linked(compiled, thread_pool(task.high + 1).address)
    arrays = [allocate(4 * upper(buffer.shape[0])).view(np.float32) for buffer in (data, sums)]
    arrays[0].fill(1e-3)
    call = kernel.bind([array.ctypes.data for array in arrays], [], 0)
    return min(timeit.repeat(call, repeat=_REPEATS, number=1))
