"""What can be said against a schedule without running it.

The figures are rough. They serve to keep hopeless candidates from costing a trial.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import product

from tilewright.ir import index as ix
from tilewright.ir.index import Axis
from tilewright.ir.loops import Kind
from tilewright.ir.prim import Stage
from tilewright.ir.types import itemsize
from tilewright.schedule.gpu.plan import GpuSchedule
from tilewright.schedule.knobs import typical
from tilewright.schedule.lower import AnySchedule
from tilewright.schedule.plan import Loop, Nest
from tilewright.settings import Settings

HOPELESS = 1.25  # times the strain of a schedule that is known to be fair
_CHAINS = 8  # accumulators that keep the arithmetic units busy through a long sum
_LONG_SUM = 32
# That arrive from beyond the second-level cache, for each on vectors. Most of the wait is hidden.
_BYTES_PER_OPERATION = 32
_Pieces = dict[Axis, Counter[int]]  # for each axis, how many pieces there are of each size


@dataclass(frozen=True)
class Strain:
    """By what factor each cause should slow a kernel."""

    registers: float = 1  # a tile that spills, or has too few accumulators
    cache: float = 1  # blocks that outgrow the cache, so that data is fetched again
    lanes: float = 1  # lanes that idle
    shares: float = 1  # threads that idle
    method: float = 1  # an algorithm, or a GPU's tiling, that its own rule expects less of

    @property
    def total(self) -> float:
        return self.registers * self.cache * self.lanes * self.shares * self.method


def strain_of(schedule: AnySchedule, settings: Settings) -> Strain:
    """Of all the stages, each weighed by its work."""
    method = math.sqrt(schedule.delay)  # a rule's forecast is believed only by half
    if isinstance(schedule, GpuSchedule):  # its rule offers only what fits
        return Strain(method=method)
    weights, rows = [1e-9], [astuple(Strain())]
    for root in schedule.nests:
        shares = _uneven(root, settings.threads)
        for stage, nest, loops in _inside(root, ()):
            pieces = _pieces(stage, loops)
            lanes = _idle_lanes(stage, nest, pieces, settings)
            registers = _registers(stage, nest, pieces, settings)
            weights.append(points(stage))
            rows.append((registers, _refetching(stage, loops, settings), lanes, shares, method))
    return Strain(*(_mean(column, weights) for column in zip(*rows, strict=True)))


def points(stage: Stage) -> int:
    return math.prod(_extents(stage).values())


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)


def _inside(nest: Nest, outer: Sequence[Loop]) -> Iterator[tuple[Stage, Nest, list[Loop]]]:
    """Each stage, with all the loops over its own axes: those of its readers too."""
    for depth, loop in enumerate(nest.loops):
        for producer in loop.producers:
            yield from _inside(producer, (*outer, *nest.loops[: depth + 1]))
    if isinstance(stage := nest.stage, Stage):
        own = (*stage.axes, *stage.reduce_axes)
        yield stage, nest, [loop for loop in (*outer, *nest.loops) if loop.axis in own]


def _extents(stage: Stage) -> dict[Axis, int]:
    return {axis: max(typical(axis.extent), 1) for axis in (*stage.axes, *stage.reduce_axes)}


def _cut(pieces: Counter[int], step: int) -> Counter[int]:
    smaller = Counter[int]()
    for size, count in pieces.items():
        smaller[step] += count * (size // step)
        smaller[size % step] += count * (size % step > 0)
    return +smaller


def _pieces(stage: Stage, loops: Sequence[Loop]) -> _Pieces:
    pieces = {axis: Counter([extent]) for axis, extent in _extents(stage).items()}
    for loop in loops:
        pieces[loop.axis] = _cut(pieces[loop.axis], loop.step)
    return pieces


def _idle_lanes(stage: Stage, nest: Nest, pieces: _Pieces, settings: Settings) -> float:
    if nest.vector is None:
        return 1
    widest = settings.target.vector_bytes // max(itemsize(stage.buffer.dtype), 4)
    vectors = sum(count * -(-size // nest.lanes) for size, count in pieces[nest.vector].items())
    return vectors * widest / _total(pieces[nest.vector])


def _total(pieces: Counter[int]) -> int:
    return sum(size * count for size, count in pieces.items())


def _registers(stage: Stage, nest: Nest, pieces: _Pieces, settings: Settings) -> float:
    if stage.reduction is None or nest.vector in stage.reduce_axes:
        return 1
    is_long = math.prod(_total(pieces[axis]) for axis in stage.reduce_axes) >= _LONG_SUM
    useful = spent = 0.0
    for tile in product(*(pieces[axis].items() for axis in stage.axes)):
        sides = zip(stage.axes, (size for size, _ in tile), strict=True)
        held = math.prod(-(-n // nest.lanes) if axis is nest.vector else n for axis, n in sides)
        count, spilled = math.prod(n for _, n in tile), max(held - settings.target.registers, 0)
        useful += count * held
        spent += count * (max(held, _CHAINS * is_long) + 2 * spilled)
    return spent / useful


def _refetching(stage: Stage, loops: Sequence[Loop], settings: Settings) -> float:
    """Data is fetched once for each run of the outermost loop whose body fits the cache."""
    accesses = {e.buffer: ix.leaves(*e.indices) for e in (*stage.loads, stage.buffer[stage.store])}
    most = {buffer: typical(ix.product(buffer.shape)) for buffer in accesses}

    def footprint(sizes: dict[Axis, int]) -> int:
        reach = {b: math.prod(sizes.get(a, 1) for a in axes) for b, axes in accesses.items()}  # type: ignore[call-overload]
        return sum(min(reach[b], most[b]) * itemsize(b.dtype) for b in accesses)

    sizes, runs = _extents(stage), 1.0
    once = footprint(sizes)
    for loop in loops:
        body = sizes | {loop.axis: min(loop.step, sizes[loop.axis])}
        if footprint(body) <= settings.target.l2_bytes:
            break
        sizes, runs = body, runs * sizes[loop.axis] / body[loop.axis]
    arithmetic = points(stage) * 4 / settings.target.vector_bytes * _BYTES_PER_OPERATION
    return (arithmetic + runs * footprint(sizes)) / (arithmetic + once)


def _uneven(root: Nest, threads: int) -> float:
    """The busiest thread's share against an even one, if each takes the next task when free."""
    shared = [loop for loop in root.loops if loop.kind is Kind.PARALLEL]
    cuts = [_cut(Counter([max(typical(loop.axis.extent), 1)]), loop.step) for loop in shared]
    if math.prod(cut.total() for cut in cuts) > 32 * threads:
        return 1
    loads = [0] * threads
    for task in product(*(cut.elements() for cut in cuts)):
        heapq.heapreplace(loads, loads[0] + math.prod(task))
    return max(loads) * threads / sum(loads)
