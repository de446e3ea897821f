"""Draws the inputs that a kernel is checked on: typical ones, and numerically hard ones."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.base.dtypes import INTEGERS, numpy_type
from tilewright.ir import PrimFunc, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer
from tilewright.ir.headroom import largest_weight
from tilewright.ir.prim import reads
from tilewright.ir.sizes import typical
from tilewright.tuner.measure.reference import Sizes

Inputs = list[np.ndarray]

_DRAWS = 524287  # random values, which large tensors repeat; a prime, so that rows differ
_LARGEST_INDEX = 100  # bounds the rows of its table that a gather reads
_JITTER = 2**-22  # relative; a few roundings of a float32
# The mean and the spreads of nearly equal inputs, on which the rounding errors of a sum pile up.
# A norm is ill-conditioned at the narrow spread, and falls back to the wide one.
_MEAN, _SPREADS = 0.7, (2**-10, 2**-4)
# Bits for the integers and a factor for the floats, in the order to try them. A factor keeps a
# requantised result from saturating, and fewer bits keep a float that is made from them finite.
_INTEGER_RANGES = ((64, 1), (64, 2**-8), (64, 2**-16), (64, 2**-24), (16, 1), (8, 1))


def typical_inputs(func: PrimFunc, dims: Sizes, random: np.random.Generator) -> Inputs:
    """Return heavy-tailed floats, indices that are in range, and other integers as 0 and 1."""
    return [_typical(buffer, func, dims, random) for buffer in func.inputs]


def positive_inputs(inputs: Inputs) -> Inputs:
    """Return the same inputs with every float at 0.5 or above."""
    return [np.asarray(abs(x) + 0.5, x.dtype) if "float" in x.dtype.name else x for x in inputs]


def jittered_inputs(inputs: Inputs, times: float = 1) -> Inputs:
    """Return the same inputs with each float32 moved by a few roundings, as a sum would move it."""
    factors = 1 + np.sign(_heavy_tailed()) * np.float32(_JITTER * times)
    return [
        np.asarray(x * np.resize(factors, x.shape)) if x.dtype == np.float32 else x for x in inputs
    ]


def large_mean_inputs(func: PrimFunc, inputs: Inputs) -> Iterator[Inputs]:
    """For a kernel that sums floats, yield nearly equal activations, the hardest first."""
    sums = (e for e in func.nodes if isinstance(e, expr.Reduce) and e.combine == "add")
    changed = ["float" in buffer.dtype and not buffer.constant for buffer in func.inputs]
    if any(changed) and any("float" in e.dtype for e in sums):
        for spread in _SPREADS:
            yield [
                np.asarray(x * np.float32(spread) + np.float32(_MEAN), x.dtype) if is_changed else x
                for x, is_changed in zip(inputs, changed, strict=True)
            ]


def full_range_inputs(
    func: PrimFunc, inputs: Inputs, random: np.random.Generator
) -> Iterator[Inputs]:
    """Yield inputs whose integers, except indices, span all that they may, the hardest first."""
    indices = _index_sources(func)
    changed = {buffer for buffer in func.inputs if buffer.dtype in INTEGERS} - indices

    def drawn(x: np.ndarray, buffer: Buffer, bits: int, factor: float) -> np.ndarray:
        if buffer in changed:
            wide = _wide_integers(x.dtype, bits, min(x.size, _DRAWS), random)
            if buffer.headroom:
                wide = wide.clip(-largest_weight(buffer.headroom), largest_weight(buffer.headroom))
            return np.resize(wide, x.shape)
        is_scaled = factor != 1 and "float" in x.dtype.name
        return np.asarray(x * np.float32(factor), x.dtype) if is_scaled else x

    for bits, factor in _INTEGER_RANGES if changed else ():
        yield [drawn(*pair, bits, factor) for pair in zip(inputs, func.inputs, strict=True)]


def _wide_integers(
    dtype: np.dtype, bits: int, count: int, random: np.random.Generator
) -> np.ndarray:
    """Return integers of at most `bits` bits: half anywhere in range, and half at its edges."""
    limits = np.iinfo(f"{dtype.kind}{min(dtype.itemsize, bits // 8)}")
    low, high = int(limits.min), int(limits.max)
    edges = np.array([low, low, high, high, max(low, -1), 0, 1, low + 1], dtype)
    anywhere = random.integers(low, high, count, dtype, endpoint=True)
    return np.where(random.random(count) < 0.5, random.choice(edges, count), anywhere)


def _index_sources(func: PrimFunc) -> set[Buffer]:
    """Return the buffers that an index is computed from, directly or through other stages."""
    sources = {load.buffer for check in func.checks for load in expr.loads(check.value)}
    for stage in reversed(func.stages):
        if not sources.isdisjoint(stage.writes):
            sources.update(reads(stage))
    return sources


@functools.cache
def _heavy_tailed() -> np.ndarray:
    return np.random.default_rng(0).standard_t(3, _DRAWS).astype(np.float32) * np.float32(0.5)


def _typical(
    buffer: Buffer, func: PrimFunc, dims: Sizes, random: np.random.Generator
) -> np.ndarray:
    shape, dtype = ix.concrete(buffer.shape, dims), numpy_type(buffer.dtype)
    if "float" in buffer.dtype:
        draws = np.roll(_heavy_tailed(), random.integers(_DRAWS))[: math.prod(shape)]
        for e in func.nodes:  # weights are scaled as in a trained layer
            if isinstance(e, expr.Reduce) and buffer.constant and _reads(e, buffer):
                draws /= math.sqrt(max(typical(ix.product(axis.extent for axis in e.axes)), 1))
    else:
        # Anything that feeds an index must stay within the smallest dimension indexed.
        extents: Sequence[int] = ix.concrete([check.extent for check in func.checks], dims)
        direct = [e for c, e in zip(func.checks, extents, strict=True) if _reads(c.value, buffer)]
        limit = min(*direct, _LARGEST_INDEX) if direct else min([*extents, 2])
        draws = random.integers(max(limit, 1), size=min(math.prod(shape), _DRAWS))
    return np.resize(draws.astype(dtype), shape)


def _reads(e: expr.Expr, buffer: Buffer) -> bool:
    return any(load.buffer is buffer for load in expr.loads(e))
