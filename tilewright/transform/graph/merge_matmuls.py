"""This pass merges products that share an input, as those for Q, K and V do, into a wider one.

Only products that are next reshaped are merged. The others usually have an activation, and
fusing that gains more.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Binding, Call, Value, tensor_type
from tilewright.ir.traverse import arguments, count_uses, rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement


@dataclass(frozen=True)
class _Projection:
    weight: np.ndarray
    bias: np.ndarray
    bindings: tuple[Binding, ...]  # the matmul, then the addition of its bias if it has one


def merge_matmuls(module: IRModule) -> IRModule:
    merged = (group for group in _groups(module) if len(group) > 1)
    group_of = {member.bindings[0].var: group for group in merged for member in group}
    slices: dict[Value, Value] = {}

    def merge(builder: BlockBuilder, binding: Binding) -> Value | None:
        group = group_of.get(binding.var)
        if group and binding.var is group[0].bindings[0].var:
            builder.origin = tuple(o for p in group for b in p.bindings for o in b.origin)
            weight = Constant(np.concatenate([p.weight for p in group], axis=1))
            first = binding.node
            assert isinstance(first, Call)
            whole = builder.emit(replace(first, args=(first.args[0], weight)))
            if any(len(p.bindings) > 1 for p in group):
                bias = Constant(np.concatenate([p.bias for p in group]))
                whole = builder.emit(ew.add(whole, bias))
            builder.origin, start, last = (), 0, len(tensor_type(whole).shape) - 1
            for p in group:
                part = movement.slice_(whole, axis=last, start=start, size=len(p.bias))
                slices[p.bindings[-1].var] = builder.emit(part)
                start += len(p.bias)
        return slices.get(binding.var)

    return rewrite(module, merge)


def _groups(module: IRModule) -> list[list[_Projection]]:
    body = module.main.body
    uses = count_uses(body)
    only_user = {v: b for b in body.bindings for v in arguments(b.node) if uses[v] == 1}

    def is_reshaped(value: Value) -> bool:
        user = only_user.get(value)
        match user and user.node:
            case Call(ew.multiply, (_, Constant(scale))) if user and scale.size == 1:
                return is_reshaped(user.var)
            case Call(movement.reshape):
                return True
        return False

    groups: defaultdict[object, list[_Projection]] = defaultdict(list)
    for binding in body.bindings:
        match binding.node:
            case Call(linear.matmul, (x, Constant(weight))) if weight.ndim == 2:
                dtype = numpy_type(tensor_type(binding.var).dtype)
                found = _Projection(weight, np.zeros(weight.shape[1], dtype), (binding,))
                user = only_user.get(binding.var)
                match user and user.node:
                    case Call(ew.add, (_, Constant(bias)) | (Constant(bias), _)) if (
                        user and bias.shape == found.bias.shape
                    ):
                        found = _Projection(weight, bias, (binding, user))
                if is_reshaped(found.bindings[-1].var):
                    groups[x, weight.dtype].append(found)
    return list(groups.values())
