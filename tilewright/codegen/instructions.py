"""A flat list of instructions says what an entry point does. Control flow is labels and jumps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tilewright.ir.graph import Value
from tilewright.ir.index import Dim, Index, Symbol
from tilewright.ir.streams import Stream

Tensor: TypeAlias = Value  # a value that is neither a tuple nor an alias of another value


@dataclass(frozen=True)
class Place:
    """A place is a slot of the caller or the context, or an offset in bytes into a region."""

    region: Literal["tensors", "slots", "weights", "arena"]
    at: int
    device: str = "cpu"


@dataclass(frozen=True)
class Launch:
    kernel: int
    inputs: Sequence[Tensor | Place]
    outputs: Sequence[Tensor]
    symbols: Sequence[Symbol]
    error: str | None = None  # the message if the kernel fails
    reused: Tensor | None = None  # an input whose memory the output may take over
    only_copies: bool = False  # the kernel then has nothing to do


@dataclass(frozen=True)
class Copy:
    source: Tensor
    target: Tensor
    at: Dim = 0  # the offset in the target; the bytes before it are kept


@dataclass(frozen=True)
class Scatter:
    """Copies the rows of each item of [rows, items, ...] into a cache, from that item's start."""

    source: Tensor
    target: Tensor
    starts: Tensor


@dataclass(frozen=True)
class Bind:
    """Sets a symbol to a size or an int64 scalar. Outside its range, the run fails."""

    symbol: Symbol
    value: Tensor | Dim
    error: str | None = None


@dataclass(frozen=True)
class Draw:
    """Writes a stream's next key to a uint64 scalar on the host."""

    stream: Stream
    target: Tensor


@dataclass(frozen=True)
class Require:
    non_negative: Dim
    error: str


class Label:
    pass


@dataclass(frozen=True)
class Jump:
    """Jumps to a label, unless a boolean tensor is true or a size is zero."""

    to: Label
    unless: Tensor | Index | None = None


Instruction: TypeAlias = Launch | Copy | Scatter | Bind | Draw | Require | Label | Jump


def touched(instruction: Instruction) -> list[Tensor]:
    parts: Sequence[object] = ()
    match instruction:
        case Launch():
            parts = (*instruction.inputs, *instruction.outputs)
        case Copy(source, target):
            parts = source, target
        case Scatter(source, target, starts):
            parts = source, target, starts
        case Bind(value=part) | Draw(target=part) | Jump(unless=part):
            parts = (part,)
    return [part for part in parts if isinstance(part, Value)]
