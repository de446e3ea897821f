"""This pass makes products and lookups read the codes of the tensors that a model dequantises."""

from collections.abc import Sequence

from tilewright.base.dtypes import BYTES
from tilewright.ir import BlockBuilder, IRModule
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Call, Value, tensor_type
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, packed, quantized
from tilewright.transform.quantization.product import LONGEST_SUM, Product, Quantized
from tilewright.transform.quantization.rounding import rounded


def read_codes(module: IRModule) -> IRModule:
    return rewrite(module, _on_codes)


def _on_codes(builder: BlockBuilder, binding: Binding) -> Value | None:
    match call := binding.node:
        case Call(movement.gather, (table, indices), {"axis": 0}):
            if source := _unpacking(builder, table, is_transposed=True):
                rows = builder.emit(packed.packed_columns(indices, *source.args, **source.attrs))
                return builder.emit(ew.cast(rows, dtype=tensor_type(table).dtype))
        case Call(linear.matmul | linear.conv):
            product = Product(builder, call)
            if operands := _operands(product):
                return product.multiply(*operands)
    return None


def _operands(product: Product) -> tuple[Quantized, Quantized] | None:
    """Return the operands of a product, if it can multiply the codes of at least the right one."""
    builder, (x, weight) = product.builder, product.call.args
    if tensor_type(x).dtype == "float32" and (source := _unpacking(builder, weight)):
        (codes, scale, zero), form = source.args, source.attrs["form"]
        rows = rounded(product, x, "codes" if form.rounds_input else None, form)
        return rows, Quantized(codes, scale, zero, form)
    if not (right := _bytes(product, weight, product.summed)):
        return None
    builder.origin = (*builder.origin_of(x), *builder.origin_of(weight), *builder.origin)
    left = _bytes(product, x, range(-len(tensor_type(x).shape), 0) if product.window else [-1])
    if left and (not right.scale or ix.upper(product.depth) <= LONGEST_SUM):
        return left, right
    takes_floats = right.scale and product.can_correct_for(right) and not product.is_depthwise
    return (Quantized(x), right) if takes_floats else None


def _bytes(product: Product, operand: Value, axes: Sequence[int]) -> Quantized | None:
    """Describe an operand that is decoded from bytes, unless its parameters vary along `axes`."""
    match decoding := product.builder.node_of(operand):
        case Call(quantized.dequantize, (codes, scale, zero)):
            found = Quantized(codes, scale, zero)
        case Call(quantized.centre, (codes, zero)):
            found = Quantized(codes, None, zero)
        case _:
            return None
    own, *shapes = (tensor_type(each).shape for each in decoding.args)
    varies = any(shape[d] != 1 for shape in shapes for d in axes if -d <= len(shape))
    are_matrices = all(len(tensor_type(each).shape) > 1 for each in product.call.args)
    fits = tensor_type(codes).dtype in BYTES and own == tensor_type(operand).shape
    return found if fits and are_matrices and not varies else None


def _unpacking(builder: BlockBuilder, value: Value, is_transposed: bool = False) -> Call | None:
    """Return the call that unpacks a matrix. A rounding to half floats on the way is left out."""
    match call := builder.node_of(value):
        case Call(packed.unpack) if not is_transposed:
            return call
        case Call(movement.transpose, (x,), {"order": (1, 0)}):
            return _unpacking(builder, x, not is_transposed)
        case Call(ew.cast, (x,), {"dtype": "float32" | "float16" | "bfloat16"}):
            return _unpacking(builder, x, is_transposed)
    return None
