"""Keeps one copy of each packed weight, in memory for all builds and on disk for later processes.

A weight is found by a key of its contents, and stays in memory while any build holds it.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np

from tilewright.codegen.kernel import aligned
from tilewright.compiler import cache
from tilewright.compiler.assembly.weights import ExternalWeight, write_all
from tilewright.runtime.native import allocate

_held = WeakValueDictionary[str, np.ndarray]()


def packed_weights(
    wanted: Sequence[ExternalWeight],
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Return some weights, and by their keys those that were nowhere yet and have been packed."""
    found, absent = _gathered({weight.key: weight.size for weight in wanted})
    makers = {weight.key: weight.make for weight in wanted}
    # Packing takes temporary copies, so the largest weights go while the others take no memory yet.
    order = sorted(absent, key=lambda key: -absent[key].size)
    write_all([absent[key] for key in order], [makers[key] for key in order])
    _held.update(absent)
    found |= absent
    return [found[weight.key] for weight in wanted], absent


def cached_weights(wanted: Sequence[tuple[str, int]]) -> list[np.ndarray] | None:
    """Return the weights with these keys and sizes, or None if any would have to be packed."""
    found, absent = _gathered(dict(wanted))
    return None if absent else [found[key] for key, _ in wanted]


def _gathered(sizes: Mapping[str, int]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the weights that are in memory or on disk, and room for the others."""
    found = {key: weight for key in sizes if (weight := _held.get(key)) is not None}
    others = [key for key in sizes if key not in found]
    # One block for them all, since each would waste most of a huge page.
    *starts, end = accumulate((aligned(sizes[key]) for key in others), initial=0)
    memory = allocate(end)
    room = {key: memory[at : at + sizes[key]] for key, at in zip(others, starts, strict=True)}
    found |= {key: weight for key, weight in room.items() if cache.load_weight(key, weight)}
    _held.update(found)
    return found, {key: weight for key, weight in room.items() if key not in found}
