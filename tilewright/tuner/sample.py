"""Test data for a kernel, what the evaluator makes of it, and how far a result is from that."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from tilewright.ir import PrimFunc, expr
from tilewright.ir import index as ix
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.ir.expr import Buffer
from tilewright.ir.types import is_float
from tilewright.schedule.knobs import typical

ERROR_BUDGET = 1e-4


@dataclass(frozen=True)
class Sample:
    dims: list[int]
    inputs: list[np.ndarray]
    expected: list[np.ndarray]

    @staticmethod
    def of(func: PrimFunc, dims: dict[ix.Symbol, int] | None = None, seed: int = 0) -> "Sample":
        dims = dims or {symbol: typical(symbol) for symbol in func.symbols}
        random = np.random.default_rng(seed)
        inputs = [_values(buffer, func, dims, random) for buffer in func.inputs]
        expected = _exact(func, inputs, dims)
        if not _is_telling(func, inputs, dims, expected):
            inputs = [abs(x) + 0.5 if x.dtype.kind == "f" else x for x in inputs]
            expected = _exact(func, inputs, dims)
        return Sample([dims[symbol] for symbol in func.symbols], inputs, expected)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs + self.expected)


def row_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The worst error, relative to the largest magnitude in the same row or pixel.

    A row that cancels or is clipped to nearly nothing is judged as a typical row is.
    """
    if found.dtype.kind != "f" or not found.size:
        return 0.0 if np.array_equal(found, expected) else math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
            return math.inf
        found, expected = np.where(finite, found, 0), np.where(finite, expected, 0)
    width = next((n for n in reversed(found.shape) if n > 1), 1)
    scale = np.abs(expected).reshape(-1, width).max(axis=1).astype(np.float64)
    floor = max(np.median(scale[scale > 0]) if scale.any() else 0, np.finfo(found.dtype).tiny)
    with np.errstate(all="ignore"):
        worst = np.max(
            np.abs(found - expected).reshape(-1, width).max(axis=1) / np.maximum(scale, floor)
        )
    return float(worst) if np.isfinite(worst) else math.inf


def _exact(
    func: PrimFunc, inputs: list[np.ndarray], dims: dict[ix.Symbol, int]
) -> list[np.ndarray]:
    results = evaluate_prim_func(func, inputs, dims, precise=True)
    with np.errstate(over="ignore"):
        return [r.astype(b.dtype) for r, b in zip(results, func.outputs, strict=True)]


def _is_telling(
    func: PrimFunc, inputs: list[np.ndarray], dims: dict[ix.Symbol, int], expected: list[np.ndarray]
) -> bool:
    """Signed data says little of a kernel that takes its root, or divides by a sum that cancels."""
    delicate = ("div", "sqrt", "log", "pow")
    if not any(isinstance(e, expr.Op) and e.name in delicate for e in func.nodes):
        return True
    errors = map(row_error, evaluate_prim_func(func, inputs, dims), expected)
    return all(np.isfinite(e).all() for e in expected) and max(errors) < ERROR_BUDGET / 10


@functools.cache
def _heavy_tailed() -> np.ndarray:
    """Drawing is slow, so large tensors repeat these. Their number is prime, so rows differ."""
    return np.random.default_rng(0).standard_t(3, 524287).astype(np.float32)


def _values(
    buffer: Buffer, func: PrimFunc, dims: dict[ix.Symbol, int], random: np.random.Generator
) -> np.ndarray:
    shape = ix.concrete(buffer.shape, dims)
    if not is_float(buffer.dtype):
        # Anything that feeds an index must stay within the smallest dimension indexed.
        extents = ix.concrete([check.extent for check in func.checks], dims)
        direct = [e for c, e in zip(func.checks, extents, strict=True) if _reads(c.value, buffer)]
        limit = min(*direct, 100) if direct else min([*extents, 2])
        return np.asarray(random.integers(max(limit, 1), size=shape)).astype(buffer.dtype)
    draws = _heavy_tailed()
    values = np.resize(np.roll(draws, random.integers(draws.size)), shape).astype(buffer.dtype)
    values *= 0.5
    for e in func.nodes:  # weights are scaled as in a trained layer
        if isinstance(e, expr.Reduce) and buffer.constant and _reads(e, buffer):
            values /= math.sqrt(max(typical(ix.product(axis.extent for axis in e.axes)), 1))
    return values


def _reads(e: expr.Expr, buffer: Buffer) -> bool:
    return any(load.buffer is buffer for load in expr.loads(e))
