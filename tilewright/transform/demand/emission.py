"""This module turns an edited flow back into a block of kernel calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.ir import BlockBuilder, PrimFunc, Var, structural_hash
from tilewright.ir.expr import Buffer
from tilewright.ir.graph import Binding, Block, GlobalVar, call_tir
from tilewright.ir.infer import result_type
from tilewright.ir.prim import AnyStage, reads
from tilewright.transform.demand.flow import Compound, Flow, Foreign, Kernel, Node


@dataclass(eq=False)
class _Group:
    kernel: Kernel
    stages: list[AnyStage] = field(default_factory=list)  # last first


class Emission:
    """Adds each distinct kernel to the module once."""

    def __init__(self, builder: BlockBuilder) -> None:
        self._builder, self._added = builder, dict[object, GlobalVar]()

    def block(self, flow: Flow, nodes: Sequence[Node]) -> Block:
        """Return the block of a flow's nodes, which must be in order."""
        readers = defaultdict[Buffer, set[_Group | None]](set, {flow.result: {None}})
        parts: list[_Group | Binding] = []
        for node in reversed(nodes):
            kernel = flow.kernels[node.writes[0]]
            if isinstance(node, Foreign):
                parts.append(node.binding)
                for load in node.loads:
                    readers[load.buffer].add(None)
                continue
            for stage in reversed(node.stages() if isinstance(node, Compound) else [node]):
                group, *others = readers[stage.writes[0]]
                if others or group is None or group.kernel is not kernel:
                    parts.append(group := _Group(kernel))
                    flow.kernels[stage.writes[0]] = kernel
                group.stages.append(stage)
                for buffer in reads(stage):
                    readers[buffer].add(group)
        each = (self._call(flow, p) if isinstance(p, _Group) else p for p in reversed(parts))
        return Block(tuple(each), flow.block.result)

    def _call(self, flow: Flow, group: _Group) -> Binding:
        stages, kernel = group.stages[::-1], group.kernel
        binding, original = flow.originals.get(kernel, (None, []))
        if binding and stages == original:
            return binding
        written, outputs = {b for stage in stages for b in stage.writes}, stages[-1].writes[:1]
        inputs = {b: None for stage in stages for b in reads(stage) if b not in written}
        func = PrimFunc(tuple(inputs), outputs, tuple(stages))
        if (key := (structural_hash(func), func.symbols)) not in self._added:
            self._added[key] = self._builder.add_func(func, kernel.name.rstrip("_0123456789"))
        var = flow.value_of(outputs[0])
        assert isinstance(var, Var)
        call = call_tir(self._added[key], list(map(flow.value_of, inputs)), result_type(outputs))
        return Binding(var, call, kernel.origin)
