"""Names a kernel as a user would: `attention`, `layer_norm`, `conv2d_3x3+relu`."""

import re
from collections.abc import Sequence

from tilewright.ir import PrimFunc, expr
from tilewright.ir.prim import Stage

# A fused function is named after its reductions. This table maps such names to usual layers.
_LAYERS = {
    r"(matmul_)?(peak_scale|max_add)_matmul": "attention",
    r"peak_scale|max_add": "softmax",
    r"peak_ties_rest": "log_softmax",
    r"mean_(scale|mean)": "layer_norm",
    r"\bscale": "rms_norm",
    r"^add$": "sum",
    r"(extremes_?)+": "min_max",
    r"row_scales(_row_scales)*": "row_scales",
}
# Nodes whose own names say more than their reductions do.
_NAMED_BY_NODE = re.compile(r"(instance|group)_norm|global_average_pool|conv_transpose")
# Activations, by the operations that they take. The first that fits names the epilogue.
_ACTIVATIONS = {
    "gelu": {"erf"},
    "tanh": {"tanh"},
    "sigmoid": {"exp", "div"},
    "clip": {"max", "min"},
    "relu": {"max"},
}
_GATED = {"tanh": "gelu", "sigmoid": "silu", "clip": "hard_swish"}  # multiplied by their input
# These kernels skip unread work, and stand for no node of the model.
_OF_DEMAND = {"mask", "spans", "needed_rows", "pack_rows", "unpack_rows"}
_MOST_OPERATORS = 3  # in a name, so that it fits a table's column


def kernel_name(func: PrimFunc, function: str, operators: Sequence[str]) -> str:
    """Return a kernel's name, given that of its function and the types of its nodes."""
    name, types = re.sub(r"_\d+$", "", function), list(dict.fromkeys(map(_snake_case, operators)))
    stages = [s for s in func.stages if isinstance(s, Stage) and s.reduction is not None]
    if name == "quantize" and "quantize" not in " ".join(types):  # a layer's variant added it
        return name
    if name in _OF_DEMAND:
        return name
    if not stages:
        return "+".join(types[-_MOST_OPERATORS:]) or name
    if name in ("conv", "matmul"):  # the last step of a norm may have joined it
        types = [each for each in types if "norm" not in each]
    if by_node := _NAMED_BY_NODE.search(" ".join(types)):
        return by_node[0]
    if name in ("conv", "matmul"):
        layer = _convolution(stages[0]) if name == "conv" else name
        return "+".join([layer, *_epilogue(stages[0])])
    if name == "mean" and len(func.stages) > 1 and "sqrt" in _operations(func.nodes):
        return "rms_norm"
    for reductions, layer in _LAYERS.items():
        name = re.sub(f"_?(?:{reductions})", f"+{layer}", name)
    return name.lstrip("+")


def _snake_case(operator: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", operator).lower()


def _convolution(stage: Stage) -> str:
    assert stage.reduction is not None
    filters, *rest = expr.loads(stage.reduction.body)[-1].buffer.shape or (1,)
    if len(rest) < 2:  # its weight is a single number
        return "conv"
    depth, *window = rest
    kind = "depthwise_conv" if depth == 1 != filters else "conv"
    return f"{kind}{len(window)}d_{'x'.join(map(str, window))}"


def _epilogue(stage: Stage) -> list[str]:
    """Return the residual sum and the activation that follow a stage's reduction."""
    assert stage.reduction is not None
    inside = set(expr.nodes(stage.reduction.body))
    after = [e for e in expr.nodes(stage.value) if e not in inside]
    sums = (e for e in after if isinstance(e, expr.Op) and e.name in ("add", "sub"))
    # A quantised residual is widened and centred. The corrections for zero points are int32.
    terms = (
        expr.unwidened(arg)
        for e in sums
        for arg in e.args
        if e.name == "add" or arg.dtype == "int32"
    )
    loads = (e for e in terms if isinstance(e, expr.Load) and e.dtype != "int32")
    has_residual = any(not e.buffer.constant and e.buffer.shape for e in loads)
    activation = next((name for name, ops in _ACTIVATIONS.items() if ops <= _operations(after)), "")
    products = (e.args for e in after if isinstance(e, expr.Op) and e.name == "mul")
    if any(all(stage.reduction in expr.nodes(factor) for factor in pair) for pair in products):
        activation = _GATED.get(activation, activation)
    return list(filter(None, ["add" * has_residual, activation]))


def _operations(nodes: Sequence[expr.Expr]) -> set[str]:
    return {e.name for e in nodes if isinstance(e, expr.Op)}
