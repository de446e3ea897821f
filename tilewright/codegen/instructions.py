"""What a model's entry point does, as a flat list. Control flow is labels and jumps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tilewright.ir.graph import Value
from tilewright.ir.index import Dim, Symbol

Tensor: TypeAlias = Value  # one that is no tuple, and no other's alias


@dataclass(frozen=True)
class Place:
    """A slot of the caller's or of the context's, or an offset in bytes into a region."""

    region: Literal["tensors", "slots", "weights", "arena"]
    at: int
    on_gpu: bool = False


@dataclass(frozen=True)
class Launch:
    kernel: int
    inputs: Sequence[Tensor | Place]
    outputs: Sequence[Tensor]
    symbols: Sequence[Symbol]
    error: str | None = None  # what it means if the kernel fails


@dataclass(frozen=True)
class Copy:
    source: Tensor
    target: Tensor
    at: Dim = 0  # the bytes of the target that come before, and stay


@dataclass(frozen=True)
class Bind:
    """Gives a symbol a size, or an int64 scalar's value. Outside its range, the run fails."""

    symbol: Symbol
    value: Tensor | Dim
    error: str | None = None


@dataclass(frozen=True)
class Require:
    non_negative: Dim
    error: str


class Label:
    pass


@dataclass(frozen=True)
class Jump:
    to: Label
    unless: Tensor | None = None


Instruction: TypeAlias = Launch | Copy | Bind | Require | Label | Jump


def touched(instruction: Instruction) -> list[Tensor]:
    """The tensors that an instruction reads or writes."""
    parts: Sequence[object] = ()
    match instruction:
        case Launch():
            parts = (*instruction.inputs, *instruction.outputs)
        case Copy(source, target):
            parts = source, target
        case Bind(value=part) | Jump(unless=part):
            parts = (part,)
    return [part for part in parts if isinstance(part, Value)]
