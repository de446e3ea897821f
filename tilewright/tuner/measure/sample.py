"""Makes test data and expected outputs for a kernel, and measures a result's error."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilewright.base.dtypes import HALVES, numpy_type
from tilewright.ir import PrimFunc, expr
from tilewright.ir import index as ix
from tilewright.ir.narrow_attention import spelled_out
from tilewright.ir.sizes import typical
from tilewright.ir.types import TensorType, is_float
from tilewright.tuner.measure.inputs import (
    Inputs,
    full_range_inputs,
    jittered_inputs,
    large_mean_inputs,
    positive_inputs,
    typical_inputs,
)
from tilewright.tuner.measure.reference import Piece, Sizes, evaluate_piece, pieces_of

ERROR_BUDGET = 1e-4  # of `row_error`; a trial with more fails as wrong
_WELL_CONDITIONED = ERROR_BUDGET / 10  # inputs are a fair test if roundings cause less error
_UNWRITTEN = 0xFE  # fills each byte of the outputs before a run, and makes floats huge
_AT_A_JUMP = 0.01  # the share of the elements that may round to the neighbouring integer
_NARROW_SLACK = 4  # a narrow attention rounds inside, where one tie moves many results a little
_AT_A_POLE = 0.01  # the share of the elements that may be too ill-conditioned to compare
_LARGEST_JUMP = 1 / 8  # of the largest result; an element that is further off is not excused
_ILL_CONDITIONED = ("div", "sqrt", "log", "pow")  # operations that signed data may not suit
_SATURATED = 0.75  # the share of integer results at a limit; a ReLU alone puts half there


@dataclass(frozen=True)
class Sample:
    dims: list[int]
    inputs: Inputs
    outputs: list[TensorType]
    expected: list[tuple[Piece, np.ndarray]]
    leeway: float = 0  # the share of the elements that may round to the neighbouring integer
    # The same sizes with data that is hard on sums or integers. Unchanged inputs are shared.
    harder: Sequence["Sample"] = ()
    # Marks the elements that no float32 kernel gets right. It is slow, so only a failure calls it.
    poles: Callable[[Piece, np.ndarray], np.ndarray] | None = None
    slack: float = 1  # errors count as so many times smaller

    @staticmethod
    def of(
        func: PrimFunc,
        dims: Sizes | None = None,
        seed: int = 0,
        quick: bool = False,
        tables: Mapping[int, np.ndarray] | None = None,
    ) -> "Sample":
        """Draw data for a kernel. With `quick`, an opaque kernel gets no expected outputs.

        `tables` gives some inputs by their positions, in place of drawn ones.
        """
        dims = dims or {symbol: typical(symbol) for symbol in func.symbols}
        random, slack = np.random.default_rng(seed), _NARROW_SLACK if func.narrow else 1
        outputs = [TensorType(ix.concrete(b.shape, dims), b.dtype) for b in func.outputs]
        inputs, defined = typical_inputs(func, dims, random), spelled_out(func)
        leeway = _AT_A_JUMP * any(map(_jumps, defined.nodes))
        inputs = [(tables or {}).get(n, drawn) for n, drawn in enumerate(inputs)]
        blank = Sample([dims[s] for s in func.symbols], inputs, outputs, [], leeway, slack=slack)
        if quick and func.is_opaque:  # the evaluator would be slow
            return blank
        reference = _Reference(defined, dims, blank)
        sample = reference.sample(inputs)
        if reference.is_sensitive and not reference.is_well_conditioned(inputs):
            sample = reference.sample(positive_inputs(inputs))
        kinds = large_mean_inputs(func, inputs), full_range_inputs(func, sample.inputs, random)
        hardest = () if func.is_opaque else filter(None, map(reference.hardest, kinds))
        return replace(sample, harder=list(map(reference.sample, hardest)))

    def error(self, outputs: Sequence[np.ndarray] | None) -> float:
        if outputs is None:  # the kernel reported a failure
            return math.inf
        worst = 0.0
        for piece, values in self.expected:
            found = np.asarray(outputs[piece.output][piece.box])
            error = row_error(found, values, self.leeway) / self.slack
            if worst <= ERROR_BUDGET < error and self.poles and values.dtype.kind == "f":
                found = np.where(self.poles(piece, values), values, found)
                error = row_error(found, values, self.leeway) / self.slack
            worst = max(worst, error)
        return worst

    def unwritten_outputs(self) -> list[np.ndarray]:
        """Return arrays like the outputs, of a value that cannot pass for a result."""
        shapes = ((ix.concrete(t.shape, {}), numpy_type(t.dtype)) for t in self.outputs)
        fill = np.full(8, _UNWRITTEN, np.uint8)
        return [np.broadcast_to(fill.view(dtype)[:1].reshape(()), shape) for shape, dtype in shapes]

    @property
    def nbytes(self) -> int:
        every = self, *self.harder
        arrays = [x for s in every for x in (*s.inputs, *(values for _, values in s.expected))]
        return sum({id(x): x.nbytes for x in arrays}.values())


class _Reference:
    """Computes a kernel's expected outputs, and judges whether inputs make a fair test."""

    def __init__(self, func: PrimFunc, dims: Sizes, blank: Sample) -> None:
        self._func, self._dims, self._blank = func, dims, blank
        self._pieces = pieces_of(func, dims)
        self.is_sensitive = any(
            isinstance(e, expr.Op) and e.name in _ILL_CONDITIONED for e in func.nodes
        )

    def sample(self, inputs: Inputs) -> Sample:
        expected = [(piece, self._exact(piece, inputs)) for piece in self._pieces]
        poles = partial(self._poles, inputs) if self.is_sensitive else None
        return replace(self._blank, inputs=inputs, expected=expected, poles=poles)

    def is_well_conditioned(self, inputs: Inputs) -> bool:
        """Return whether the roundings that any kernel makes stay well within the budget."""
        jittered = jittered_inputs(inputs)
        for piece in {piece.output: piece for piece in self._pieces}.values():
            exact = self._exact(piece, inputs)
            plain = evaluate_piece(self._func, piece, jittered, self._dims, precise=False)
            error = row_error(plain, exact, self._blank.leeway / 2) / self._blank.slack
            if not (np.isfinite(exact).all() and error < _WELL_CONDITIONED):
                return False
        return True

    def hardest(self, attempts: Iterable[Inputs]) -> Inputs | None:
        """Return the first well-conditioned inputs, preferring those that do not saturate."""
        saturating = None
        for inputs in filter(self.is_well_conditioned, attempts):
            if not self._saturates(inputs):
                return inputs
            saturating = saturating or inputs
        return saturating

    def _poles(self, inputs: Inputs, piece: Piece, exact: np.ndarray) -> np.ndarray:
        """Mark the elements that jittered inputs move by more than the budget, if they are few."""
        margin = ERROR_BUDGET / _WELL_CONDITIONED
        moved = (self._exact(piece, jittered_inputs(inputs, n)) for n in (margin, -margin))
        with np.errstate(all="ignore"):
            gaps, scales = np.maximum(*(abs(each - exact) for each in moved)), _row_scales(exact)
            marked = gaps.reshape(len(scales), -1) / scales[:, None] > ERROR_BUDGET
        return np.asarray(marked.reshape(exact.shape) & (marked.mean() <= _AT_A_POLE))

    def _saturates(self, inputs: Inputs) -> bool:
        """Return whether a rescaling clips most results, which would hide an error before it."""
        if not (self._pieces and any(is_float(e.dtype) for e in self._func.nodes)):
            return False
        if "int" not in self._func.outputs[self._pieces[0].output].dtype:
            return False
        values = self._exact(self._pieces[0], inputs)
        return bool(np.isin(values, (values.min(), values.max())).mean() > _SATURATED)

    def _exact(self, piece: Piece, inputs: Inputs) -> np.ndarray:
        result = evaluate_piece(self._func, piece, inputs, self._dims, precise=True)
        with np.errstate(over="ignore"):
            return result.astype(numpy_type(self._func.outputs[piece.output].dtype))


