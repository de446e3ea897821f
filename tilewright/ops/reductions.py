"""Reductions, and the normalisations that are built from them."""

from collections.abc import Callable, Sequence

from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import Buffer, Expr, IndexValue, apply
from tilewright.ir.index import Axis, Dim
from tilewright.ir.loops import Alloc, For, Scope, Store
from tilewright.ir.te import Tensor
from tilewright.ops.shapes import axis_number, broadcast_load, operator, replaced, require


def _reduced(
    name: str,
    x: Tensor,
    axes: Sequence[int],
    combine: str,
    element: Callable[[Sequence[Dim]], Expr],
    finish: Callable[[Expr], Expr] = lambda total: total,
) -> Tensor:
    """`element` combined over some dimensions of `x`, which are kept with extent 1."""
    over = {d: te.axis(x.shape[d]) for d in sorted(axis_number(a, x.rank) for a in axes)}

    def value(*at: Dim) -> Expr:
        body = element([over.get(d, i) for d, i in enumerate(at)])
        return finish(te.reduce(combine, list(over.values()), body))

    return te.compute([1 if d in over else n for d, n in enumerate(x.shape)], value, name)


def _mean(
    name: str,
    x: Tensor,
    axes: Sequence[int],
    element: Callable[[Sequence[Dim]], Expr],
    finish: Callable[[Expr], Expr] = lambda mean: mean,
) -> Tensor:
    count = ix.product(x.shape[axis_number(a, x.rank)] for a in axes)
    divisor = te.cast(IndexValue(count), x.dtype)
    return _reduced(name, x, axes, "add", element, lambda total: finish(total / divisor))


@operator
def reduce(x: Tensor, *, combine: str, axes: Sequence[int]) -> Tensor:
    return _reduced(combine, x, axes, combine, x.__getitem__)


@operator
def mean(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return _mean("mean", x, axes, x.__getitem__)


@operator
def softmax(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    peak = _reduced("peak", x, axes, "peak", x.__getitem__)
    powers = te.compute(x.shape, lambda *i: apply("decay", x[i] - broadcast_load(peak, i)), "exp")
    scale = _reduced("scale", x, axes, "add", powers.__getitem__, lambda total: 1 / total)
    return te.compute(x.shape, lambda *i: powers[i] * broadcast_load(scale, i), "softmax")


@operator
def log_softmax(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    peak = _reduced("peak", x, axes, "peak", x.__getitem__)

    def shifted(i: Sequence[Dim]) -> Expr:
        return x[i] - broadcast_load(peak, i)

    # The 1 that the peak adds to the sum is kept apart, or it would swallow what the rest add.
    def at_peak(i: Sequence[Dim]) -> Expr:
        return apply("eq", shifted(i), 0)

    ties = _reduced("ties", x, axes, "add", lambda i: te.cast(at_peak(i), x.dtype))
    rest = _reduced(
        "rest", x, axes, "add", lambda i: te.select(at_peak(i), 0, apply("exp", shifted(i)))
    )
    log = te.compute(peak.shape, lambda *i: _log1p(rest[i] + (ties[i] - 1)), "log")
    return te.compute(x.shape, lambda *i: shifted(i) - broadcast_load(log, i), "log_softmax")


def _log1p(x: Expr) -> Expr:
    """The rounding error of 1 + x cancels in the quotient."""
    rounded = 1 + x
    return te.select(apply("eq", rounded, 1), x, apply("log", rounded) * x / (rounded - 1))


@operator
def normalize(x: Tensor, *, axes: Sequence[int], epsilon: float, center: bool = True) -> Tensor:
    """Layer norm without its scale and bias; with `center` off, RMS norm."""
    average = _mean("mean", x, axes, x.__getitem__)

    def deviation(i: Sequence[Dim]) -> Expr:
        return x[i] - broadcast_load(average, i) if center else x[i]

    def square(i: Sequence[Dim]) -> Expr:
        value = deviation(i)
        return value * value

    scale = _mean("scale", x, axes, square, lambda variance: 1 / apply("sqrt", variance + epsilon))
    return te.compute(x.shape, lambda *i: deviation(i) * broadcast_load(scale, i), "normalize")


@operator
def cumulative_sum(x: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    require(x.dtype != "bool", "Booleans cannot be summed. Cast them to integers.")
    d = axis_number(axis, x.rank)
    outer, at = te.grid(replaced(x.shape, d, 1))
    step = Axis("step", x.shape[d])
    at = replaced(at, d, x.shape[d] - 1 - step if reverse else step)
    result, total = te.placeholder(x.shape, x.dtype, "sums"), Buffer("total", (), x.dtype)
    add, write = Store(total[()], x[at], "add"), Store(result[at], total[()])
    scan = For(step, step.extent, (write, add) if exclusive else (add, write))
    start = Store(total[()], te.const(0, x.dtype))
    te.opaque([result], outer, (Alloc(total, Scope.REGISTER, (start, scan)),))
    return result
