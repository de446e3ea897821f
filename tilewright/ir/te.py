"""Tensor expressions are the notation in which operators are defined.

k = te.axis(a.shape[1])
c = te.compute((m, n), lambda i, j: te.reduce("add", [k], a[i, k] * b[k, j]))
"""

from collections.abc import Callable, Sequence

from tilewright.base.dtypes import HALVES
from tilewright.errors import TilewrightError
from tilewright.ir import expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Expr, Reduce, apply, cast, const, inside, select
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import AnyStage, PrimFunc, Stage, reads, rebind

__all__ = [
    "Tensor",
    "apply",
    "axis",
    "cast",
    "checked",
    "clamped",
    "compute",
    "const",
    "index",
    "inside",
    "placeholder",
    "prim_func",
    "read",
    "reduce",
    "select",
]


class Tensor(Buffer):
    """A tensor is a buffer that remembers the stage that fills it, if any."""

    stage: AnyStage | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)


Definition = Callable[..., Tensor | Sequence[Tensor]]


def placeholder(shape: Sequence[Dim], dtype: str = "float32", name: str = "x") -> Tensor:
    return Tensor(name, tuple(shape), dtype)


def axis(extent: Dim, name: str = "k") -> Axis:
    """Return an axis to reduce over."""
    return Axis(name, extent)


def reduce(combine: str, axes: Sequence[Axis], body: Expr) -> Expr:
    """Combine `body` over `axes` by add, mul, max, min, and or or."""
    if combine not in ("add", "mul", "max", "min", "peak", "and", "or"):
        raise TilewrightError(f"{combine!r} cannot reduce. Use add, mul, max, min, and or or.")
    if body.dtype in HALVES:
        return cast(reduce(combine, axes, cast(body, "float32")), body.dtype)
    if any(axis.extent == 0 for axis in axes):  # such an axis would vanish from a merged one
        return expr.identity(combine, body.dtype)
    return expr.rewrite(Reduce(combine, tuple(axes), body), {a: 0 for a in axes if a.extent == 1})


def checked(value: Expr, extent: Dim) -> Dim:
    """Return an integer from data as an index into `extent` elements, checked at run time."""
    return Checked(cast(value, "int64"), extent)


def clamped(value: Expr, extent: Dim) -> Dim:
    """Return the index in `range(extent)` that is nearest to a number from data. NaN gives 0."""
    if value.dtype == "float32" and ix.upper(extent) <= 2**22:  # then no cast needs to saturate
        above, last = select(value > 0, value, 0), index(extent - 1, value.dtype)
        within: Expr = expr.Op("nearest", (select(above < last, above, last),), "int32")
    else:
        is_narrow = value.dtype == "int32" and ix.upper(extent) < 2**31
        whole = value if is_narrow else cast(apply("round", value), "int64")
        within = apply("min", apply("max", whole, 0), index(extent - 1, whole.dtype))
    return Checked(cast(within, "int64"), extent, is_clamped=True)


def index(value: Dim, dtype: str = "int64") -> Expr:
    """Return an index or a size as a value to compute with."""
    return cast(expr.IndexValue(value), dtype)


def read(x: Buffer, indices: Sequence[Dim], otherwise: expr.Operand = 0) -> Expr:
    """Return `x[indices]`, or `otherwise` where that is out of bounds."""
    return select(inside(indices, x.shape), x[indices], otherwise)


def grid(shape: Sequence[Dim]) -> tuple[tuple[Axis, ...], tuple[Dim, ...]]:
    """Return the axes that cover a shape, and each dimension's index. Extents of 1 get no axis."""
    indices = tuple(0 if n == 1 else Axis(f"i{d}", n) for d, n in enumerate(shape))
    return tuple(i for i in indices if isinstance(i, Axis)), indices


def _may_be_negative(size: Dim) -> bool:
    """Test a size with each factor counted from its least value, so that (h - 2)(w - 2) passes."""
    if ix.lower(size) >= 0:
        return False
    terms, constant = ix.linear(size)
    each = (f for atom in terms for f in ix.factors(atom))
    shifted = {f: ix.Symbol("above", 0, f.high - f.low) + f.low for f in each}
    parts = (k * ix.product(shifted[f] for f in ix.factors(atom)) for atom, k in terms.items())
    return ix.lower(ix.total(parts) + constant) < 0


def compute(shape: Sequence[Dim], element: Callable[..., Expr], name: str = "t") -> Tensor:
    """Return the tensor that holds `element(*indices)` at every position."""
    if any(map(_may_be_negative, shape)):
        raise TilewrightError(
            f"The shape {list(shape)} has a dimension that can be negative. "
            "If it has free sizes, raise their least values."
        )
    axes, indices = grid(shape)
    value = element(*indices)
    if sum(isinstance(e, Reduce) for e in expr.nodes(value)) > 1:
        raise TilewrightError("A stage holds one reduction. Give each a compute() of its own.")
    tensor = Tensor(name, tuple(shape), value.dtype)
    vars(tensor)["stage"] = Stage(tensor, axes, indices, value)
    return tensor


def prim_func(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> PrimFunc:
    """Return the kernel that computes `outputs` from the placeholders `inputs`."""
    results: list[Tensor] = []
    for tensor in outputs:
        fresh = tensor.stage is not None and tensor not in results
        results.append(tensor if fresh else _copy(tensor))
    stages: dict[AnyStage, None] = {}

    def visit(tensor: Buffer) -> None:
        stage = tensor.stage if isinstance(tensor, Tensor) else None
        if stage is None and tensor not in inputs:
            raise TilewrightError(f"{tensor.name} is read but is not an input. Pass it as one.")
        if stage is not None and stage not in stages:
            for source in reads(stage):
                visit(source)
            stages[stage] = None

    for tensor in results:
        visit(tensor)
    tensors = (*inputs, *(tensor for stage in stages for tensor in stage.writes))
    plain = {t: Buffer(t.name, t.shape, t.dtype, t.constant) for t in tensors}
    return PrimFunc(
        tuple(plain[t] for t in inputs),
        tuple(plain[t] for t in results),
        tuple(rebind(stage, plain) for stage in stages),
    )


def _copy(tensor: Tensor) -> Tensor:
    return compute(tensor.shape, lambda *i: tensor[i], "copy")
