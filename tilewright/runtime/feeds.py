"""Checks a model's inputs, and reads the sizes of its free dimensions off them."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.base.dtypes import numpy_type
from tilewright.errors import TilewrightError, listed, nearest
from tilewright.runtime.artifact import Manifest, TensorInfo

Shapes = Sequence[tuple[int, ...] | None]  # None stands for an input that is not read


def by_position(
    names: Sequence[str], feeds: Mapping[str, Any], optional: Collection[str] = ()
) -> list[Any]:
    """Return the feeds in order, with None for each optional one that is left out."""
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
    if missing := [name for name in names if name not in feeds and name not in optional]:
        raise TilewrightError(f"Inputs are missing: {listed(missing)}. Give an array for each.")
    return list(map(feeds.get, names))


def replaced_defaults(manifest: Manifest, feeds: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each feed that replaces a default."""
    if not isinstance(feeds, dict | Mapping):
        return {}
    others = feeds.keys() - {info.name for info in manifest.inputs}
    fed = filter(others.__contains__, manifest.defaults) if others else ()
    return {name: _view(name, feeds[name]).shape for name in fed}


def typed(info: TensorInfo, value: Any) -> np.ndarray:
    """Return an input as an array, if it has the right type."""
    array = value if type(value) is np.ndarray else _view(info.name, value)
    if array.dtype != numpy_type(info.dtype):
        raise TilewrightError(
            f"The input {info.name!r} must be {info.dtype}, but is {array.dtype}. "
            f"Convert it with .astype('{info.dtype}')."
        )
    return array


def dense(info: TensorInfo, value: Any) -> np.ndarray:
    """Return an input as an array that native code can read, copied only if it must be."""
    array = typed(info, value)
    return array if array.flags.c_contiguous else array.copy()


def _view(name: str, value: Any) -> np.ndarray:
    try:
        # Whoever holds a tensor of PyTorch's has imported it already.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return _view_of_tensor(torch, value)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        return np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TilewrightError(
            f"The input {name!r} cannot be read ({error}). Pass an array in main memory."
        ) from error


def _view_of_tensor(torch: Any, tensor: Any) -> np.ndarray:
    """View a tensor even if it needs gradients, is negated lazily, or holds bfloat16."""
    plain = tensor.detach().resolve_neg()
    if plain.dtype == torch.bfloat16:
        return np.from_dlpack(plain.view(torch.int16)).view(numpy_type("bfloat16"))
    return np.from_dlpack(plain)


def free_sizes(
    ranges: Mapping[str, Sequence[int]], infos: Sequence[TensorInfo], shapes: Shapes
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for info, shape in zip(infos, shapes, strict=True):
        if shape is None:
            continue
        if len(shape) != len(info.shape):
            raise shape_error(info, shape)
        for dim, size in zip(info.shape, shape, strict=True):
            if isinstance(dim, str) and dim in ranges:
                low, high = ranges[dim]
                if not low <= size <= high:
                    raise TilewrightError(
                        f"The input {info.name!r} has {dim!r} = {size}, outside {low}:{high}. "
                        "Build with a wider range in --dim."
                    )
                sizes.setdefault(dim, size)
    return sizes


def require_room(manifest: Manifest, sizes: Mapping[str, int]) -> None:
    for name in manifest.lengths:
        if not (low := manifest.dims[name][0]) <= sizes[name] <= (high := manifest.dims[name][1]):
            raise TilewrightError(
                f"The state is {'full' if sizes[name] > high else 'too short'}: it has "
                f"{sizes[name]} rows, and {name!r} is {low}:{high}. "
                f"{'Truncate or reset it' if sizes[name] > high else 'Fill it in new_state()'}, "
                "or build with a wider range in --dim."
            )


def require_shapes(
    infos: Sequence[TensorInfo], given: Shapes, wanted: Shapes, has_state: bool = False
) -> None:
    for info, shape, right in zip(infos, given, wanted, strict=False):
        if shape is None or right is None or shape == right:
            continue
        for dim, size, expected in zip(info.shape, shape, right, strict=True):
            if size != expected and isinstance(dim, int):
                raise shape_error(info, shape)
            if size != expected:
                other = "the state or another input" if has_state else "another"
                raise TilewrightError(
                    f"The input {info.name!r} has {dim!r} = {size}, where {other} has {expected}. "
                    "Give them sizes that agree."
                    + " For a new input, reset() the state first."
                    * has_state
                )


def shape_error(info: TensorInfo, shape: tuple[int, ...]) -> TilewrightError:
    return TilewrightError(
        f"The input {info.name!r} must have the shape {info.shape}, but has {list(shape)}. "
        "Reshape it, or build for that shape with --shape or --dim."
    )
