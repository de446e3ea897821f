"""Picks the frontend for a model. PyTorch is imported only if the model needs it."""

import functools
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.config import Options
from tilewright.errors import TilewrightError
from tilewright.files import PathLike
from tilewright.frontend.onnx import from_onnx
from tilewright.ir import IRModule


def from_torch(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dims: Mapping[str, int | Sequence[int] | str] | None = None,
) -> IRModule:
    """Import an `nn.Module` or `fx.GraphModule` with example inputs, an `ExportedProgram`, or a
    `.pt2` file, which runs code as it is loaded. `dynamic_shapes` is `torch.export`'s.
    """
    try:
        from tilewright.frontend.torch.importer import import_model
    except ModuleNotFoundError as error:
        raise TilewrightError(
            f"This model needs PyTorch ({error}). Install it: pip install 'tilewright[torch]'"
        ) from error
    return import_model(model, args, kwargs, dynamic_shapes, dims or {})


def import_model(path: PathLike, options: Options) -> IRModule:
    for plugin in options.plugins:
        _load_plugin(Path(plugin).expanduser().resolve())
    if Path(path).suffix.lower() != ".pt2":
        return from_onnx(path, shapes=options.shapes, dims=options.dims)
    if options.shapes:
        raise TilewrightError("A .pt2 file has its shapes. Fix a free one with --dim INPUT.AXIS=N.")
    return from_torch(path, dims=options.dims)


@functools.cache
def _load_plugin(path: Path) -> object:
    """What it defines is kept, since its operators refer to it."""
    if not path.is_file():
        raise TilewrightError(f"There is no plugin {path}. Give the path of a Python file.")
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        raise TilewrightError(
            f"The plugin {path} failed with {type(error).__name__}: {error}. "
            "Run it with Python to see where."
        ) from error
