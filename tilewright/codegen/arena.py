"""This module plans memory. Two tensors share it only if their live ranges do not overlap.

Tensors of a fixed size lie in one arena. The others reuse slots, which grow at run time.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.codegen.instructions import Instruction, Jump, Label, Tensor, touched
from tilewright.codegen.kernel import aligned

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class LiveRange:
    size: int
    first: int  # the position of the instruction that writes the tensor
    last: int  # the position of the last instruction that reads it


def spans(
    instructions: Sequence[Instruction], owners: Mapping[Tensor, Tensor]
) -> dict[Tensor, tuple[int, int]]:
    """Return the live range of each tensor: the first and last instruction that need its data.

    A tensor that lies in the memory of an owner counts as that owner.
    """
    needs = [[owners.get(tensor, tensor) for tensor in touched(each)] for each in instructions]
    found: dict[Tensor, tuple[int, int]] = {}
    labels: dict[Label, int] = {}
    loops = []
    for position, instruction in enumerate(instructions):
        for tensor in needs[position]:
            found[tensor] = found.get(tensor, (position,))[0], position
        if isinstance(instruction, Label):
            labels[instruction] = position
        elif isinstance(instruction, Jump) and instruction.to in labels:
            loops.append((labels[instruction.to], position))
    for top, bottom in loops:  # what enters or leaves a loop is live in all its iterations
        for tensor in {t for each in needs[top:bottom] for t in each}:
            first, last = found[tensor]
            if first < top or last > bottom:
                found[tensor] = min(first, top), max(last, bottom)
    return found


def plan_arena(ranges: Mapping[Key, LiveRange]) -> tuple[dict[Key, int], int]:
    """Return the offset of each tensor, and the arena's size.

    A tensor takes the lowest gap that fits, which is also the likeliest to be in the cache.
    """
    offsets: dict[Key, int] = {}
    held: dict[Key, tuple[int, int]] = {}
    total = 0
    for key, live in sorted(ranges.items(), key=lambda item: item[1].first):
        held = {other: span for other, span in held.items() if ranges[other].last >= live.first}
        size, offset = aligned(live.size), 0
        for start, end in sorted(held.values()):
            if start - offset >= size:
                break
            offset = end
        offsets[key], held[key] = offset, (offset, offset + size)
        total = max(total, offset + size)
    return offsets, total


def plan_slots(ranges: Mapping[Key, LiveRange]) -> tuple[dict[Key, int], int]:
    """Return each tensor's slot, and the slot count. Each takes the free slot that grows least."""
    numbers: dict[Key, int] = {}
    sizes: dict[int, int] = {}
    busy_until: dict[int, int] = {}
    for key, live in sorted(ranges.items(), key=lambda item: item[1].first):
        size = live.size
        free = ((max(size - s, 0), s, n) for n, s in sizes.items() if busy_until[n] < live.first)
        *_, n = min(free, default=(len(sizes),))
        numbers[key], sizes[n], busy_until[n] = n, max(sizes.get(n, 0), size), live.last
    return numbers, len(sizes)
