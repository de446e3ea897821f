"""Translates ONNX Runtime's activations, alone or fused into products and convolutions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.frontend.emitter import rank_of
from tilewright.frontend.layers import scaled
from tilewright.frontend.onnx import arithmetic, layers
from tilewright.frontend.onnx.node import Node
from tilewright.ir.expr import apply, select
from tilewright.ir.graph import Value
from tilewright.ops import elementwise as ew
from tilewright.ops.shapes import require

# The defaults of ONNX's Selu.
SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
_STANDARD = "Clip Elu HardSigmoid HardSwish LeakyRelu Relu Sigmoid Softplus Tanh"


def plus(emit: Node, x: Value, *terms: Value | None) -> Value:
    """Return the sum of `x` and the terms that are not None."""
    return arithmetic.Sum(emit, x, *filter(None, terms))


def Gelu(emit: Node, x: Value) -> Value:
    return emit(ew.gelu(x, tanh=False))


def BiasGelu(emit: Node, x: Value, bias: Value) -> Value:
    return Gelu(emit, plus(emit, x, bias))


def FastGelu(emit: Node, x: Value, bias: Value | None = None) -> Value:
    return emit(ew.gelu(plus(emit, x, bias), tanh=True))


def QuickGelu(emit: Node, x: Value, *, alpha: float = 1.702) -> Value:
    return emit(ew.multiply(x, emit(ew.sigmoid(scaled(emit, x, alpha)))))


def _selu(emit: Node, x: Value, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Value:
    return emit(ew.elu(x, alpha=alpha, scale=gamma))


def _scaled_tanh(emit: Node, x: Value, alpha: float, beta: float) -> Value:
    return emit.map(lambda x: alpha * apply("tanh", beta * x), x)


def _parametric_softplus(emit: Node, x: Value, alpha: float, beta: float) -> Value:
    return scaled(emit, emit(ew.softplus(scaled(emit, x, beta))), alpha)


# Their parameters follow `x` in the order in which FusedConv lists them.
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(arithmetic, name) for name in _STANDARD.split()},
    "": lambda emit, x: x,
    "Celu": lambda emit, x, alpha=1.0: emit(ew.elu(x, alpha=alpha, inner=1 / alpha)),
    "ParametricSoftplus": _parametric_softplus,
    "ScaledTanh": _scaled_tanh,
    "Selu": _selu,
    "Softsign": lambda emit, x: emit.map(lambda x: x / (1 + abs(x)), x),
    "ThresholdedRelu": lambda emit, x, alpha=1.0: emit.map(lambda x: select(x > alpha, x, 0), x),
}


def _activation(name: str) -> tuple[Callable[..., Value], list[str]]:
    """Return an activation's translation, and the names of its parameters."""
    require(
        name in _ACTIVATIONS,
        f"The activation {name!r} is not supported. Use the model as it was before optimising.",
    )
    spec = inspect.getfullargspec(_ACTIVATIONS[name])
    return _ACTIVATIONS[name], [*spec.args[2:], *spec.kwonlyargs]


def FusedConv(
    emit: Node,
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    activate, names = _activation(activation)
    total = plus(emit, layers.Conv(emit, x, w, b, **attrs), z)
    return activate(emit, total, **dict(zip(names, activation_params, strict=False)))


def FusedGemm(
    emit: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attrs: Any,
) -> Value:
    activate, names = _activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given |= {"min": activation_alpha, "max": activation_beta}
    parameters = {name: given[name] for name in names if given[name] is not None}
    return activate(emit, layers.Gemm(emit, a, b, c, **attrs), **parameters)


def FusedMatMul(
    emit: Node,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transpose: int, transpose_batch: int) -> Value:
        x = emit.move_axis(x, 0, -2) if transpose_batch else x
        return emit.move_axis(x, -1, -2) if transpose and rank_of(x) > 1 else x

    a, b = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    return scaled(emit, emit.matmul(a, b), alpha)
