"""This pass moves the unpacking of a matrix into the products and lookups that read it."""

import numpy as np

from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Call, Operator, Value, tensor_type
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, packed, quantized

_NO_SHIFT = Constant(np.zeros((), "float32"))


def keep_packed(module: IRModule) -> IRModule:
    return rewrite(module, _absorbed)


def _absorbed(builder: BlockBuilder, binding: Binding) -> Value | None:
    match binding.node:
        case Call(linear.matmul, (x, weight)) if tensor_type(x).dtype == "float32":
            if source := _unpacking(builder, weight, is_transposed=False):
                return multiply_packed(builder, x, list(source.args), source.attrs["form"])
        case Call(movement.gather, (table, indices), {"axis": 0}):
            if source := _unpacking(builder, table, is_transposed=True):
                rows = builder.emit(packed.packed_columns(indices, *source.args, **source.attrs))
                return builder.emit(ew.cast(rows, dtype=tensor_type(table).dtype))
    return None


def _unpacking(builder: BlockBuilder, value: Value, is_transposed: bool) -> Call | None:
    """Return the call that unpacks a matrix. A rounding to half floats on the way is left out."""
    match call := builder.node_of(value):
        case Call(packed.unpack) if not is_transposed:
            return call
        case Call(movement.transpose, (x,), {"order": (1, 0)}):
            return _unpacking(builder, x, not is_transposed)
        case Call(ew.cast, (x,), {"dtype": "float32" | "float16" | "bfloat16"}):
            return _unpacking(builder, x, is_transposed)
    return None


def multiply_packed(
    builder: BlockBuilder,
    x: Value,
    matrix: list[Value],
    form: packed.Format,
    block_steps: Operator = packed.block_steps,
    in_steps: Operator = quantized.in_steps,
) -> Value:
    """Return `x` times the matrix of these words, scales and zero points, which is padded.

    `block_steps` and `in_steps` round `x` to bytes, if the format says so.
    """
    emit, (*rows, depth) = builder.emit, tensor_type(x).shape
    panels, groups, count, _ = words = tensor_type(matrix[0]).shape
    group = count * (32 // form.bits)
    if missing := groups * group - depth:
        none = (0,) * len(rows)
        x = emit(movement.pad(x, before=(*none, 0), after=(*none, missing)))
    if block := packed.block_length(words, form):
        x = emit(movement.reshape(x, shape=(*rows, groups, group // block, block)))
        steps, zeros = emit(block_steps(x)), matrix[2]
        whole = emit(in_steps(x, steps, _NO_SHIFT, dtype="int8"))
        shared = float(zeros.data) if isinstance(zeros, Constant) and not zeros.data.ndim else None
        offsets = emit(packed.block_offsets(whole, steps, factor=-1 if shared is None else -shared))
        own = matrix if shared is None else matrix[:2]
        result = emit(packed.integer_matmul(whole, steps, offsets, *own, form=form))
    else:
        result = emit(packed.packed_matmul(x, *matrix, form=form))
    flat = emit(movement.reshape(result, shape=(*rows, ix.product([panels, packed.PANEL]))))
    return emit(movement.slice_(flat, axis=len(rows), start=0, size=form.columns))
