"""This module simplifies a mask that has been written out, since every score will evaluate it."""

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.ir import expr, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Const, Expr, IndexValue, Load, Op
from tilewright.ir.index import Dim
from tilewright.ir.scalar import MEANING

_LARGEST_INDEX = 2**31  # the product of two such still fits an int64


def folded(e: Expr) -> Expr:
    return expr.rewrite(e, None, lambda node: _as_choice(_as_index(node)))


def as_counter(load: Load, data: np.ndarray) -> Expr:
    """Return a load of a constant that only counts up, as the index that it stands for."""
    if data.dtype == np.int64 and data.size and (np.diff(data.ravel()) == 1).all():
        return te.index(load.offset + int(data.flat[0]))
    return load


def _as_index(e: Expr) -> Expr:
    """Return arithmetic on positions as an index or a guard."""
    if not (isinstance(e, Op) and len(e.args) == 2):
        return e
    a, b = map(_position, e.args)
    if a is None or b is None or max(map(abs, (*ix.bounds(a), *ix.bounds(b)))) >= _LARGEST_INDEX:
        return e
    if e.name in ("le", "lt"):
        return expr.guard(b - a - (e.name == "lt"))
    results = {"add": a + b, "sub": a - b, "mul": a * b}
    return te.index(results[e.name]) if e.name in results else e


def _position(e: Expr) -> Dim | None:
    if isinstance(e, Const) and e.dtype == "int64":
        return int(e.value)
    return e.index if isinstance(e, IndexValue) else None


def _as_choice(e: Expr) -> Expr:
    """Return arithmetic on one truth value as a choice between its two results."""
    if not (isinstance(e, Op) and e.dtype == "float32"):
        return e
    if e.name == "cast":
        return expr.select(e.args[0], 1.0, 0.0) if e.args[0].dtype == "bool" else e
    choice, *others = [arg for arg in e.args if not isinstance(arg, Const)] or [e]
    match choice:
        case Op("select", (condition, Const() as a, Const() as b)) if (
            e.name in MEANING and not others
        ):
            return expr.select(condition, *(_value(e, side) for side in (a, b)))
    return e


def _value(e: Op, variable: Const) -> Const:
    """Return the result of an operation, with a number for its one operand that is no constant."""
    numbers = (arg if isinstance(arg, Const) else variable for arg in e.args)
    with np.errstate(all="ignore"):
        result = MEANING[e.name](*(np.array(n.value, numpy_type(n.dtype)) for n in numbers))
    return expr.const(result.item(), e.dtype)
