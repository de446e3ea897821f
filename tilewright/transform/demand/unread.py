"""This pass leaves out of the fused kernels the work that no output needs."""

from dataclasses import replace

from tilewright.ir import BlockBuilder, IRModule
from tilewright.ir.graph import Block
from tilewright.ir.traverse import map_node
from tilewright.options.settings import Settings
from tilewright.transform.demand import notes
from tilewright.transform.demand.emission import Emission
from tilewright.transform.demand.flow import Flow
from tilewright.transform.demand.masks import find_spans
from tilewright.transform.demand.packing import pack_rows
from tilewright.transform.demand.ranges import loosen_ranges
from tilewright.transform.demand.slices import cut_unread_rows
from tilewright.transform.graph.dead_code import remove_dead_code

_ON_A_GPU = "On a GPU, the products still compute the padding."


def skip_unread(module: IRModule, settings: Settings) -> IRModule:
    builder, main, found = BlockBuilder(module), module.main, list[str | None]()
    emission, mask = Emission(builder), {p.name: p for p in main.params}.get(module.padding or "")
    # By the definitions, a NaN or a huge score would pass through a mask.
    trusts_masks = mask is not None or not settings.is_strict

    def edited(block: Block) -> Block:
        inner = (replace(b, node=map_node(b.node, lambda v: v, edited)) for b in block.bindings)
        flow = Flow(module, Block(tuple(inner), block.result))
        padding, is_main = flow.buffer_of(mask) if mask else None, block is main.body
        if padding:
            loosen_ranges(flow)
        cut_unread_rows(cut := flow.copy())
        flow = cut if cut.in_order() is not None else flow
        if trusts_masks:
            find_spans(flow)
        if settings.accelerator:
            found.append(_ON_A_GPU if padding else None)
        elif trusts_masks:
            flow, demand, packed = pack_rows(flow, padding)
            if padding:
                found.append(notes.obstacle(module, demand, packed, padding))
            elif is_main and not packed:
                found.append(notes.offer(flow))
        nodes = flow.in_order()
        assert nodes is not None
        return emission.block(flow, nodes)

    body = edited(main.body)
    functions = {**builder.module().functions, "main": replace(main, body=body)}
    whole = remove_dead_code(replace(module, functions=functions))
    return replace(whole, padding_note=next(filter(None, found), None))