def _jumps(e: expr.Expr) -> bool:
    """Return whether an operation can turn a float's rounding error into an error of 1."""
    if not (isinstance(e, expr.Op) and is_float(e.args[0].dtype)):
        return False
    if expr.cost(e.args[0]) + len(expr.loads(e)) <= 1:  # a bare input has no rounding error
        return False
    return e.name in ("round", "nearest", "floor", "ceil") or (
        e.name == "cast" and not is_float(e.dtype)
    )


def row_error(found: np.ndarray, expected: np.ndarray, leeway: float = 0) -> float:
    """Return the worst error, relative to the largest magnitude in the same row or pixel.

    A row that cancels or is clipped to nearly nothing is judged as a typical row is.
    With `leeway`, that share of the elements is excused, if they are off by little.
    """
    if found.dtype.name in HALVES:
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    if leeway and found.size:
        with np.errstate(all="ignore"):
            gaps = abs(found.astype(float) - expected)
        limit = np.quantile(np.nan_to_num(gaps), 1 - leeway, method="lower")
        jump = max(np.nanmax(abs(expected.astype(float))) * _LARGEST_JUMP, found.dtype.kind != "f")
        found = np.where((gaps > limit) & (gaps <= jump), expected, found)
    if found.dtype.kind != "f" or not found.size:
        return 0.0 if np.array_equal(found, expected) else math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
            return math.inf
        found, expected = np.where(finite, found, 0), np.where(finite, expected, 0)
    scales = _row_scales(expected)
    with np.errstate(all="ignore"):
        worst = np.max(np.abs(found - expected).reshape(len(scales), -1).max(axis=1) / scales)
    return float(worst) if np.isfinite(worst) else math.inf


def _row_scales(expected: np.ndarray) -> np.ndarray:
    """Return each row's largest magnitude, or that of a typical row if that is more."""
    width = next((n for n in reversed(expected.shape) if n > 1), 1)
    scale = np.abs(expected).reshape(-1, width).max(axis=1).astype(np.float64)
    floor = max(np.median(scale[scale > 0]) if scale.any() else 0, np.finfo(expected.dtype).tiny)
    return np.asarray(np.maximum(scale, floor))
