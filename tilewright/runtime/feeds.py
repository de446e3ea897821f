"""Checks a model's inputs, and reads the sizes of its free dimensions off them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError, listed, nearest
from tilewright.runtime.artifact import Manifest, TensorInfo

Shapes = Sequence[tuple[int, ...]]


def by_position(names: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
    if not isinstance(feeds, dict | Mapping):
        raise TilewrightError(
            f"run() takes a dict of arrays by name: {listed(names)}. By position, call the model."
        )
    values = [feeds[name] for name in names if name in feeds]
    if len(values) == len(names) == len(feeds):
        return values
    for name in feeds:
        if name not in names:
            raise TilewrightError(
                f"The model has no input {name!r}.{nearest(str(name), names)} "
                f"It takes: {listed(names)}."
            )
    missing = (name for name in names if name not in feeds)
    raise TilewrightError(f"Inputs are missing: {listed(missing)}. Give an array for each.")


def dense(info: TensorInfo, dtype: np.dtype[Any], value: Any) -> np.ndarray:
    """An input as an array that native code can read, and the same memory if it already can."""
    array = value if type(value) is np.ndarray else _view(info, value)
    if array.dtype != dtype:
        raise TilewrightError(
            f"The input {info.name!r} must be {info.dtype}, but is {array.dtype}. "
            f"Convert it with .astype('{info.dtype}')."
        )
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _view(info: TensorInfo, value: Any) -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        return np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TilewrightError(
            f"The input {info.name!r} cannot be read ({error}). Pass an array in main memory."
        ) from error


def free_sizes(manifest: Manifest, shapes: Shapes) -> list[int]:
    sizes: dict[str, int] = {}
    for info, shape in zip(manifest.inputs, shapes, strict=True):
        if len(shape) != len(info.shape):
            raise _misfit(info, shape)
        for dim, size in zip(info.shape, shape, strict=True):
            if isinstance(dim, str) and dim in manifest.dims:
                low, high = manifest.dims[dim]
                if not low <= size <= high:
                    raise TilewrightError(
                        f"The input {info.name!r} has {dim!r} = {size}, outside {low}:{high}. "
                        "Build with a wider range in --dim."
                    )
                sizes.setdefault(dim, size)
    return [sizes[name] for name in manifest.dims]


def require_shapes(infos: Sequence[TensorInfo], given: Shapes, wanted: Shapes) -> None:
    for info, shape, right in zip(infos, given, wanted, strict=False):
        for dim, size, settled in zip(info.shape, shape, right, strict=True):
            if size != settled and isinstance(dim, int):
                raise _misfit(info, shape)
            if size != settled:
                raise TilewrightError(
                    f"The input {info.name!r} has {dim!r} = {size}, where another has {settled}. "
                    "Give them sizes that agree."
                )


def _misfit(info: TensorInfo, shape: tuple[int, ...]) -> TilewrightError:
    return TilewrightError(
        f"The input {info.name!r} must have the shape {info.shape}, but has {list(shape)}. "
        "Reshape it, or build for that shape with --shape or --dim."
    )
