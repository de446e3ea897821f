"""Checks a model's inputs, and reads the sizes of its free dimensions off them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError, listed, nearest
from tilewright.runtime.artifact import Manifest, TensorInfo


def by_position(manifest: Manifest, feeds: Mapping[str, Any]) -> list[Any]:
    names = [info.name for info in manifest.inputs]
    if not isinstance(feeds, Mapping):
        raise TilewrightError(
            f"run() takes a dict of arrays by name: {listed(names)}. By position, call the model."
        )
    for name in feeds:
        if name not in names:
            raise TilewrightError(
                f"The model has no input {name!r}.{nearest(str(name), names)} "
                f"It takes: {listed(names)}."
            )
    if missing := [name for name in names if name not in feeds]:
        raise TilewrightError(f"Inputs are missing: {listed(missing)}. Give an array for each.")
    return [feeds[name] for name in names]


def check(manifest: Manifest, values: Sequence[Any]) -> tuple[list[np.ndarray], list[int]]:
    """The inputs as dense arrays, and the size of each free dimension."""
    if len(values) != len(manifest.inputs):
        names = listed(info.name for info in manifest.inputs)
        raise TilewrightError(f"The model got {len(values)} inputs. It takes, in order: {names}.")
    sizes: dict[str, int] = {}
    arrays = [_dense(info, value) for info, value in zip(manifest.inputs, values, strict=True)]
    for info, array in zip(manifest.inputs, arrays, strict=True):
        if list(array.shape) != info.shape:
            _bind(info, array.shape, manifest.dims, sizes)
    return arrays, [sizes[name] for name in manifest.dims]


def _dense(info: TensorInfo, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TilewrightError(f"The input {info.name!r} is not an array: {error}") from error
    if array.dtype != info.dtype:
        raise TilewrightError(
            f"The input {info.name!r} must be {info.dtype}, but is {array.dtype}. "
            f"Convert it with .astype('{info.dtype}')."
        )
    return array if array.flags.aligned else array.copy()


def _bind(
    info: TensorInfo, shape: tuple[int, ...], ranges: Mapping[str, list[int]], sizes: dict[str, int]
) -> None:
    pairs = list(zip(info.shape, shape, strict=False))
    if len(shape) != len(info.shape) or any(isinstance(d, int) and d != n for d, n in pairs):
        raise TilewrightError(
            f"The input {info.name!r} must have the shape {info.shape}, but has {list(shape)}. "
            "Reshape it, or build for that shape with --shape or --dim."
        )
    for dim, size in pairs:
        if isinstance(dim, str):
            low, high = ranges[dim]
            if not low <= size <= high:
                raise TilewrightError(
                    f"The input {info.name!r} has {dim!r} = {size}, outside {low}:{high}. "
                    "Build with a wider range in --dim."
                )
            if sizes.setdefault(dim, size) != size:
                raise TilewrightError(
                    f"The input {info.name!r} has {dim!r} = {size}, where another has "
                    f"{sizes[dim]}. Give both the same size."
                )
