"""A flow is a block of fused kernels, as one list of stages that the analysis of demand edits."""

from __future__ import annotations

import abc
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir import Constant, PrimFunc, Var, expr, graph, te
from tilewright.ir import index as ix
from tilewright.ir.axes import coordinates
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.graph import Binding, Block, Call, Intrinsic, IRModule, Value
from tilewright.ir.index import Axis, Symbol
from tilewright.ir.prim import AnyStage, Opaque, Stage, rebind
from tilewright.ir.printer import Printer
from tilewright.ir.structure import contraction
from tilewright.ir.traverse import arguments, count_uses
from tilewright.ir.types import TensorType, VirtualDevice
from tilewright.transform.demand.folding import as_counter, folded

_MOST_NODES = 96  # keeps an expression shallow, however long the chain of maps that is inlined
_ORDER_FREE = set(Intrinsic) - {Intrinsic.BIND_DIM, Intrinsic.ON_DEVICE}


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel's stages stay together, as far as nothing else comes to read them."""

    name: str
    origin: tuple[str, ...]
    device: VirtualDevice
    after: Buffer | None  # stands for the last check or binding of a size that it must follow

    def beside(self, name: str) -> Kernel:
        return Kernel(name, self.origin, self.device, self.after)


@dataclass(frozen=True, eq=False)
class Foreign:
    """A foreign node is a binding that is no kernel with one output. It reads all of its inputs."""

    binding: Binding
    writes: tuple[Buffer]
    loads: list[Load]  # one element stands for each input


class Compound(abc.ABC):
    """A compound node stands for several stages, which the analysis takes as a whole."""

    @property
    @abc.abstractmethod
    def writes(self) -> tuple[Buffer]: ...

    @property
    @abc.abstractmethod
    def loads(self) -> list[Load]: ...

    @abc.abstractmethod
    def stages(self) -> list[Stage]: ...


Node: TypeAlias = Stage | Opaque | Foreign | Compound


def any_element(buffer: Buffer) -> Load:
    return buffer[(0,) * len(buffer.shape)]


def with_own_axes(stage: Stage) -> Stage:
    """Return a stage over new axes, which no other stage has."""
    new = {axis: Axis(axis.name, axis.extent) for axis in (*stage.axes, *stage.reduce_axes)}
    store = tuple(ix.substitute(index, new) for index in stage.store)
    return Stage(
        stage.buffer, tuple(map(new.__getitem__, stage.axes)), store, expr.rewrite(stage.value, new)
    )


def stage_over(name: str, axes: Sequence[Axis], value: Expr) -> Stage:
    buffer = Buffer(name, tuple(axis.extent for axis in axes), value.dtype)
    return with_own_axes(Stage(buffer, tuple(axes), tuple(axes), value))


def free_axes(*roots: Expr) -> list[Axis]:
    """Return the axes that some expressions depend on, in order of first appearance."""
    summed = {a for e in expr.nodes(*roots) if isinstance(e, expr.Reduce) for a in e.axes}
    return [s for s in expr.symbols(*roots) if isinstance(s, Axis) and s not in summed]


def key_of(e: Expr, axes: Sequence[Axis]) -> object:
    """Return a key that is equal for expressions that differ only in the identity of their axes."""
    printer = Printer(canonical=True)
    text = printer.axes(axes), printer.expr(e)
    return text, tuple(thing for thing in printer if not isinstance(thing, Axis))


def is_cheap(e: Expr) -> bool:
    """Return whether an expression may be computed again wherever it is used."""
    slow = (n.name in expr.TRANSCENDENTAL for n in expr.nodes(e) if isinstance(n, expr.Op))
    return not any(slow) and not has_checks(e)


def has_checks(e: Expr) -> bool:
    return any(node.checked_values for node in expr.nodes(e))


