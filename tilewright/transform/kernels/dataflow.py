"""A dataflow is a run of kernel calls on one device, as the list of stages that fusion edits."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from tilewright.ir import BlockBuilder, Constant, IRModule, PrimFunc, expr, structural_hash
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.graph import Binding, Block, GlobalVar, Value, call_tir, tensor_type
from tilewright.ir.infer import result_type
from tilewright.ir.prim import AnyStage, Stage, reads, rebind
from tilewright.ir.traverse import arguments, graph_functions, map_node, module_uses
from tilewright.ir.types import TensorType, VirtualDevice


@dataclass
class Dataflow:
    stages: list[AnyStage] = field(default_factory=list)
    sources: dict[Buffer, Value] = field(default_factory=dict)  # what the run reads from outside
    results: dict[Value, Buffer] = field(default_factory=dict)  # what is needed after the run
    origins: dict[Buffer, tuple[str, ...]] = field(default_factory=dict)
    titles: dict[Buffer, str] = field(default_factory=dict)  # the reduction fused into each stage


_NAME_PARTS = 4  # keeps the name of a kernel with many reductions short
Grouping = Callable[[Dataflow], list[list[AnyStage]]]


def regroup(module: IRModule, group: Grouping) -> IRModule:
    """Replace each run of `call_tir`s by one kernel for each group of stages that `group` gives."""
    builder = BlockBuilder(replace(module, functions={}, operators={}))
    uses = module_uses(module)
    values: dict[Value, Value] = {}
    added: dict[object, GlobalVar] = {}

    def current(value: Value) -> Value:
        return values.get(value, value)

    def emit_kernel(stages: Sequence[AnyStage], outputs: list[Buffer], flow: Dataflow) -> None:
        written = [buffer for stage in stages for buffer in stage.writes]
        inputs = {b: None for stage in stages for b in reads(stage) if b not in written}
        func = PrimFunc(tuple(inputs), tuple(outputs), tuple(stages))
        key = structural_hash(func), func.symbols
        if key not in added:
            added[key] = builder.add_func(func, _title(stages, flow))
        builder.origin = tuple({o: None for buffer in written for o in flow.origins[buffer]})
        args = [current(flow.sources[buffer]) for buffer in inputs]
        result = builder.emit(call_tir(added[key], args, result_type(outputs)))
        flow.sources.update(zip(outputs, builder.fields(result), strict=True))

    def emit_run(run: list[Binding]) -> None:
        flow = _flatten(module, run, uses)
        groups = group(flow)
        needed = set(flow.results.values())
        for stages in groups:
            own = {buffer for stage in stages for buffer in stage.writes}
            needed.update(b for stage in stages for b in reads(stage) if b not in own)
        for stages in groups:
            if outputs := [b for stage in stages for b in stage.writes if b in needed]:
                emit_kernel(stages, outputs, flow)
        values.update((var, flow.sources[buffer]) for var, buffer in flow.results.items())

    def run_of(binding: Binding) -> tuple[bool, VirtualDevice]:
        """Return the key that groups bindings into runs, which hold single-output kernels."""
        kind = binding.var.type
        return bool(module.kernel(binding.node)) and isinstance(kind, TensorType), kind.device

    def emit_block(block: Block) -> Value:
        for (is_run, device), bindings in groupby(block.bindings, run_of):
            if is_run:
                builder.device = device
                emit_run(list(bindings))
                continue
            for binding in bindings:
                node = map_node(binding.node, current, nested)
                builder.origin, builder.device = binding.origin, device
                if func := module.kernel(node):
                    values[binding.var] = builder.emit_kernel(func, arguments(node), "kernel")
                else:
                    builder.bind(binding.var, node)
        return current(block.result)

    def nested(block: Block) -> Block:
        return builder.block(lambda: emit_block(block))

    for name, function in graph_functions(module).items():
        with builder.function(name, function.params, function.device):
            builder.output(emit_block(function.body), function.output_names)
    return builder.module()


def _title(stages: Sequence[AnyStage], flow: Dataflow) -> str:
    """Name a kernel after its first few reductions, or else after its last stage."""
    heavy = [s.buffer for s in stages if isinstance(s, Stage) and s.reduction is not None]
    named = heavy[:_NAME_PARTS] or stages[-1].writes[:1]
    return "_".join(flow.titles.get(buffer, buffer.name) for buffer in named)


def _flatten(module: IRModule, run: list[Binding], uses: Counter[Value]) -> Dataflow:
    flow = Dataflow()
    buffers: dict[Value, Buffer] = {}
    scalars: dict[Buffer, Expr] = {}

    def buffer_of(value: Value) -> Buffer:
        if value not in buffers:
            kind, constant = tensor_type(value), isinstance(value, Constant)
            name = "w" if constant else "x"
            buffer = buffers[value] = Buffer(name, kind.shape, kind.dtype, constant)
            flow.sources[buffer] = value
            if type(value) is Constant and value.data.size == 1:  # a Parameter stays data
                scalars[buffer] = expr.const(value.data.item(), kind.dtype)
        return buffers[value]

    def literal(load: Load) -> Expr:
        return load if expr.children(load) else scalars.get(load.buffer, load)

    for binding in run:
        func = module.kernel(binding.node)
        assert func is not None
        own = {b: Buffer(b.name, b.shape, b.dtype) for stage in func.stages for b in stage.writes}
        flow.origins.update(dict.fromkeys(own.values(), binding.origin))
        own.update(zip(func.inputs, map(buffer_of, arguments(binding.node)), strict=True))
        flow.stages += [rebind(stage, own).map_loads(literal) for stage in func.stages]
        buffers[binding.var] = own[func.outputs[0]]
    inside = Counter(value for binding in run for value in arguments(binding.node))
    flow.results = {b.var: buffers[b.var] for b in run if uses[b.var] > inside[b.var]}
    return flow
