"""Checks the arrays that a user makes a state from, and the items that they select."""

import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError, listed, nearest
from tilewright.runtime import feeds
from tilewright.runtime.artifact import Manifest
from tilewright.runtime.caches import shape_at


def checked_arrays(manifest: Manifest, initial: Mapping[str, Any]) -> dict[str, np.ndarray]:
    shown = [info.name for info in manifest.state]
    infos = {info.name: info for info in (*manifest.state, *manifest.caches)}
    for name in (name for name in initial if name not in infos):
        raise TilewrightError(
            f"The state has no {name!r}.{nearest(str(name), shown)} It has: {listed(shown)}."
        )
    arrays = {name: feeds.typed(infos[name], value) for name, value in initial.items()}
    given = [infos[name] for name in arrays if arrays[name].size or infos[name] in manifest.carried]
    shapes = [arrays[info.name].shape for info in given]
    named = (n for info in given for n in info.shape if isinstance(n, str))
    sizes = feeds.free_sizes(dict.fromkeys(named, (0, sys.maxsize)), given, shapes)
    feeds.require_shapes(given, shapes, [shape_at(info, sizes) for info in given])
    return arrays


def checked_rows(manifest: Manifest, rows: Any, items: int) -> list[int]:
    chosen = rows.tolist() if hasattr(rows, "tolist") else rows
    is_list = isinstance(chosen, Sequence) and not isinstance(chosen, str | bytes)
    if not (is_list and all(map(is_count, chosen))):
        raise TilewrightError(
            f"select() takes a list of item numbers, not {rows!r:.60}. "
            "Turn a mask into those with np.flatnonzero."
        )
    if not (chosen := list(map(operator.index, chosen))):
        return []
    if (batch := manifest.batch) is None:
        raise TilewrightError(
            "The shapes do not show which axis of the state is the batch. Build the model again, "
            "with a range for one dimension that the inputs and the state share, as in "
            "--dim batch_size=1:16."
        )
    if not items:
        raise TilewrightError("The state has no items to select yet. Run the model on it first.")
    for row in (row for row in chosen if not 0 <= row < items):
        raise TilewrightError(
            f"The state has {items} item(s), so it has no item {row}. "
            f"Give numbers from 0 to {items - 1}."
        )
    low, high = manifest.dims[batch] if isinstance(batch, str) else (batch, batch)
    if not low <= len(chosen) <= high:
        raise TilewrightError(
            f"The state cannot have {len(chosen)} item(s), since the model was built for a batch "
            f"of {low}:{high}. Build it with a wider range, as in --dim "
            f"{batch if isinstance(batch, str) else 'batch_size'}=1:{max(high, len(chosen))}."
        )
    return list(chosen)


def is_count(number: object) -> bool:
    is_scalar = not isinstance(number, bool) and getattr(number, "ndim", 0) == 0
    return is_scalar and hasattr(number, "__index__")
