"""Test data for a kernel, what the evaluator makes of it, and how far a result is from that."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from tilewright.dtypes import HALVES, numpy_type
from tilewright.ir import PrimFunc, expr
from tilewright.ir import index as ix
from tilewright.ir.evaluator import evaluate_prim_func
from tilewright.ir.expr import Buffer
from tilewright.ir.prim import Opaque
from tilewright.ir.types import is_float
from tilewright.schedule.knobs import typical

ERROR_BUDGET = 1e-4
_AT_A_STEP = 0.01


@dataclass(frozen=True)
class Sample:
    dims: list[int]
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    leeway: float  # the share of the elements that may fall on the other side of a step

    @staticmethod
    def of(
        func: PrimFunc, dims: dict[ix.Symbol, int] | None = None, seed: int = 0, quick: bool = False
    ) -> "Sample":
        dims = dims or {symbol: typical(symbol) for symbol in func.symbols}
        random = np.random.default_rng(seed)
        inputs = [_values(buffer, func, dims, random) for buffer in func.inputs]
        sizes = [dims[symbol] for symbol in func.symbols]
        if quick and all(isinstance(stage, Opaque) for stage in func.stages):
            # It has one schedule, so there is nothing to compare, and the evaluator would be slow.
            blank = [
                np.zeros(ix.concrete(b.shape, dims), numpy_type(b.dtype)) for b in func.outputs
            ]
            return Sample(sizes, inputs, blank, leeway=1)
        expected = _exact(func, inputs, dims)
        if not _is_telling(func, inputs, dims, expected):
            inputs = [abs(x) + 0.5 if x.dtype.kind == "f" else x for x in inputs]
            expected = _exact(func, inputs, dims)
        return Sample(sizes, inputs, expected, _AT_A_STEP * any(map(_is_step, func.nodes)))

    def error(self, outputs: list[np.ndarray]) -> float:
        if self.leeway == 1:
            return 0
        return max(
            row_error(*pair, self.leeway) for pair in zip(outputs, self.expected, strict=True)
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs + self.expected)


def _is_step(e: expr.Expr) -> bool:
    """Whether an operation turns the last bit of a float's rounding error into a whole step."""
    if not (
        isinstance(e, expr.Op)
        and is_float(e.args[0].dtype)
        and expr.cost(e.args[0]) + len(expr.loads(e)) > 1
    ):
        return False
    return e.name in ("round", "floor", "ceil") or (e.name == "cast" and not is_float(e.dtype))


def row_error(found: np.ndarray, expected: np.ndarray, leeway: float = 0) -> float:
    """The worst error, relative to the largest magnitude in the same row or pixel.

    A row that cancels or is clipped to nearly nothing is judged as a typical row is.
    With `leeway`, that share of the elements is excused, if they are off by little.
    """
    if found.dtype.name in HALVES:
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    if leeway and found.size:
        with np.errstate(all="ignore"):
            gaps = abs(found.astype(float) - expected)
        limit = np.quantile(np.nan_to_num(gaps), 1 - leeway, method="lower")
        step = max(np.nanmax(abs(expected.astype(float))) / 8, found.dtype.kind != "f")
        found = np.where((gaps > limit) & (gaps <= step), expected, found)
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
        return [r.astype(numpy_type(b.dtype)) for r, b in zip(results, func.outputs, strict=True)]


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
    if "float" not in buffer.dtype:
        # Anything that feeds an index must stay within the smallest dimension indexed.
        extents = ix.concrete([check.extent for check in func.checks], dims)
        direct = [e for c, e in zip(func.checks, extents, strict=True) if _reads(c.value, buffer)]
        limit = min(*direct, 100) if direct else min([*extents, 2])
        return np.asarray(random.integers(max(limit, 1), size=shape)).astype(buffer.dtype)
    draws = _heavy_tailed()
    values = np.resize(np.roll(draws, random.integers(draws.size)), shape) * np.float32(0.5)
    for e in func.nodes:  # weights are scaled as in a trained layer
        if isinstance(e, expr.Reduce) and buffer.constant and _reads(e, buffer):
            values /= math.sqrt(max(typical(ix.product(axis.extent for axis in e.axes)), 1))
    return np.asarray(values).astype(numpy_type(buffer.dtype), copy=False)


def _reads(e: expr.Expr, buffer: Buffer) -> bool:
    return any(load.buffer is buffer for load in expr.loads(e))
