"""What the translation of one ONNX node works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.ir import BlockBuilder, Constant
from tilewright.ir.folding import fold
from tilewright.ir.graph import Call, Value, tensor_type
from tilewright.ir.index import Dim, Shape
from tilewright.ops import movement

# Many arguments were attributes in early opsets and are inputs in later ones.
Known = Value | Sequence[Any] | float


def shape_of(value: Value) -> Shape:
    return tensor_type(value).shape


def rank_of(value: Value) -> int:
    return len(shape_of(value))


def numbers(known: Known) -> list[Any]:
    """The elements of an argument that must be known at build time."""
    if isinstance(known, Constant):
        return list(known.data.ravel().tolist())
    if isinstance(known, Value):
        raise TilewrightError(
            "An argument that decides its shape is known only at run time, which is not "
            "supported. Export the model with that argument as a constant."
        )
    return list(known) if isinstance(known, Sequence) else [known]


def like(known: Value | float, other: Value) -> Value:
    """A number as a tensor of another's type."""
    if isinstance(known, Value):
        return known
    return Constant(np.array(known, tensor_type(other).dtype))


@dataclass(frozen=True)
class Emitter:
    """Emits calls, folding constants at once, since later nodes take their shapes from them."""

    builder: BlockBuilder
    opset: int
    outputs: int  # how many the node has
    # subgraph(graph, args=()) imports a graph here, where it sees the values that the node sees.
    subgraph: Callable[..., list[Value]]

    def __call__(self, call: Call) -> Value:
        (result,) = self.several(call)
        return result

    def several(self, call: Call) -> list[Value]:
        return [*(fold(call) or self.builder.fields(self.builder.emit(call)))]

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        return self(movement.reshape(x, shape=tuple(shape)))
