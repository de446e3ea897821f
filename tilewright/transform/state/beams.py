"""This pass stores a shared cache once for all the items of a batch that continue one input.

Kernels read it through the table of sources. Each run cuts the batch into equal groups of
neighbours that have one source. Those beams become the rows of one product with the cache.
"""

from dataclasses import replace

from tilewright.ir import BlockBuilder, IRModule, PrimFunc, Symbol, Var, te
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.graph import Block, Call, GlobalVar, Intrinsic, Value, bind_dim, tensor_type
from tilewright.ir.index import Axis, Dim
from tilewright.ir.prim import AnyStage, Stage, rebind
from tilewright.ir.script import Script
from tilewright.ir.sizes import nearest
from tilewright.ir.traverse import arguments, map_node
from tilewright.ops import movement
from tilewright.ops.caches import differs
from tilewright.ops.shapes import replaced
from tilewright.transform.graph.dead_code import remove_dead_code

BEAMS = "beams"  # names the size of the groups
_LIKELY_BEAMS = 4, 1


def share_among_beams(module: IRModule) -> IRModule:
    if not any(tie.role == "sources" for tie in module.state):
        return module
    return remove_dead_code(_Rewriter(module).module())


class _Rewriter:
    def __init__(self, module: IRModule) -> None:
        params = {param.name: param for param in module.main.params}
        self._module, self._builder = module, BlockBuilder(module)
        self._table = next(params[tie.input] for tie in module.state if tie.role == "sources")
        (self._items,) = tensor_type(self._table).shape
        most = ix.upper(self._items)
        self._sources = Symbol("stored sources", 1, most, (1,))
        self._groups, self._beams = Symbol("groups", 1, most, (1,)), Symbol(BEAMS, 1, most)
        self._beams.likely = nearest(_LIKELY_BEAMS, self._beams)
        self._axes: dict[Value, int] = {}
        self._stores: dict[Value, Var] = {}
        for tie in module.state:
            if tie.first_shape is not None and tie.batch_axis is not None:
                kind = tensor_type(param := params[tie.input])
                shape = replaced(kind.shape, tie.batch_axis, self._sources)
                self._axes[param] = tie.batch_axis
                self._stores[param] = Var(param.name, replace(kind, shape=shape))
        self._kernels: dict[object, GlobalVar] = {}

    def module(self) -> IRModule:
        main, builder = self._module.main, self._builder
        with builder.function("main", [self._stores.get(p, p) for p in main.params], main.device):
            builder.emit(bind_dim(self._beams, builder.emit_te(_beams, self._table)))
            builder.emit(
                bind_dim(self._groups, builder.emit_te(_size, of=self._items // self._beams))
            )
            builder.output(self._block(main.body), main.output_names)
        return replace(self._module, functions=builder.module().functions)

    def _block(self, block: Block) -> Value:
        builder = self._builder
        for binding in block.bindings:
            node, builder.origin = binding.node, binding.origin
            stored = tuple(self._stores.get(x, x) for x in arguments(node))
            if isinstance(node, Call) and node.op is Intrinsic.FILL:
                node = replace(node, args=stored)
            elif isinstance(node, Call) and self._module.kernel(node) and stored != node.args:
                node = Call(
                    node.op, (*stored, self._table), {**node.attrs, "func": self._kernel(node)}
                )
            else:
                node = map_node(node, self._whole, lambda b: builder.block(lambda: self._block(b)))
            builder.bind(binding.var, node)
        return block.result

    def _whole(self, value: Value) -> Value:
        """Return a value as the graph has it, for a node that cannot read through the table."""
        if value not in self._stores:
            return value
        store, axis = self._stores[value], self._axes[value]
        return self._builder.emit_te(movement.gather.define, store, self._table, axis=axis)

    def _kernel(self, call: Call) -> GlobalVar:
        func, name = self._module.kernel(call), call.attrs["func"].name
        assert func is not None
        if (key := (func, *map(self._axes.get, call.args))) not in self._kernels:
            pairs = zip(func.inputs, call.args, strict=True)
            shared = self._reading_table(func, {b: x for b, x in pairs if x in self._stores})
            self._kernels[key] = self._builder.add_func(self._in_groups(shared), name)
        return self._kernels[key]

    def _reading_table(self, func: PrimFunc, shared: dict[Buffer, Value]) -> PrimFunc:
        table = Buffer("sources", (self._items,), "int32")
        stores = {
            b: replace(b, shape=tensor_type(self._stores[x]).shape) for b, x in shared.items()
        }

        def follow(load: Load) -> Load:
            if load.buffer not in shared:
                return load
            axis = self._axes[shared[load.buffer]]
            source = te.checked(table[load.indices[axis]], self._sources)
            return stores[load.buffer][replaced(load.indices, axis, source)]

        inputs = (*(stores.get(buffer, buffer) for buffer in func.inputs), table)
        return replace(func, inputs=inputs, stages=tuple(s.map_loads(follow) for s in func.stages))

    def _in_groups(self, func: PrimFunc) -> PrimFunc:
        """Split the batch into groups and beams, and read each group's source at its first beam."""
        items, groups, beams = self._items, self._groups, self._beams
        if not (isinstance(items, Symbol) and all(isinstance(s, Stage) for s in func.stages)):
            return func
        sizes: dict[Symbol, Dim] = {items: groups * beams}
        buffers, table = func.buffers_at(sizes), func.inputs[-1]

        def split(axis: Axis) -> Dim:
            """Split an axis of items, or one that an exporter has merged with the heads."""
            item, heads = Axis("group", groups) * beams + Axis("beam", beams), axis.extent // items
            return item if heads == 1 else item * heads + Axis(axis.name, heads)

        def at_first_beam(load: Load) -> Load:
            return table[load.indices[0] // beams * beams] if load.buffer is table else load

        stages = list[AnyStage]()
        for stage in func.stages:
            assert isinstance(stage, Stage)
            batch = [
                axis
                for axis in stage.axes
                if list(ix.linear(axis.extent)[0]) == [items] and axis.extent % items == 0
            ]
            others = (a.extent for a in (*stage.axes, *stage.reduce_axes) if a not in batch)
            if items in ix.leaves(*others):
                return func
            grouped = stage.reindex({**sizes, **{axis: split(axis) for axis in batch}})
            stages.append(rebind(grouped.map_loads(at_first_beam), buffers))
        inputs, outputs = (tuple(buffers[b] for b in each) for each in (func.inputs, func.outputs))
        return replace(func, inputs=inputs, outputs=outputs, stages=tuple(stages))


def _size(*, of: Dim) -> te.Tensor:
    return te.compute((), lambda: te.index(of), "groups")


def _beams(table: te.Tensor) -> te.Tensor:
    """Return the greatest common divisor of the batch and each place where the source changes."""
    (items,), script, result = table.shape, Script(), te.placeholder((), "int64", "beams")
    script.set(result[()], te.index(items))
    if items != 1:
        with script.each(items - 1) as (i,), script.when(differs(table[i], table[i + 1])):
            rest = script.variable(te.index(i + 1))
            with script.as_long_as(rest > 0):
                following = script.variable(te.apply("rem", result[()], rest))
                script.set(result[()], rest)
                script.set(rest, following)
    return script.define([result])
