"""This module follows each output of a state back through the branches, to see how it is made."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir import Constant, Symbol, Var, graph
from tilewright.ir import index as ix
from tilewright.ir.graph import Block, Call, Value, tensor_type
from tilewright.ir.index import Dim
from tilewright.ir.traverse import bindings, blocks, count_uses
from tilewright.ops import caches, movement
from tilewright.ops.shapes import axis_number


@dataclass(frozen=True)
class Path:
    """A path is one way through the branches to an output."""

    value: Value  # the output's value on this path
    fields: tuple[tuple[Value, int], ...]  # the tuples' fields that pass it out, outermost first

    @property
    def branch(self) -> Value | None:
        """Return the result of the outermost branch that the path lies in."""
        return self.fields[1][0] if len(self.fields) > 1 else None

    @property
    def is_empty(self) -> bool:
        """Merged decoders give an empty constant for a state that they leave unchanged."""
        return isinstance(self.value, Constant) and not self.value.data.size


class Paths:
    def __init__(self, body: Block) -> None:
        self.nodes: dict[Value, object] = {each.var: each.node for each in bindings(body)}
        self.uses = count_uses(body)

    def to(self, block: Block, field: int) -> Iterator[Path]:
        """Yield the paths to one field of a block's result."""
        whole = self.nodes.get(block.result)
        assert isinstance(whole, graph.Tuple)
        value, here = self._before_renaming(whole.fields[field], block), (block.result, field)
        match self.nodes.get(value):
            case graph.TupleGetItem(branch, index) if self.uses[value] == 1:
                if isinstance(node := self.nodes.get(branch), graph.If):
                    inner = (path for arm in blocks(node) for path in self.to(arm, index))
                    yield from (replace(path, fields=(here, *path.fields)) for path in inner)
                    return
            case Call(caches.with_capacity, (rows,)):  # a state has no unused rows to drop
                value = rows
        yield Path(value, (here,))

    def _before_renaming(self, value: Value, block: Block) -> Value:
        """Return the value behind a whole-tensor slice, which a branch adds to rename its sizes."""
        sizes: dict[Symbol, Dim] = {}
        for binding in block.bindings:
            match binding.node:
                case Call(graph.Intrinsic.BIND_DIM, (Constant(size),), {"symbol": symbol}):
                    sizes[symbol] = size.item()
        match self.nodes.get(value):
            case Call(movement.window, (x,), {"starts": starts, "shape": shape, "steps": steps}):
                is_whole = tuple(ix.substitute(n, sizes) for n in shape) == tensor_type(x).shape
                return x if is_whole and not any(starts) and set(steps) == {1} else value
        return value

    def appended_axis(self, path: Path, past: Var) -> int | None:
        match self.nodes.get(path.value):
            case Call(movement.concat | caches.written_at, (first, _, *_), {"axis": axis}):
                return axis_number(axis, len(tensor_type(past).shape)) if first is past else None
        return None

    def is_scattered(self, path: Path) -> bool:
        """Return whether each item's new rows follow its own last row, and not the longest's."""
        return isinstance(node := self.nodes.get(path.value), Call) and node.op is caches.written_at
