"""Plans the memory of intermediate tensors: two share it only if their lives do not meet.

Tensors of a fixed size lie in one arena. The others take turns in slots, which grow at run time.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.codegen.instructions import Instruction, Jump, Label, Tensor, touched
from tilewright.codegen.kernel import aligned

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Life:
    size: int
    first: int  # the step that writes it
    last: int  # the last step that reads it


def spans(instructions: Sequence[Instruction]) -> dict[Tensor, tuple[int, int]]:
    """The first and the last step at which each tensor holds something."""
    found: dict[Tensor, tuple[int, int]] = {}
    labels: dict[Label, int] = {}
    loops = []
    for step, instruction in enumerate(instructions):
        for tensor in touched(instruction):
            found[tensor] = found.get(tensor, (step,))[0], step
        if isinstance(instruction, Label):
            labels[instruction] = step
        elif isinstance(instruction, Jump) and instruction.to in labels:
            loops.append((labels[instruction.to], step))
    for top, bottom in loops:  # what enters or leaves a loop must last through all its turns
        for tensor in {t for each in instructions[top:bottom] for t in touched(each)}:
            first, last = found[tensor]
            if first < top or last > bottom:
                found[tensor] = min(first, top), max(last, bottom)
    return found


def _births(lives: Mapping[Key, Life]) -> Iterator[tuple[int, list[Key]]]:
    born: defaultdict[int, list[Key]] = defaultdict(list)
    for key, life in lives.items():
        born[life.first].append(key)
    return iter(sorted(born.items()))


def plan_arena(lives: Mapping[Key, Life]) -> tuple[dict[Key, int], int]:
    """The offset of each tensor, and the arena's size.

    Each takes the lowest gap that fits, which also reuses what is most likely still in the cache.
    """
    offsets: dict[Key, int] = {}
    held: dict[Key, tuple[int, int]] = {}
    total = 0
    for step, keys in _births(lives):
        held = {key: span for key, span in held.items() if lives[key].last >= step}
        for key in keys:
            size, offset = aligned(lives[key].size), 0
            for start, end in sorted(held.values()):
                if start - offset >= size:
                    break
                offset = end
            offsets[key], held[key] = offset, (offset, offset + size)
            total = max(total, offset + size)
    return offsets, total


def plan_slots(lives: Mapping[Key, Life]) -> tuple[dict[Key, int], int]:
    """The slot of each tensor, and their number. Each takes the free one that must grow least."""
    numbers: dict[Key, int] = {}
    sizes: dict[int, int] = {}
    busy_until: dict[int, int] = {}
    for step, keys in _births(lives):
        for key in keys:
            size = lives[key].size
            free = ((max(size - s, 0), s, n) for n, s in sizes.items() if busy_until[n] < step)
            *_, n = min(free, default=(len(sizes),))
            numbers[key], sizes[n], busy_until[n] = n, max(sizes.get(n, 0), size), lives[key].last
    return numbers, len(sizes)
