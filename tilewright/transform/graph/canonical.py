"""This pass gives one form to what exporters write differently, so that they share records."""

import math
from dataclasses import replace

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Binding, Call, Value, Var
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew


def canonicalize(module: IRModule) -> IRModule:
    return rewrite(module, _canonical)


def _canonical(builder: BlockBuilder, binding: Binding) -> Value | None:
    match binding.node:
        case Call(ew.multiply) as call if (
            x := _gelu_input(builder, call)
        ) and x.type == binding.var.type:
            parts = (name for arg in call.args if arg is not x for name in builder.origin_of(arg))
            builder.origin = (*parts, *builder.origin)
            return builder.emit(ew.gelu(x, tanh=False))
        case Call(ew.add | ew.multiply, (Constant() as constant, Var() as x)) as call:
            return builder.emit(replace(call, args=(x, constant)))
    return None


def _is(value: Value, number: float) -> bool:
    match value:
        case Constant(data) if data.size == 1 and data.dtype.kind == "f":
            return bool(data == data.dtype.type(number))
    return False


def _gelu_input(builder: BlockBuilder, product: Call) -> Value | None:
    """Return x if the product is x · ½ · (erf(x / √2) + 1), with the factors in any order."""

    def argument(value: Value) -> Value | None:
        match builder.node_of(value):
            case Call(ew.add, (erf, one)) if _is(one, 1):
                match builder.node_of(erf):
                    case Call(ew.erf, (scaled,)):
                        match builder.node_of(scaled):
                            case Call(ew.divide, (x, root)) if _is(root, math.sqrt(2)):
                                return x
                            case Call(ew.multiply, (x, root)) if _is(root, math.sqrt(0.5)):
                                return x
        return None

    for first, second in (product.args, product.args[::-1]):
        match builder.node_of(first):
            case Call(ew.multiply, pair):
                factors = [*pair, second]
                for x in filter(None, map(argument, factors)):
                    if x in factors and any(_is(factor, 0.5) for factor in factors):
                        return x
    return None
