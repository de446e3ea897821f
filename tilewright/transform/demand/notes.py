"""This module tells the user why padding is still computed, and when naming it would help."""

from tilewright.errors import listed, shell_line
from tilewright.ir import IRModule
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer
from tilewright.ir.prim import Stage
from tilewright.ir.sizes import typical
from tilewright.transform.demand.flow import Flow, Foreign
from tilewright.transform.demand.masks import MaskedAttention
from tilewright.transform.demand.needs import EVERYTHING, Demand
from tilewright.transform.demand.packing import weights_per_row

_MOST_NAMES = 3


def obstacle(module: IRModule, demand: Demand, packed: set[Buffer], mask: Buffer) -> str | None:
    """Return a note if a product still computes the padding of a mask that the user has named."""
    flow = demand.flow
    for node in reversed(demand.order):
        key = node.writes[0]
        if not isinstance(node, Stage) or key in packed or not _multiplies_tokens(node, mask):
            continue
        cause = _last_to_need_all(demand, key)
        names = flow.kernels[cause].origin[-_MOST_NAMES:]
        who = f"the node{'s' * (len(names) > 1)} {listed(names)}" if names else "an output"
        what = "In some layers, the" if packed else "The"
        return f"{what} padding of {module.padding!r} is still computed, for {who}."
    return None


def _has_tokens(buffer: Buffer, mask: Buffer) -> bool:
    tokens = mask.shape[-1]
    sizes = tokens, ix.product(mask.shape), *ix.leaves(tokens)
    return any(size in sizes for size in buffer.shape if size != 1)


def _multiplies_tokens(stage: Stage, mask: Buffer) -> bool:
    rows = Buffer("rows", tuple(axis.extent for axis in stage.axes[:-1]))
    return bool(weights_per_row(stage, ())) and _has_tokens(rows, mask)


def _last_to_need_all(demand: Demand, key: Buffer) -> Buffer:
    """Follow the readers that need every row, up to the one that is not itself needed whole."""
    flow = demand.flow

    def rows(buffer: Buffer) -> int:
        return typical(ix.product(buffer.shape[:-1]))

    while demand.needs.get(key) == EVERYTHING and demand.reads[key]:
        reads = demand.reads[key]
        reader = next((read for read in reads if read.needs == EVERYTHING), reads[0]).reader
        if not flow.kernels[reader].origin:
            break
        is_mixed, key = rows(reader) < rows(key), reader
        if is_mixed:
            break
    return key


def offer(flow: Flow) -> str | None:
    """Return a note if an input masks the keys, and an output has a value at each of its places."""
    spans = (node.margins for node in flow.nodes.values() if isinstance(node, MaskedAttention))
    inputs = {buffer for span in spans for buffer in flow.inputs_of(span)}
    result = flow.nodes.get(flow.result)
    outputs = [e.buffer for e in result.loads] if isinstance(result, Foreign) else [flow.result]
    for param in flow.params:
        mask = flow.buffer_of(param)
        is_mask = mask in inputs and len(mask.shape) == 2
        if is_mask and any(len(each.shape) > 2 and _has_tokens(each, mask) for each in outputs):
            return (
                "Padding is computed, since an output has a value at every position. If you read "
                f"none where {param.name!r} is 0, add {shell_line([['--padding', param.name]])}."
            )
    return None
