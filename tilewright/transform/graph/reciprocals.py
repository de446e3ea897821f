"""This pass multiplies by a constant's reciprocal instead of dividing, where that is harmless.

The last bit cannot matter where the quotient only feeds a smooth function, as in GELU and
attention. Elsewhere a floor or a comparison might notice.
"""

from collections import Counter

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Binding, Call, Value
from tilewright.ir.traverse import bindings, module_uses, rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import reductions

_SMOOTH = (ew.erf, ew.tanh, ew.sigmoid, reductions.softmax)
_SMALLEST, _LARGEST = 1e-30, 1e30  # divisors between these have a normal float32 as a reciprocal


def use_reciprocals(module: IRModule) -> IRModule:
    uses, smooth_uses = module_uses(module), Counter[Value]()
    for binding in reversed(list(bindings(module.main.body))):
        match binding.node:
            case Call(op, args) if op in _SMOOTH:
                smooth_uses.update(args)
            case Call(ew.add, args) if smooth_uses[binding.var] == uses[binding.var]:
                smooth_uses.update(args)

    def multiply(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node:
            case Call(ew.divide, (x, Constant(divisor))) if divisor.dtype.kind == "f":
                ordinary = np.all((abs(divisor) > _SMALLEST) & (abs(divisor) < _LARGEST))
                if ordinary and smooth_uses[binding.var] == uses[binding.var]:
                    return builder.emit(ew.multiply(x, Constant(np.asarray(1 / divisor))))
        return None

    return rewrite(module, multiply)
