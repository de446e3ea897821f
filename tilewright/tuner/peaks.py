"""This machine's peak arithmetic and memory bandwidth, measured with generated loops."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import machine
from tilewright.compiler.single import Compiled, Loaded, kernel_modules
from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Alloc, Body, For, Kind, LoopFunc, Scope, Store
from tilewright.runtime.native import allocate
from tilewright.target import host

_CHAINS = 12  # independent sums, enough to hide the latency of an FMA


@dataclass(frozen=True)
class Peaks:
    flops: float  # each second
    bytes: float

    def raised(self, other: "Peaks") -> "Peaks":
        return Peaks(max(self.flops, other.flops), max(self.bytes, other.bytes))


class Gauge:
    """Each thread does `spins` steps on the same data, or streams `caches` times the last cache."""

    def __init__(self, threads: int, spins: int, caches: int) -> None:
        width = _CHAINS * host().vector_bytes // 4
        rows = caches * host().l3_bytes // (4 * width * threads)
        self._flops, self._bytes = 2 * width * spins * threads, 4 * width * rows * threads
        self._spin, self._stream = _timer(threads, spins, False), _timer(threads, rows, True)

    def read(self, turns: int) -> Peaks:
        spin, stream = (min(run() for _ in range(turns)) for run in (self._spin, self._stream))
        return Peaks(self._flops / spin, self._bytes / stream)


def measure_peaks(threads: int) -> Peaks:
    return Gauge(threads, spins=1 << 21, caches=8).read(9)


def _timer(threads: int, steps: int, streams: bool) -> Callable[[], float]:
    """Times each thread doing so many steps of multiply-adds, on new data or the same."""
    lanes = host().vector_bytes // 4
    width, share = _CHAINS * lanes, steps if streams else 1
    data, sums = Buffer("data", (threads * share * width,)), Buffer("sums", (threads * width,))
    acc = Buffer("acc", (width,))
    task, step = Axis("task", threads), Axis("step", steps)
    chain, lane = Axis("chain", _CHAINS), Axis("lane", lanes)
    slot: Dim = chain * lanes + lane

    def each(store: Store) -> For:
        return For(chain, _CHAINS, (For(lane, lanes, (store,), Kind.VECTOR, lanes),), Kind.UNROLLED)

    operand: Expr = data[(task * steps + step) * width + slot if streams else lane]
    body: Body = (
        each(Store(acc[slot], sums[task * width + slot])),
        For(step, steps, (each(Store(acc[slot], operand * data[lane], "add")),)),
        each(Store(sums[task * width + slot], acc[slot])),
    )
    loop = For(task, threads, (Alloc(acc, Scope.REGISTER, body),), Kind.PARALLEL)
    (module,), scratch = kernel_modules(LoopFunc((data, sums), (), (loop,)), "peak", host())
    kernel = Loaded(Compiled(machine.object_code(module), "peak", [], scratch), threads)
    arrays = [allocate(4 * threads * n * width).view(np.float32) for n in (share, 1)]
    arrays[0].fill(1e-3)

    def seconds() -> float:
        call = kernel.bind([array.ctypes.data for array in arrays], [], 0)
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return seconds
