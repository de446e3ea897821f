"""This pass makes local rewrites that remove work or help fusion. None loses accuracy."""

from dataclasses import replace

import numpy as np

from tilewright.base.dtypes import HALVES
from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Call, Node, Value, tensor_type
from tilewright.ir.traverse import rewrite
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement, reductions

_NEUTRAL = {ew.add: 0, ew.subtract: 0, ew.multiply: 1, ew.divide: 1, ew.power: 1}
_FEWEST_PIXELS = 16  # with fewer, a sum for each channel saves nothing


def simplify(module: IRModule) -> IRModule:
    return rewrite(module, _simplify)


def _uniform(value: Value) -> float | None:
    """Return the number that fills a constant, if one does."""
    if not isinstance(value, Constant) or value.is_symbolic or not value.data.size:
        return None
    first = value.data.flat[0]
    same = first == value.data.flat[-1] and np.all(value.data == first)
    return float(first) if same else None


def _simplify(builder: BlockBuilder, binding: Binding) -> Value | None:
    call = binding.node
    if not (isinstance(call, Call) and call.args):
        return None
    op, x, last = call.op, call.args[0], call.args[-1]
    unchanged = x.type == binding.var.type
    before = builder.node_of(x)

    if op in (movement.reshape, movement.expand, ew.cast) and unchanged:
        return x
    if op in _NEUTRAL and unchanged and _uniform(last) == _NEUTRAL[op]:
        return x
    fits_last = last.type == binding.var.type
    if op in (ew.add, ew.multiply) and fits_last and _uniform(x) == _NEUTRAL[op]:
        return last
    if op is ew.power and unchanged and _uniform(last) in (2, 3):
        square = builder.emit(ew.multiply(x, x))
        return square if _uniform(last) == 2 else builder.emit(ew.multiply(square, x))
    if op is ew.log:
        return _log_sum_exp(builder, x)
    if isinstance(before, Call):
        if op is movement.reshape and before.op is movement.reshape:
            (source,) = before.args
            is_undone = source.type == binding.var.type
            return source if is_undone else builder.emit(replace(call, args=before.args))
        if op is linear.conv and before.op is movement.pad:
            return _absorb_padding(builder, call, before)
        if op is reductions.normalize and before.op is movement.reshape:
            return _groups_of_image(builder, call, before.args[0])
        if op in (linear.matmul, ew.add) and before.op is movement.reshape:
            return _keep_batch_apart(builder, call, before.args[0])
    return None


def _log_sum_exp(builder: BlockBuilder, x: Value) -> Value | None:
    """Replace log(sum(exp(x))) by one operator, which neither overflows nor loses small terms."""

    def source(value: Value) -> Node | None:
        """Return the node that makes a value, looking through a cast to half floats and back."""
        match node := builder.node_of(value):
            case Call(ew.cast, (half,)) if tensor_type(half).dtype in HALVES:
                match builder.node_of(half):
                    case Call(ew.cast, (wide,)) if wide.type == value.type:
                        return builder.node_of(wide)
        return node

    match source(x):
        case Call(reductions.reduce, (terms,), {"combine": "add", "axes": axes}):
            match source(terms):
                case Call(ew.exp, args):
                    return builder.emit(reductions.log_sum_exp(*args, axes=axes))
    return None


def _absorb_padding(builder: BlockBuilder, conv: Call, pad: Call) -> Value | None:
    before, after, window = pad.attrs["before"], pad.attrs["after"], conv.attrs["window"]
    zeros = pad.attrs["mode"] == "constant" and pad.attrs["fill"] == 0
    amounts = (*before, *after, *window.before, *window.after)
    grows = all(isinstance(n, int) and n >= 0 for n in amounts)
    if not (zeros and grows) or any((*before[:2], *after[:2])):
        return None
    builder.origin = builder.origin_of(conv.args[0]) + builder.origin
    wider = replace(
        window,
        before=tuple(a + b for a, b in zip(window.before, before[2:], strict=True)),
        after=tuple(a + b for a, b in zip(window.after, after[2:], strict=True)),
    )
    return builder.emit(Call(conv.op, (pad.args[0], conv.args[1]), {**conv.attrs, "window": wider}))


def _groups_of_image(builder: BlockBuilder, norm: Call, image: Value) -> Value | None:
    """Normalise groups of channels without the reshape, which would hide the image's layout."""
    shape, grouped = (tensor_type(value).shape for value in (image, *norm.args))
    if min(len(shape), len(grouped)) < 3 or not norm.attrs.get("center", True):
        return None
    (batch, channels, *pixels), groups = shape, grouped[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and 0 < groups < channels):
        return None
    is_whole = tuple(norm.attrs["axes"]) == tuple(range(2, len(grouped))) and batch == grouped[0]
    if channels % groups or not is_whole or ix.upper(ix.product(pixels)) < _FEWEST_PIXELS:
        return None
    normal = reductions.normalize_groups(image, groups=groups, epsilon=norm.attrs["epsilon"])
    return builder.emit(movement.reshape(builder.emit(normal), shape=grouped))


def _keep_batch_apart(builder: BlockBuilder, call: Call, rows: Value) -> Value | None:
    """Apply weights before batch and sequence are flattened, so algorithms can tell them apart."""
    shape, flat, weight = (tensor_type(value).shape for value in (rows, *call.args))
    flattened = len(shape) == 3 and len(flat) == 2 and shape[-1] == flat[-1]
    if not flattened or len(weight) != (2 if call.op is linear.matmul else 1):
        return None
    result = builder.emit(replace(call, args=(rows, call.args[1])))
    return builder.emit(movement.reshape(result, shape=(flat[0], tensor_type(result).shape[-1])))
