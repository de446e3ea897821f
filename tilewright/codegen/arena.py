"""Plans one arena for intermediate tensors: two share memory only if their lives do not meet."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from tilewright.codegen.kernel import aligned

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Life:
    size: int
    first: int  # the step that writes it
    last: int  # the last step that reads it


def plan_arena(lives: Mapping[Key, Life]) -> tuple[dict[Key, int], int]:
    """The offset of each tensor, and the arena's size.

    Each takes the lowest gap that fits, which also reuses what is most likely still in the cache.
    """
    offsets: dict[Key, int] = {}
    held: dict[Key, tuple[int, int]] = {}
    born: defaultdict[int, list[Key]] = defaultdict(list)
    for key, life in lives.items():
        born[life.first].append(key)
    total = 0
    for step in sorted(born):
        held = {key: span for key, span in held.items() if lives[key].last >= step}
        for key in born[step]:
            size, offset = aligned(lives[key].size), 0
            for start, end in sorted(held.values()):
                if start - offset >= size:
                    break
                offset = end
            offsets[key], held[key] = offset, (offset, offset + size)
            total = max(total, offset + size)
    return offsets, total
