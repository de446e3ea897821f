"""Evaluates a kernel piece by piece, so that the memory it takes does not grow with the kernel.

A piece is a box of one output. Only the regions of the other buffers that it reads are computed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.ir import PrimFunc, expr, te
from tilewright.ir import index as ix
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.index import Axis, Symbol
from tilewright.ir.prim import Stage
from tilewright.ir.structure import contraction
from tilewright.schedule.builder import still_read
from tilewright.schedule.lowering.region import Range, regions

Box = tuple[slice, ...]
Sizes = Mapping[Symbol, int]

_WORKING_ELEMENTS = 1 << 25  # that the evaluation of one piece may hold: 256 MB in float64
_CHECKED_ELEMENTS = 1 << 24  # of one output; a larger one is checked in evenly spread pieces
_EVALUATED_ELEMENTS = 1 << 28  # in all the pieces of one output, which takes a few seconds
_WORTH_HALVING = 0.8  # a piece is halved only if that leaves at most this share of its memory


@dataclass(frozen=True)
class Piece:
    output: int
    box: Box


def pieces_of(func: PrimFunc, dims: Sizes) -> list[Piece]:
    """Return the pieces to check: all of a small output, and a spread of a large one."""
    pieces = []
    for output, buffer in enumerate(func.outputs):
        shape = ix.concrete(buffer.shape, dims)
        if 0 in shape:
            continue
        sizes = _piece_shape(func, output, shape, dims)
        grid = [-(-n // size) for n, size in zip(shape, sizes, strict=True)]
        count = math.prod(grid)
        is_small = math.prod(shape) <= _CHECKED_ELEMENTS
        kept = count if is_small else _CHECKED_ELEMENTS // math.prod(sizes)
        if count > 2:
            kept = min(kept, _EVALUATED_ELEMENTS // _piece_footprint(func, output, sizes, dims))
        for number in np.linspace(0, count - 1, min(max(kept, 2), count)).round().astype(int):
            places = zip(np.unravel_index(number, grid), sizes, shape, strict=True)
            box = (slice(int(i) * size, min(int(i + 1) * size, n)) for i, size, n in places)
            pieces.append(Piece(output, tuple(box)))
    return pieces


def evaluate_piece(
    func: PrimFunc, piece: Piece, inputs: Sequence[np.ndarray], dims: Sizes, precise: bool
) -> np.ndarray:
    """Return one piece of a kernel's results. With `precise`, floats are computed in float64."""
    if not _can_be_cut(func):
        return evaluate_prim_func(func, inputs, dims, precise)[piece.output]
    part, boxes = _restricted(func, piece, dims)
    given = [np.asarray(x[boxes[buffer]]) for buffer, x in zip(func.inputs, inputs, strict=True)]
    return evaluate_prim_func(part, given, dims, precise)[0]


def _can_be_cut(func: PrimFunc) -> bool:
    return all(isinstance(stage, Stage) for stage in func.stages)


def _piece_shape(func: PrimFunc, output: int, shape: tuple[int, ...], dims: Sizes) -> list[int]:
    """Halve the dimension that saves the most memory, until a piece fits or no halving helps."""
    sizes, footprint = list(shape), partial(_piece_footprint, func, output, dims=dims)
    while sizes and _can_be_cut(func) and (needed := footprint(sizes)) > _WORKING_ELEMENTS:
        halved = ([*sizes[:d], -(-n // 2), *sizes[d + 1 :]] for d, n in enumerate(sizes))
        if footprint(smaller := min(halved, key=footprint)) > _WORTH_HALVING * needed:
            break
        sizes = smaller
    return sizes


def _piece_footprint(func: PrimFunc, output: int, sizes: list[int], dims: Sizes) -> int:
    corner = Piece(output, tuple(slice(0, n) for n in sizes))
    return _footprint(_restricted(func, corner, dims)[0], dims)


def _footprint(func: PrimFunc, dims: Sizes) -> int:
    """Return about how many elements the evaluator holds: one array for each operation."""

    def points(axes: Sequence[Symbol]) -> ix.Dim:
        return ix.product(axis.extent for axis in axes if isinstance(axis, Axis))

    counts = [ix.product(buffer.shape) for buffer in func.inputs]
    for stage in func.stages:
        assert isinstance(stage, Stage)
        counts.append(points(stage.axes) * len(expr.nodes(stage.value)))
        if form := contraction(stage):  # a window is copied out for BLAS
            counts += [points(expr.symbols(operand)) for operand in (form.left, form.right)]
    return int(ix.evaluate(ix.total(counts), dims))


def _restricted(func: PrimFunc, piece: Piece, dims: Sizes) -> tuple[PrimFunc, dict[Buffer, Box]]:
    """Return the kernel that computes just one piece, and the box that it reads of each buffer."""
    output = func.outputs[piece.output]
    result = _copy(output)
    spans = zip(result.store, piece.box, strict=True)
    ranges = {i: Range.of(s.start, s.stop - s.start) for i, s in spans if isinstance(i, Axis)}
    stages = still_read([s for s in func.stages if isinstance(s, Stage)], result)
    # An input has no stage, so a stand-in asks for its region.
    sources = [Stage(x, *te.grid(x.shape), expr.const(0, x.dtype)) for x in func.inputs]
    boxes = {
        buffer: tuple(slice(*ix.concrete((r.start, r.start + r.size), dims)) for r in region)
        for buffer, region in regions(result.loads, ranges, [*sources, *stages]).items()
    }
    boxes[result.buffer] = piece.box
    parts = {
        b: Buffer(b.name, tuple(s.stop - s.start for s in box), b.dtype) for b, box in boxes.items()
    }

    def moved(load: Load) -> Load:
        if load.buffer not in boxes:  # a table
            return load
        places = zip(load.indices, boxes[load.buffer], strict=True)
        return parts[load.buffer][[i - s.start for i, s in places]]

    def cut(stage: Stage) -> Stage:
        spans = zip(stage.store, boxes[stage.buffer], strict=True)
        own = {i: s.start + Axis(i.name, s.stop - s.start) for i, s in spans if isinstance(i, Axis)}
        stage = stage.reindex(own).map_loads(moved)
        target = moved(stage.buffer[stage.store])
        return Stage(target.buffer, stage.axes, target.indices, stage.value)

    inputs = tuple(parts[buffer] for buffer in func.inputs)
    return PrimFunc(inputs, (parts[result.buffer],), tuple(map(cut, (*stages, result)))), boxes


def _copy(buffer: Buffer) -> Stage:
    axes, at = te.grid(buffer.shape)
    return Stage(Buffer("piece", buffer.shape, buffer.dtype), axes, at, buffer[at])
