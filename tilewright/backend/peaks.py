"""Measures the peaks of arithmetic and of memory bandwidth, with generated loops.

A machine may be slow at any moment but never too fast. So a probe is brief enough to fall between
two interruptions, is timed many times, and counts with its best time.
"""

import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.backend.kernel import Kernel, Linked, thread_pool
from tilewright.base.target import Target, host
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
_TURNS = 1 << 17  # a fifth of a millisecond of arithmetic
_CACHES_STREAMED = 8  # times the last-level cache, so that nearly all comes from memory
_SLICE_BYTES = 4 << 20  # that each thread reads in one call
_CALLS = 6  # of a probe in each turn; the first wakes the threads and the vector units
_TURNS_ALONE = 30  # of the probes, if nothing else is timed between them


@dataclass(frozen=True)
class Peaks:
    flops: float  # all figures are per second
    bytes: float
    instructions: Mapping[str, float] = field(default_factory=dict)  # operations, by instruction


class _Probe:
    """Runs a body on each thread, and keeps the best rate at which it has done its `amount`.

    The data come in `slices`, and each call reads the next.
    """

    def __init__(
        self, loops: LoopFunc, threads: int, target: Target, amount: int, slices: int = 1
    ) -> None:
        scratch = emit_kernel(module := Module(target), loops, "peak")
        compiled = Kernel(machine.object_code(module), "", "peak", [], scratch)
        self._kernel = Linked(compiled, thread_pool(threads).address)
        data, sums = (upper(buffer.shape[0]) for buffer in loops.params)
        self._data = allocate(4 * data * slices).view(np.float32).reshape(slices, data)
        self._data.fill(1e-3)
        self._sums, self._amount, self.rate = allocate(4 * sums), amount * threads, 0.0
        addresses = ([each.ctypes.data, self._sums.ctypes.data] for each in self._data)
        calls = [self._kernel.bind(each, [], 0) for each in addresses]
        self._calls: Iterator[Callable[[], int]] = itertools.cycle(calls)

    def take_turn(self) -> None:
        for call in itertools.islice(self._calls, _CALLS):
            start = time.perf_counter()
            call()
            self.rate = max(self.rate, self._amount / (time.perf_counter() - start))


class Probes:
    """Measures the peaks of a target's code on this machine, whenever it is given a turn."""

    def __init__(
        self, threads: int, instructions: Collection[str] = (), target: Target | None = None
    ) -> None:
        """Prepare the probes, also for those of the named instructions that this machine has."""
        target = replace(target or host(), extensions=host().extensions)
        rows = (INSTRUCTIONS[name] for name in sorted(instructions) if name in INSTRUCTIONS)
        self._flops = _vector_probe(threads, target, streams=False)
        self._bytes = _vector_probe(threads, target, streams=True)
        self._instructions = {
            row.name: _instruction_probe(threads, target, row)
            for row in rows
            if row.feature_of(target)
        }

    def take_turn(self) -> None:
        for probe in (self._bytes, *self._instructions.values(), self._flops):
            probe.take_turn()

    @property
    def peaks(self) -> Peaks:
        """Return the best rates in all turns so far."""
        own = {name: probe.rate for name, probe in self._instructions.items()}
        return Peaks(self._flops.rate, self._bytes.rate, own)


@functools.cache
def measure_peaks(threads: int) -> Peaks:
    """Measure the host's peaks by themselves."""
    probes = Probes(threads)
    for _ in range(_TURNS_ALONE):
        probes.take_turn()
    return probes.peaks


def _vector_probe(threads: int, target: Target, streams: bool) -> _Probe:
    """Return a loop of multiply-adds. If it `streams`, each sum reads new data of its own."""
    lanes = target.vector_bytes // 4
    width = _CHAINS * lanes
    turns = _SLICE_BYTES // (4 * width) | 1 if streams else _TURNS
    share = turns if streams else 1
    data, sums = Buffer("data", (threads * share * width,)), Buffer("sums", (threads * width,))
    acc = Buffer("acc", (width,))
    task, turn = Axis("task", threads), Axis("turn", turns)
    chain, lane = Axis("chain", _CHAINS), Axis("lane", lanes)
    slot: Dim = chain * lanes + lane

    def each(store: Store) -> For:
        return For(chain, _CHAINS, (For(lane, lanes, (store,), Kind.VECTOR, lanes),), Kind.UNROLLED)

    operand: Expr = data[
        ((task * _CHAINS + chain) * turns + turn) * lanes + lane if streams else lane
    ]
    body: Body = (
        each(Store(acc[slot], sums[task * width + slot])),
        For(turn, turns, (each(Store(acc[slot], operand * data[lane], "add")),)),
        each(Store(sums[task * width + slot], acc[slot])),
    )
    loops = _on_threads(data, sums, task, (Alloc(acc, Scope.REGISTER, body),))
    if not streams:
        return _Probe(loops, threads, target, 2 * width * turns)
    slices = -(-_CACHES_STREAMED * host().l3_bytes // (_SLICE_BYTES * threads))
    return _Probe(loops, threads, target, 4 * width * turns, slices)


def _instruction_probe(threads: int, target: Target, instruction: Instruction) -> _Probe:
    """Return a loop that counts an instruction's operations, in a tile with cached operands."""
    down, across = (2, 2) if instruction.tiles else (_CHAINS // 2, 2)
    if instruction.needs_headroom and instruction.words > 1:
        across = 1  # the operands of a wider tile would not fit in the registers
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
    amount = each * len(totals) * (turn.high + 1)
    return _Probe(_on_threads(data, sums, task, body), threads, target, amount)


def _on_threads(data: Buffer, sums: Buffer, task: Axis, body: Body) -> LoopFunc:
    return LoopFunc((data, sums), (), (For(task, task.extent, body, Kind.PARALLEL),))
