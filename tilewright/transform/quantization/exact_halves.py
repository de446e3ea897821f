"""This pass stores a decoder's float32 weights in 16 bits, where that changes none of them.

Most such models were trained in a half type, and then exported as float32. A step's time goes to
reading its weights, so half the bytes take little more than half the time. Sums stay in float32.
"""

from weakref import WeakKeyDictionary

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Call, Value, tensor_type
from tilewright.ir.sizes import FEW_ROWS, typical
from tilewright.ir.traverse import bindings, rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement

_FEWEST_WEIGHTS = 1024
_halves = WeakKeyDictionary[Constant, Constant | None]()  # a search for plans asks many times


def store_exact_halves(module: IRModule) -> IRModule:
    if not (new_rows := module.new_rows - {0}):
        return module
    in_a_step, read_in_steps = dict.fromkeys(ix.leaves(*new_rows), 1), set[Value]()
    for binding in bindings(module.main.body):
        if isinstance(call := binding.node, Call) and call.op is linear.matmul:
            rows = ix.substitute(ix.product(tensor_type(call.args[0]).shape[:-1]), in_a_step)
            read_in_steps.update(call.args[1:] if typical(rows) <= 2 * FEW_ROWS else ())

    def narrowed(builder: BlockBuilder, binding: Binding) -> Value | None:
        match binding.node:
            case Call(linear.matmul, (x, Constant() as w), attrs) if w in read_in_steps:
                if half := as_half(w):
                    return builder.emit(linear.matmul(x, half, **{"dtype": "float32", **attrs}))
            case Call(movement.gather, (Constant() as table, indices), {"axis": 0}):
                if half := as_half(table):  # it may be the table of a product too
                    found = builder.emit(movement.gather(half, indices, axis=0))
                    return builder.emit(ew.cast(found, dtype="float32"))
        return None

    return rewrite(module, narrowed)


def as_half(weights: Constant) -> Constant | None:
    """Return a float32 matrix in a half type that holds every element exactly, if there is one."""
    data = weights.data
    if data.dtype != np.float32 or data.ndim != 2 or data.size < _FEWEST_WEIGHTS:
        return None
    if weights not in _halves:
        fitting = (x for x in ("bfloat16", "float16") if _exactly(data[:1], x) is not None)
        halves = (_exactly(data, dtype) for dtype in fitting)
        _halves[weights] = next((Constant(half) for half in halves if half is not None), None)
    return _halves[weights]


def _exactly(data: np.ndarray, dtype: str) -> np.ndarray | None:
    with np.errstate(over="ignore"):
        half = data.astype(numpy_type(dtype))
    return half if np.array_equal(half.astype(np.float32), data) else None
