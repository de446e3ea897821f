"""This pass makes a tied embedding read the weights of its product, so they are stored once."""

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir.graph import Binding, Call, Value
from tilewright.ir.traverse import bindings, rewrite
from tilewright.ops import linear, movement


def share_tables(module: IRModule) -> IRModule:
    """Only a model that runs in steps has weights in a layout that every kernel knows."""
    if not module.new_rows:
        return module
    calls = (b.node for b in bindings(module.main.body) if isinstance(b.node, Call))
    weights = {call.args[1] for call in calls if call.op is linear.matmul}

    def shared(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node:
            case Call(movement.gather, (Constant(table), indices), {"axis": 0}) if table.ndim == 2:
                alike = (w for w in weights if isinstance(w, Constant))
                for weight in (w for w in alike if w.data.dtype == table.dtype):
                    if np.array_equal(weight.data.T, table):
                        return builder.emit(movement.gather_columns(weight, indices))
        return None

    return rewrite(module, shared)
