"""This pass eliminates common subexpressions: it computes each distinct operator call once."""

from collections.abc import Hashable

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Binding, Call, Operator, Value
from tilewright.ir.traverse import rewrite

_SMALL = 64  # constants up to this size are compared by value


def remove_repeated_code(module: IRModule) -> IRModule:
    # Branches and loop bodies are left alone: what they bind is not visible after them.
    outermost = {binding.var for binding in module.main.body.bindings}
    first: dict[Hashable, Value] = {}

    def reuse(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node:
            case Call(Operator() as op, args, attrs) if binding.var in outermost:
                key = op, tuple(map(_identity, args)), repr(sorted(attrs.items()))
                earlier = first.setdefault(key, binding.var)
                return None if earlier is binding.var else earlier
        return None

    return rewrite(module, reuse)


def _identity(value: Value) -> Hashable:
    if isinstance(value, Constant) and value.data.size <= _SMALL and not value.is_symbolic:
        return value.type, value.data.tobytes()
    return value
