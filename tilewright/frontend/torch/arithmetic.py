"""Translates the elementwise ATen operators, and Python's operators on sizes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tilewright.frontend.emitter import shape_of
from tilewright.frontend.torch.node import Node, Scalar, dtype_name, translates
from tilewright.ir import index as ix
from tilewright.ir import te
from tilewright.ir.expr import UNCOMMON_FUNCTIONS, Expr, apply, select
from tilewright.ir.graph import Operator, Value
from tilewright.ir.index import Dim
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import require


def _trunc(x: Expr) -> Expr:
    return select(x < 0, apply("ceil", x), apply("floor", x))


def _floor_divide(a: Expr, b: Expr) -> Expr:
    """Divide and round down. Subtracting the remainder first makes the division exact."""
    exact = apply("round", (a - ew.floor_mod(a, b)) / b)
    return select(apply("isnan", exact), apply("floor", a / b), exact)


_NAMED_ALIKE = "floor ceil sqrt exp log erf tanh sin cos relu sigmoid reciprocal maximum minimum"
_DIRECT: dict[str, Operator | Callable[..., Expr]] = {
    **{name: ew.special[name] for name in UNCOMMON_FUNCTIONS},
    **{name: getattr(ew, name) for name in _NAMED_ALIKE.split()},
    "abs": ew.absolute,
    "neg": ew.negative,
    "pow": ew.power,
    "fmod": ew.remainder,
    "remainder": ew.modulo,
    "hardswish": ew.hard_swish,
    "bitwise_not": ew.invert,
    "bitwise_and __and__": ew.bit_and,
    "bitwise_or __or__": ew.bit_or,
    "bitwise_xor __xor__": ew.bit_xor,
    "bitwise_left_shift __lshift__": ew.shift_left,
    "bitwise_right_shift __rshift__": ew.shift_right,
    "trunc": _trunc,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, te.const(0, x.dtype))),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: apply("log", x) * (1 / math.log(2)),
    "log10": lambda x: apply("log", x) * (1 / math.log(10)),
}
_COMPARISONS: dict[str, Callable[..., Expr]] = {
    "eq": lambda a, b: apply("eq", a, b),
    "ne": lambda a, b: apply("xor", apply("eq", a, b), True),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


def _direct(op: Operator | Callable[..., Expr]) -> Callable[..., Value]:
    known = op if isinstance(op, Operator) else ew.elementwise("map", op)
    return lambda emit, *args: emit(known(*map(emit.tensor, args)))


def _comparison(compare: Callable[..., Expr]) -> Callable[..., Value]:
    def translate(emit: Node, a: Value, b: Scalar) -> Value:
        other = emit.example(1)
        plain = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(other), other)
        dtype = dtype_name(torch.result_type(emit.example(0), plain))
        return emit.map(compare, emit.tensor(a, dtype), emit.tensor(b, dtype))

    return translate


for _names, _op in _DIRECT.items():
    translates(_names)(_direct(_op))
for _name, _compare in _COMPARISONS.items():
    translates(_name)(_comparison(_compare))
for _name in ("and", "or", "xor", "not"):
    translates(f"logical_{_name}")(_direct(getattr(ew, f"bit_{_name}", ew.invert)))
translates("isnan")(lambda emit, x: emit(ew.is_nan(x)))
translates("isinf")(lambda emit, x: emit(ew.is_inf(x)))


@translates("mul")
def _mul(emit: Node, a: Scalar, b: Scalar) -> Value:
    op = ew.bit_and if emit.dtype == "bool" else ew.multiply
    return emit(op(emit.tensor(a), emit.tensor(b)))


@translates("add")
def _add(emit: Node, a: Scalar, b: Scalar, alpha: Scalar = 1) -> Value:
    op = ew.bit_or if emit.dtype == "bool" else ew.add
    return emit(op(emit.tensor(a), emit.tensor(b if alpha == 1 else _mul(emit, b, alpha))))


@translates("sub")
def _sub(emit: Node, a: Scalar, b: Scalar, alpha: Scalar = 1) -> Value:
    return emit(ew.subtract(emit.tensor(a), emit.tensor(b if alpha == 1 else _mul(emit, b, alpha))))


@translates("div")
def _div(emit: Node, a: Scalar, b: Scalar, *, rounding_mode: str | None = None) -> Value:
    args = emit.tensor(a), emit.tensor(b)
    if rounding_mode == "floor":
        return emit.map(_floor_divide, *args)
    quotient = emit(ew.divide(*args))
    if not rounding_mode:
        return quotient
    rounded = emit.cast(quotient, dtype_name(emit.fx.meta["val"].dtype))  # as PyTorch does
    return emit.map(_trunc, emit.widened(rounded))


@translates("round")
def _round(emit: Node, x: Value, *, decimals: int = 0) -> Value:
    if not decimals:
        return emit(ew.round_even(x))
    return emit.map(lambda x: apply("round", x * 10.0**decimals) / 10.0**decimals, emit.tensor(x))


@translates("where")
def _where(emit: Node, condition: Value, then: Scalar, otherwise: Scalar) -> Value:
    return emit(ew.where(emit.cast(condition, "bool"), emit.tensor(then), emit.tensor(otherwise)))


@translates("clamp")
def _clamp(emit: Node, x: Value, min: Scalar | None = None, max: Scalar | None = None) -> Value:
    for op, limit in ((ew.maximum, min), (ew.minimum, max)):
        x = x if limit is None else emit(op(emit.tensor(x), emit.tensor(limit)))
    return x


@translates("hardtanh")
def _hardtanh(emit: Node, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return _clamp(emit, x, min_val, max_val)


@translates("leaky_relu")
def _leaky_relu(emit: Node, x: Value, negative_slope: float = 0.01) -> Value:
    return emit(ew.prelu(emit.tensor(x), emit.tensor(negative_slope)))


@translates("elu")
def _elu(emit: Node, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return emit(ew.elu(emit.tensor(x), alpha=alpha, scale=scale, inner=input_scale))


@translates("gelu")
def _gelu(emit: Node, x: Value, *, approximate: str = "none") -> Value:
    return emit(ew.gelu(emit.tensor(x), tanh=approximate == "tanh"))


@translates("silu")
def _silu(emit: Node, x: Value) -> Value:
    return _mul(emit, x, emit(ew.sigmoid(emit.tensor(x))))


@translates("native_dropout")
def _dropout(emit: Node, x: Value, p: float, train: bool | None) -> list[Value]:
    require(train is False or not p, "It is in training mode. Call eval() on the model first.")
    return [x, emit.expand(emit.tensor(True, "bool"), shape_of(x))]


def _on_scalars(
    on_sizes: Callable[..., Any] | None, on_data: Callable[..., Expr], dtype: str = ""
) -> Any:
    """Translate a Python operator: symbolically by `on_sizes` if possible, else by `on_data`."""

    def translate(emit: Node, *args: Scalar) -> Scalar:
        if on_sizes and all(isinstance(arg, Dim) for arg in args):
            size: Dim = on_sizes(*args)
            return size
        is_real = any(isinstance(emit.example(n), float | torch.SymFloat) for n in range(len(args)))
        common = dtype or ("float64" if is_real else "int64")
        return emit.map(on_data, *(emit.tensor(arg, common) for arg in args))

    return translate


SCALAR_FUNCTIONS: dict[Callable[..., Any], Callable[..., Scalar]] = {
    **{f: _on_scalars(f, f) for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{getattr(operator, name): _on_scalars(None, f) for name, f in _COMPARISONS.items()},
    operator.floordiv: _on_scalars(operator.floordiv, _floor_divide),
    operator.mod: _on_scalars(operator.mod, ew.floor_mod),
    operator.truediv: _on_scalars(None, operator.truediv, "float64"),
    operator.pow: _on_scalars(None, ew.power_of),
    operator.and_: _on_scalars(None, lambda a, b: apply("and", a, b), "bool"),
    operator.or_: _on_scalars(None, lambda a, b: apply("or", a, b), "bool"),
    torch.sym_not: _on_scalars(None, lambda a: apply("xor", a, True), "bool"),
    torch.sym_max: _on_scalars(ix.maximum, lambda a, b: apply("max", a, b)),
    torch.sym_min: _on_scalars(ix.minimum, lambda a, b: apply("min", a, b)),
    torch.sym_float: _on_scalars(None, lambda a: a, "float64"),
    torch._sym_sqrt: _on_scalars(None, lambda a: apply("sqrt", a), "float64"),
    math.trunc: _on_scalars(None, lambda a: te.cast(a, "int64")),
    math.floor: _on_scalars(None, lambda a: te.cast(apply("floor", a), "int64")),
    math.ceil: _on_scalars(None, lambda a: te.cast(apply("ceil", a), "int64")),
}
