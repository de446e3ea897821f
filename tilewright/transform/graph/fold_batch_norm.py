"""This pass folds a constant scale and shift of each channel into the convolution before it.

That is what a batch norm is at inference time, however the exporter spelled it.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Binding, Call, Value
from tilewright.ir.traverse import module_uses, rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear


@dataclass(frozen=True)
class _Affine:
    """A convolution with constant weights, plus a bias of shape (channels, 1, ...)."""

    conv: Call
    weight: np.ndarray
    bias: np.ndarray
    origin: tuple[str, ...]


def fold_batch_norm(module: IRModule) -> IRModule:
    uses = module_uses(module)
    known: dict[Value, _Affine] = {}

    def fold(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node:
            case Call(linear.conv, (_, Constant(weight))) as conv if (
                uses[binding.var] == 1 and "dtype" not in conv.attrs  # narrow weights stay so
            ):
                bias = np.zeros((len(weight), *[1] * (weight.ndim - 2)), weight.dtype)
                known[binding.var] = _Affine(conv, weight, bias, binding.origin)
            case Call(ew.add | ew.multiply as op, (x, Constant(data))) | Call(
                ew.add | ew.multiply as op, (Constant(data), x)
            ) if x in known and _per_channel(data, known[x].bias):
                old, data = known[x], np.broadcast_to(data, (1, *known[x].bias.shape))[0]
                origin = tuple(dict.fromkeys(old.origin + binding.origin))
                if op is ew.add:
                    new = _Affine(old.conv, old.weight, old.bias + data, origin)
                else:
                    new = _Affine(old.conv, old.weight * data[:, None], old.bias * data, origin)
                builder.origin = origin
                args = old.conv.args[0], Constant(new.weight)
                product = builder.emit(Call(linear.conv, args, old.conv.attrs))
                result = builder.emit(ew.add(product, Constant(new.bias)))
                if uses[binding.var] == 1:
                    known[result] = new
                return result
        return None

    return rewrite(module, fold)


def _per_channel(data: np.ndarray, bias: np.ndarray) -> bool:
    fits = np.broadcast_shapes(data.shape, (1, *bias.shape)) == (1, *bias.shape)
    return fits and data.dtype != object and bool(np.isfinite(data).all())
