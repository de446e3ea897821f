"""Follows one axis of an input through a graph, to every tensor that runs along it.

Two axes are the same if an operator's definition indexes them together. That tells 128 tokens from
128 classes, and the tokens of one text from those of another, which sizes and names cannot. Links
also say which way values flow, since two texts that add one tensor of positions are linked by it.
"""

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.ir import IRModule, TensorType, loops
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.graph import (
    Block,
    Call,
    If,
    Operator,
    Tuple,
    TupleGetItem,
    Var,
    While,
    tensor_type,
)
from tilewright.ir.index import Axis, Dim, Shape
from tilewright.ir.infer import instantiate
from tilewright.ir.prim import AnyStage, Stage
from tilewright.ir.traverse import arguments, bindings, blocks
from tilewright.ir.types import Type
from tilewright.ops import movement, reductions, scattering

# These keep each element's place in their first argument, though their indices do not show it.
_IN_PLACE = (
    movement.reshape,
    movement.refill,
    reductions.cumulative,
    scattering.scatter_elements,
    scattering.scatter_nd,
)


@dataclass(frozen=True)
class Place:
    """A place says where the traced axis lies in a tensor's row-major elements."""

    stride: Dim
    extent: Dim
    start: Dim = 0  # the position on the traced axis of the first element
    reach: int = 0  # how far sliding windows may have moved `start`

    @staticmethod
    def of(shape: Shape, axis: int, start: Dim = 0) -> "Place":
        return Place(ix.product(shape[axis + 1 :]), shape[axis], start)

    def axis_in(self, shape: Shape) -> int | None:
        """Return the axis that this place is, unless it is only a part of one."""
        whole = (d for d in range(len(shape)) if Place.of(shape, d).stride == self.stride)
        return next((d for d in whole if shape[d] == self.extent), None)


# The places in each tensor, by stride. Its keys are values, tuples' fields, buffers and loop axes.
Trace = Mapping[Hashable, Mapping[Dim, Place]]
Node = tuple[Hashable, Dim]  # one place of a trace, by its key and its stride


@dataclass(frozen=True)
class _Link:
    """A link carries a place from a run of one tensor's elements to a run of another's."""

    target: Hashable
    is_forward: bool  # the target's values are computed from this tensor's
    here: Place | None = None  # None if all the elements keep their order
    there: Place | None = None  # its start and reach are what the link adds
    is_whole: bool = True  # both runs are whole axes, so their extents may differ

    def carry(self, place: Place) -> Place | None:
        here, there = self.here, self.there
        if here is None or there is None:
            return place
        if self.is_whole and (place.stride, place.extent) == (here.stride, here.extent):
            return replace(there, start=place.start + there.start, reach=place.reach + there.reach)
        if there.start != 0 or there.reach or 0 in (here.stride, place.stride, place.extent):
            return None
        inner = place.stride // here.stride
        if inner * here.stride != place.stride or inner == 0:
            return None
        if any(run.extent % (inner * place.extent) != 0 for run in (here, there)):
            return None
        return replace(place, stride=inner * there.stride)