class Flow:
    """Holds the nodes by the first buffer that each writes, in the block's order.

    New nodes may be added in any order, since `in_order` sorts them by what they read.
    """

    def __init__(self, module: IRModule, block: Block) -> None:
        self.block, self.params = block, module.main.params
        self.nodes: dict[Buffer, Node] = {}
        self.kernels: dict[Buffer, Kernel] = {}
        self.values: dict[Buffer, Value] = {}
        self.binders: dict[Symbol, Buffer] = {}  # of the sizes that the analysis itself adds
        self.originals: dict[Kernel, tuple[Binding, list[AnyStage]]] = {}
        self._buffers: dict[Value, Buffer] = {}
        self._tables: dict[object, Buffer] = {}
        after: Buffer | None = None
        for binding in block.bindings:
            node, func = binding.node, module.kernel(binding.node)
            if func and isinstance(node, Call) and len(func.outputs) == 1:
                name, device = node.attrs["func"].name, binding.var.type.device
                self._flatten(binding, func, Kernel(name, binding.origin, device, after))
                continue
            self.add_foreign(binding, Kernel("", binding.origin, binding.var.type.device, after))
            is_alias = isinstance(node, graph.Tuple | graph.TupleGetItem)
            if not (is_alias or (isinstance(node, Call) and node.op in _ORDER_FREE)):
                after = self.buffer_of(binding.var)
        self.result = self.buffer_of(block.result)

    def _flatten(self, binding: Binding, func: PrimFunc, kernel: Kernel) -> None:
        own = {b: Buffer(b.name, b.shape, b.dtype) for stage in func.stages for b in stage.writes}
        own.update(zip(func.inputs, map(self.buffer_of, arguments(binding.node)), strict=True))
        self._name(own[func.outputs[0]], binding.var)
        stages = [rebind(stage, own) for stage in func.stages]
        self.originals[kernel] = binding, stages
        for stage in stages:
            self.add(stage, kernel)

    def _name(self, buffer: Buffer, value: Value) -> None:
        self._buffers[value], self.values[buffer] = buffer, value

    def buffer_of(self, value: Value) -> Buffer:
        if value not in self._buffers:
            kind = value.type if isinstance(value.type, TensorType) else TensorType(())
            constant = isinstance(value, Constant)
            self._name(Buffer("w" if constant else "x", kind.shape, kind.dtype, constant), value)
        return self._buffers[value]

    def value_of(self, buffer: Buffer) -> Value:
        if buffer not in self.values:
            kind = TensorType(buffer.shape, buffer.dtype, self.kernels[buffer].device)
            self._name(buffer, Var("v", kind))
        return self.values[buffer]

    def copy(self) -> Flow:
        """Return a flow whose edits leave this one as it is."""
        other = copy.copy(self)
        other.nodes, other.kernels = dict(self.nodes), dict(self.kernels)
        other.binders, other._tables = dict(self.binders), dict(self._tables)
        return other

    def add(self, node: Node, kernel: Kernel) -> None:
        """Add a node, or put it in the place of the one that writes the same buffer."""
        self.nodes[node.writes[0]] = node
        self.kernels.update(dict.fromkeys(node.writes, kernel))

    def add_foreign(self, binding: Binding, kernel: Kernel) -> None:
        uses = count_uses(Block((binding,), binding.var))
        inputs = [any_element(self.buffer_of(value)) for value in uses if value is not binding.var]
        self.add(Foreign(binding, (self.buffer_of(binding.var),), inputs), kernel)

    def tabulate(self, axes: Sequence[Axis], value: Expr, kernel: Kernel) -> Load:
        """Compute a value over those of some axes that it uses, once for all who ask."""
        if isinstance(value, Load) and not has_checks(value):
            return value
        used = free_axes(value)
        own = [axis for axis in axes if axis in used]
        if (key := (key_of(value, own), kernel.device)) not in self._tables:
            stage = stage_over(kernel.name, own, value)
            self.add(stage, kernel)
            self._tables[key] = stage.buffer
        return self._tables[key][own]

    def tabulate_over(self, combine: str, over: Sequence[Axis], term: Expr, kernel: Kernel) -> Load:
        """Tabulate a reduction, over those of some axes that its term depends on."""
        used = free_axes(term)
        summed = [axis for axis in over if axis in used]
        return self.tabulate(used, te.reduce(combine, summed, term) if summed else term, kernel)

    def sizes_known_to(self, stage: Stage) -> set[Symbol]:
        """Return free sizes that are bound before a stage runs. Others may be bound later."""
        buffers = stage.buffer, *map(self.buffer_of, self.params)
        return set(ix.leaves(*(size for buffer in buffers for size in buffer.shape)))

    def readers(self) -> defaultdict[Buffer, list[Buffer]]:
        """Return, for each buffer, the keys of the nodes that read it."""
        found = defaultdict[Buffer, list[Buffer]](list)
        for key, node in self.nodes.items():
            for buffer in {load.buffer: None for load in node.loads}:
                found[buffer].append(key)
        return found

    def members(self) -> defaultdict[Kernel, list[Stage]]:
        found = defaultdict[Kernel, list[Stage]](list)
        for key, node in self.nodes.items():
            if isinstance(node, Stage):
                found[self.kernels[key]].append(node)
        return found

    def inlined(self, e: Expr) -> Expr:
        """Return an expression with the cheap maps that it reads written out."""

        def expand(load: Load) -> Expr:
            stage, value = self.nodes.get(load.buffer), self.values.get(load.buffer)
            if isinstance(value, Constant) and not has_checks(load):
                return as_counter(load, value.data)
            if not isinstance(stage, Stage) or stage.reduction is not None or has_checks(load):
                return load
            at = coordinates(stage, load.indices) if is_cheap(folded(stage.value)) else None
            return load if at is None else expr.rewrite(stage.value, at)

        while len(expr.nodes(wider := expr.rewrite_loads(e, expand))) <= _MOST_NODES:
            if {x.buffer for x in expr.loads(wider)} == {x.buffer for x in expr.loads(e)}:
                break
            e = wider
        return folded(e)

    def ancestors(self, e: Expr, stops: Callable[[Node], bool]) -> Iterator[Buffer]:
        """Yield the buffers that an expression is computed from, but none behind a stop."""
        waiting, seen = [load.buffer for load in expr.loads(e)], set[Buffer]()
        while waiting:
            if (buffer := waiting.pop()) not in seen:
                seen.add(buffer)
                yield buffer
                if (node := self.nodes.get(buffer)) and not stops(node):
                    waiting += (load.buffer for load in node.loads)

    def is_light(self, e: Expr) -> bool:
        """Return whether an expression comes from the block's inputs without any product."""
        nodes = (self.nodes.get(buffer) for buffer in self.ancestors(e, is_heavy))
        return not any(node and is_heavy(node) for node in nodes)

    def inputs_of(self, e: Expr) -> list[Buffer]:
        """Return the block's inputs, other than constants, that reach a value with no product."""
        return [b for b in self.ancestors(e, is_heavy) if not (b.constant or b in self.nodes)]

    def in_order(self) -> list[Node] | None:
        """Return the live nodes, each after all that it needs, or None if they form a cycle."""
        roots = [key for key, node in self.nodes.items() if isinstance(node, Foreign)]
        live, waiting = set[Buffer](), [self.result, *roots]
        while waiting:
            if (key := waiting.pop()) in self.nodes and key not in live:
                live.add(key)
                waiting += self._needed_by(key)
        done: dict[Buffer, Node] = {}
        begun: set[Buffer] = set()
        stack = [(key, False) for key in reversed(self.nodes) if key in live]
        while stack:
            key, is_ready = stack.pop()
            if is_ready:
                done[key] = self.nodes[key]
            elif key in live and key not in done:
                if key in begun:
                    return None
                begun.add(key)
                stack += [(key, True), *((each, False) for each in self._needed_by(key)[::-1])]
        return list(done.values())

    def _needed_by(self, key: Buffer) -> list[Buffer]:
        read, after = [load.buffer for load in self.nodes[key].loads], self.kernels[key].after
        sizes = ix.leaves(*(n for b in (key, *read) for n in b.shape)) if self.binders else ()
        return [*filter(None, [after, *map(self.binders.get, sizes)]), *read]


def is_heavy(node: Node) -> bool:
    """Return whether a node multiplies matrices, or may do so."""
    if isinstance(node, Foreign):
        return isinstance(node.binding.node, graph.If | graph.While)
    return isinstance(node, Compound) or (isinstance(node, Stage) and bool(contraction(node)))
