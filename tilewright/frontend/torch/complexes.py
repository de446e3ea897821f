"""Translates the ATen operators that take or give complex numbers.

A complex tensor is held as `torch.view_as_real` shows it, with a last axis for its two parts. Only
PyTorch's traced types say which tensors are complex. Most operators take the parts apart, and call
their real translations.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tilewright.errors import TilewrightError
from tilewright.frontend import selecting
from tilewright.frontend.emitter import like, shape_of
from tilewright.frontend.torch.node import TRANSLATIONS, Node, Scalar, Translation, translates
from tilewright.ir.expr import Expr, apply, const, select
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import require

_LARGEST_PRODUCT = 4  # a whole power up to this is taken by multiplying
_REMEDY = "Apply it to the real and imaginary parts."
# These act on each part alone, given the positions of the arguments that hold the numbers.
_LINEAR = {
    "alias clone detach lift_fresh_copy permute unsqueeze view _unsafe_view expand squeeze": (0,),
    "repeat cat slice select split_with_sizes flip diagonal unfold as_strided scalar_tensor": (0,),
    "index _unsafe_index index_select gather neg _neg_view sum mean cumsum": (0,),
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d": (0,),
    "empty empty_strided empty_permuted": (),
    "full": (1,),
    "full_like fill add sub copy slice_scatter select_scatter": (0, 1),
    "index_put constant_pad_nd": (0, 2),
    "where": (1, 2),
}


class Complex(NamedTuple):
    real: Value
    imag: Value


# Their translations get each complex tensor as a `Complex`, and may return one.
_COMPLEX: dict[str, Callable[..., Any]] = {}


def on_complex(names: str) -> Callable[[Translation], Translation]:
    """Register the translation that the named operators have where numbers are complex."""

    def register(translate: Translation) -> Translation:
        for name in names.split():
            _COMPLEX[name] = translate
            TRANSLATIONS.setdefault(name, translate)
        return translate

    return register


def _is_complex(x: Any) -> bool:
    traced = x.meta.get("val") if isinstance(x, torch.fx.Node) else x
    return isinstance(traced, complex) or (isinstance(traced, torch.Tensor) and traced.is_complex())


def involves_complex(node: torch.fx.Node) -> bool:
    given = pytree.tree_leaves([node.args, node.kwargs, node.meta.get("val")])
    return isinstance(node.target, torch._ops.OpOverload) and any(map(_is_complex, given))


def translate(emit: Node, *args: Any, **kwargs: Any) -> Any:
    """Translate any operator that involves complex numbers."""

    def opened(arg: Any, source: Any) -> Any:
        if isinstance(source, list | tuple):
            return list(map(opened, arg, source))
        return parts_of(emit, arg) if _is_complex(source) and isinstance(arg, Value) else arg

    def closed(result: Any) -> Any:
        if isinstance(result, list):
            return list(map(closed, result))
        return stored(emit, result) if isinstance(result, Complex) else result

    if (function := _COMPLEX.get(_name(emit))) is None:
        raise TilewrightError(f"It is not supported on complex numbers. {_REMEDY}")
    return closed(function(emit, *map(opened, args, emit.fx.args), **kwargs))


def _name(emit: Node) -> str:
    return str(emit.fx.target._schema.name.removeprefix("aten::"))


def parts_of(emit: Node, x: Value) -> Complex:
    """Return the parts of a stored tensor. If they were just stacked, that stack goes unread."""
    known: Complex | None = emit.found.get((Complex, x))
    return known or _noted(emit, x, Complex(emit.pick(x, -1, 0), emit.pick(x, -1, 1)))


def stored(emit: Node, z: Complex) -> Value:
    if z not in emit.found:
        real = emit.expand(z.real, shape_of(z.imag))
        whole = Complex(real, emit.expand(z.imag, shape_of(real)))
        x = selecting.stacked(emit, whole, -1)
        _noted(emit, x, whole)
        return x
    known: Value = emit.found[z]
    return known


def _noted(emit: Node, x: Value, z: Complex) -> Complex:
    emit.found[Complex, x], emit.found[z] = z, x
    return z


def _part(emit: Node, x: Any, number: int) -> Any:
    """Return the real or imaginary part of a tensor, a number or a list of tensors."""
    if isinstance(x, Complex | complex):
        return (x.real, x.imag)[number]
    if isinstance(x, list):
        return [_part(emit, each, number) for each in x]
    if not number:
        return x
    return emit.expand(emit.tensor(0), shape_of(x)) if isinstance(x, Value) else 0


def _as_complex(emit: Node, x: Any) -> Complex:
    return Complex(*(emit.tensor(_part(emit, x, number)) for number in (0, 1)))


def _by_parts(positions: Sequence[int], emit: Node, *args: Any, **kwargs: Any) -> Any:
    others = [*(arg for n, arg in enumerate(args) if n not in positions), *kwargs.values()]
    is_plain = not any(isinstance(arg, complex | torch.dtype) for arg in others)
    require(is_plain, f"It is not supported on complex numbers with these arguments. {_REMEDY}")

    def part(number: int) -> Any:
        own = (_part(emit, arg, number) if n in positions else arg for n, arg in enumerate(args))
        return TRANSLATIONS[_name(emit)](emit, *own, **kwargs)

    real, imag = part(0), part(1)
    if not any(map(_is_complex, pytree.tree_leaves(emit.fx.meta["val"]))):
        return real  # a copy into a real tensor drops the imaginary part
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


for _names, _positions in _LINEAR.items():
    _COMPLEX.update(dict.fromkeys(_names.split(), partial(_by_parts, _positions)))

translates("_neg_view")(lambda emit, x: emit(ew.negative(x)))
on_complex("view_as_real")(stored)
on_complex("view_as_complex")(lambda emit, x: x)
on_complex("complex")(lambda emit, real, imag: Complex(real, imag))
on_complex("sym_size")(lambda emit, z, dim: shape_of(z.real)[dim])
on_complex("sym_numel")(lambda emit, z: TRANSLATIONS["sym_numel"](emit, z.real))


@on_complex("_to_copy prims::convert_element_type")
def _converted(emit: Node, x: Value | Complex, *_: torch.dtype) -> Value | Complex:
    if _is_complex(emit.fx):
        return _as_complex(emit, x)
    assert isinstance(x, Complex)
    return emit.map(lambda a, b: abs(a) + abs(b), *x) if emit.dtype == "bool" else x.real


@on_complex("_conj conj_physical _conj_physical")
def _conjugate(emit: Node, z: Complex) -> Complex:
    return Complex(z.real, emit(ew.negative(z.imag)))


def _scale(a: Expr, b: Expr, sign: int = 1) -> Expr:
    """Return a power of two that keeps the squares of two numbers in range, or its reciprocal."""
    most, exponent = apply("max", abs(a), abs(b)), np.finfo(a.dtype).maxexp
    edge, factor = 2.0 ** (exponent * 3 // 8), 2.0 ** (sign * exponent * 3 // 4)
    return select(most > edge, 1 / factor, select(most < 1 / edge, factor, const(1, a.dtype)))


def _magnitude(a: Expr, b: Expr) -> Expr:
    scale = _scale(a, b)
    x, y = a * scale, b * scale
    return apply("sqrt", x * x + y * y) * _scale(a, b, -1)


@on_complex("abs")
def _abs(emit: Node, z: Complex) -> Value:
    return emit.map(_magnitude, *map(emit.tensor, z))


@on_complex("angle")
def _angle(emit: Node, z: Complex | Value) -> Value:
    if isinstance(z, Value):
        return emit.map(lambda x: select(x < 0, math.pi, select(x >= 0, 0, x)), emit.tensor(z))
    return emit.map(lambda a, b: apply("atan2", b, a), *map(emit.tensor, z))


@on_complex("polar")
def _polar(emit: Node, size: Value, angle: Value) -> Complex:
    def part(name: str) -> Value:
        return emit.map(lambda r, t: r * apply(name, t), emit.tensor(size), emit.tensor(angle))

    return Complex(part("cos"), part("sin"))


on_complex("exp")(lambda emit, z: _polar(emit, emit(ew.exp(z.real)), z.imag))
on_complex("log")(lambda emit, z: Complex(emit(ew.log(_abs(emit, z))), _angle(emit, z)))


def _product(times: Callable[[Value, Value], Value], emit: Node, a: Any, b: Any) -> Complex:
    """Multiply two operands, either of which may be real, by a product of real tensors."""
    if not isinstance(a, Complex | complex):
        return Complex(*(times(emit.tensor(a), part) for part in _as_complex(emit, b)))
    if not isinstance(b, Complex | complex):
        return Complex(*(times(part, emit.tensor(b)) for part in _as_complex(emit, a)))
    (p, q), (r, s) = _as_complex(emit, a), _as_complex(emit, b)
    real = emit(ew.subtract(times(p, r), times(q, s)))
    return Complex(real, emit(ew.add(times(p, s), times(q, r))))


@on_complex("mul")
def _multiply(emit: Node, a: Any, b: Any) -> Complex:
    return _product(lambda x, y: emit(ew.multiply(x, y)), emit, a, b)


on_complex("mm bmm matmul")(lambda emit, a, b: _product(emit.matmul, emit, a, b))


@on_complex("div")
def _divide(emit: Node, a: Any, b: Any, *, rounding_mode: None = None) -> Complex:
    divisor, z = b, _as_complex(emit, a)
    if isinstance(b, Complex | complex):
        w = _as_complex(emit, b)
        scale = emit.map(_scale, *w)
        w = _multiply(emit, w, scale)
        divisor = emit.map(lambda x, y, scale: (x * x + y * y) / scale, *w, scale)
        z = _multiply(emit, z, _conjugate(emit, w))
    return Complex(*(emit(ew.divide(part, emit.tensor(divisor))) for part in z))


@on_complex("sgn")
def _sign(emit: Node, z: Complex) -> Complex:
    return _divide(emit, z, emit.map(lambda r: select(r > 0, r, 1), _abs(emit, z)))


@on_complex("pow")
def _power(emit: Node, z: Any, exponent: Scalar) -> Complex:
    is_plain = isinstance(z, Complex) and isinstance(exponent, int | float)
    require(is_plain, "The exponent of a complex power must be a real number. Use exp and log.")
    assert isinstance(exponent, int | float)
    if exponent in range(1, _LARGEST_PRODUCT + 1):
        product: Complex = reduce(partial(_multiply, emit), [z] * int(exponent))
        return product
    size, angle = _abs(emit, z), _angle(emit, z)
    powered = emit(ew.power(size, like(exponent, size)))
    return _polar(emit, powered, emit(ew.multiply(angle, like(exponent, angle))))


on_complex("sqrt")(lambda emit, z: _power(emit, z, 0.5))
on_complex("reciprocal")(lambda emit, z: _divide(emit, 1, z))