class Lineage:
    """Holds the links between the tensors of `main` that depend on its inputs' values.

    Constants have none, and nor have the `shared` inputs, since one table of positions may serve
    two unrelated sequences.
    """

    def __init__(self, module: IRModule, shared: Container[Var] = ()) -> None:
        self.inputs_of: dict[Hashable, frozenset[Var]] = {
            p: frozenset([p]) for p in module.main.params if p not in shared
        }
        self._links = defaultdict[Hashable, list[_Link]](list)
        self._link_block(module.main.body)

    def trace(self, seeds: Mapping[Var, Place], extent: Dim) -> Trace:
        """Return the places of an axis of this extent, given its places in some inputs."""
        found = defaultdict[Hashable, dict[Dim, Place]](dict)
        waiting = deque[tuple[Hashable, Place]](seeds.items())
        while waiting:
            key, place = waiting.popleft()
            if place.extent == extent and max(map(abs, ix.bounds(place.start))) <= place.reach:
                place = Place(place.stride, extent)  # a convolution has kept the length
            if place.stride not in found[key]:
                found[key][place.stride] = place
                carried = ((link.target, link.carry(place)) for link in self._links[key])
                waiting.extend((target, there) for target, there in carried if there)
        return dict(found)

    def flows(self, trace: Trace) -> dict[Node, set[Node]]:
        """Return each place at which a traced axis begins, with all that are computed from it.

        An axis begins in an input, or where an operator such as a strided convolution makes it.
        """
        nodes = [(key, stride) for key, places in trace.items() for stride in places]
        following: dict[Node, list[Node]] = {node: [] for node in nodes}
        for key, stride in nodes:
            for link in self._links[key]:
                if link.is_forward and (there := link.carry(trace[key][stride])):
                    following[key, stride].append((link.target, there.stride))
        computed = {node for targets in following.values() for node in targets}
        return {node: _reached(node, following) for node in nodes if node not in computed}

    def _link_block(self, block: Block) -> None:
        for binding in block.bindings:
            var, node = binding.var, binding.node
            inner = [b.node for each in blocks(node) for b in bindings(each)]
            read = [x for each in (node, *inner) for x in arguments(each)]
            read += [each.result for each in blocks(node)]
            if not (inputs := frozenset[Var]().union(*(self.inputs_of.get(x, ()) for x in read))):
                continue
            self.inputs_of[var] = inputs
            match node:
                case Call(Operator()):
                    self._link_call(var, node)
                case Tuple(fields):
                    for n, field in enumerate(fields):
                        if field in self.inputs_of:
                            self._equate(field, (var, n), field.type)
                case TupleGetItem(value, n):
                    self._equate((value, n), var, var.type)
                case If():
                    for branch in blocks(node):
                        self._link_block(branch)
                        if branch.result in self.inputs_of:
                            self._equate(branch.result, var, var.type)
                case While():
                    self.inputs_of[node.state] = inputs
                    self._link_loop(var, node)

    def _link_loop(self, var: Var, loop: While) -> None:
        self._link_block(loop.body)
        result = loop.body.result
        state = loop.state
        for source, target in (loop.initial, state), ((result, 0), state), (state, (var, 0)):
            self._equate(source, target, state.type)
        nodes = {binding.var: binding.node for binding in loop.body.bindings}
        scanned = []
        for node in nodes.values():
            match node:
                case Call(movement.gather, (Var() as x, Var() as index), {"axis": axis}):
                    match nodes.get(index):
                        case TupleGetItem(loop.state, 0) if x in self.inputs_of:  # the counter
                            shape = tensor_type(x).shape
                            scanned.append((x, Place.of(shape, axis % len(shape))))
        for key, stack in _tensors(var, var.type):
            match key:
                case ((_, 1), int(n)):
                    turns = Place.of(stack.shape, 0)
                    row = Place(1, turns.stride)
                    self._join(key, row, ((result, 1), n), row, False, is_whole=False)
                    for x, place in scanned:
                        self._join(key, turns, x, place, False)

    def _link_call(self, var: Var, call: Call) -> None:
        assert isinstance(call.op, Operator)
        if call.op in _IN_PLACE:
            if call.args[0] in self.inputs_of:
                self._equate(call.args[0], var, var.type)
            return
        if self._stacks_strangers(call):
            return
        func = instantiate(call.op.define, call.args, call.attrs)
        pairs = zip(func.inputs, call.args, strict=True)
        keys: dict[Buffer, Hashable] = {b: x for b, x in pairs if x in self.inputs_of}
        results = dict(zip(func.outputs, (key for key, _ in _tensors(var, var.type)), strict=True))
        for stage in func.stages:
            if read := [keys[load.buffer] for load in stage.loads if load.buffer in keys]:
                inputs = frozenset[Var]().union(*(self.inputs_of[key] for key in read))
                summed = stage.reduce_axes if isinstance(stage, Stage) else ()
                self.inputs_of |= dict.fromkeys((*stage.axes, *summed), inputs)
                keys |= {buffer: results.get(buffer, buffer) for buffer in stage.writes}
                for buffer in stage.writes:
                    self.inputs_of.setdefault(keys[buffer], inputs)
                for access in (each for each in _accesses(stage) if each.buffer in keys):
                    self._link_access(stage, access, keys[access.buffer])

    def _stacks_strangers(self, call: Call) -> bool:
        """Return whether a call makes a batch of single items that come from different inputs.

        An axis of size 1 cannot be traced, so nothing would tell those items apart again.
        """
        if call.op is not movement.concat:
            return False
        shape = tensor_type(call.args[0]).shape
        sources = [self.inputs_of[x] for x in call.args if x in self.inputs_of]
        is_batch = len(shape) > 1 and call.attrs["axis"] == 0 and shape[0] == 1
        return is_batch and any(not (a <= b or b <= a) for a in sources for b in sources)

    def _link_access(self, stage: AnyStage, access: Load, key: Hashable) -> None:
        summed = stage.reduce_axes if isinstance(stage, Stage) else ()
        own, is_store = (*stage.axes, *summed), access.buffer in stage.writes
        for d, index in enumerate(access.indices):
            whole = Place.of(access.buffer.shape, d)
            axes = [leaf for leaf in ix.leaves(index) if isinstance(leaf, Axis)]
            rest = ix.substitute(index, dict.fromkeys(axes, 0))
            for axis in (axis for axis in axes if axis in own):
                step, along = ix.stride(index, axis), Place(1, axis.extent)
                if step is None or ix.lower(step) < 0:
                    continue
                others = index - step * axis - rest
                is_window = axis not in summed and set(axes) - {axis} <= set(summed)
                # A step of min(n - 1, 1) broadcasts a free size that may be 1.
                if ix.upper(step) == 1 and (
                    others == 0 or (is_window and _is_narrow(others, whole))
                ):
                    self._join(axis, along, key, whole, is_store, -rest, ix.upper(others))
                elif rest == 0 and ix.upper(step) > 0:
                    part = Place(whole.stride * step, axis.extent)
                    self._join(axis, along, key, part, is_store, is_whole=False)

    def _join(
        self,
        first: Hashable,
        here: Place,
        second: Hashable,
        there: Place,
        is_forward: bool,
        shift: Dim = 0,
        reach: int = 0,
        is_whole: bool = True,
    ) -> None:
        ahead, back = (
            replace(there, start=shift, reach=reach),
            replace(here, start=-shift, reach=reach),
        )
        self._links[first].append(_Link(second, is_forward, here, ahead, is_whole))
        self._links[second].append(_Link(first, not is_forward, there, back, is_whole))

    def _equate(self, source: Hashable, target: Hashable, kind: Type) -> None:
        for (a, _), (b, _) in zip(_tensors(source, kind), _tensors(target, kind), strict=True):
            self._links[a].append(_Link(b, is_forward=True))
            self._links[b].append(_Link(a, is_forward=False))


def _reached(start: Node, following: Mapping[Node, Iterable[Node]]) -> set[Node]:
    found, waiting = {start}, [start]
    while waiting:
        new = set(following[waiting.pop()]) - found
        found |= new
        waiting += new
    return found


def _is_narrow(taps: Dim, whole: Place) -> bool:
    """Return whether the taps of a window leave it room to slide along an axis."""
    return ix.lower(taps) == 0 and ix.upper(taps) < ix.upper(whole.extent) - 1


def _tensors(key: Hashable, kind: Type) -> Iterator[tuple[Hashable, TensorType]]:
    """Yield each tensor of a value. The key of a tuple's field is the tuple's key and an index."""
    if isinstance(kind, TensorType):
        yield key, kind
    else:
        for n, field in enumerate(kind.fields):
            yield from _tensors((key, n), field)


def _accesses(stage: AnyStage) -> list[Load]:
    if isinstance(stage, Stage):
        return [stage.read, *stage.loads]
    stores = (each for each in loops.statements(stage.body) if isinstance(each, loops.Store))
    return [*(store.target for store in stores), *stage.loads]
