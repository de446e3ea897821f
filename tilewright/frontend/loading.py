"""Picks the frontend for a model. PyTorch is imported only if the model needs it."""

import functools
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.base.files import PathLike
from tilewright.errors import TilewrightError
from tilewright.frontend.onnx.opening import SampleShapes, import_open, open_dims
from tilewright.frontend.onnx.reader import ModelFile
from tilewright.frontend.reading import Read, as_read
from tilewright.frontend.ties import offer_state, with_ties
from tilewright.ir import IRModule
from tilewright.options.config import Options


def from_torch(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dims: Mapping[str, int | Sequence[int] | str] | None = None,
    state: Mapping[str, str] | None = None,
    read: Read = None,
    padding: str | None = None,
) -> IRModule:
    """Import an `nn.Module` or `fx.GraphModule` with example inputs, an `ExportedProgram`, or a
    `.pt2` file, which runs code as it is loaded. `dynamic_shapes` is `torch.export`'s. The
    other keywords are as in `from_onnx`.
    """
    try:
        from tilewright.frontend.torch.importer import import_model
    except ModuleNotFoundError as error:
        raise TilewrightError(
            f"This model needs PyTorch ({error}). Install it: pip install 'tilewright[torch]'"
        ) from error
    module = with_ties(import_model(model, args, kwargs, dynamic_shapes, dims or {}), state)
    return as_read(module, read, padding)


def import_model(
    path: PathLike,
    options: Options,
    samples: SampleShapes = lambda declared: (),
    last: Options | None = None,
    frees_batch: bool = False,
) -> IRModule:
    """Import a file. Open dimensions get their sizes from the `last` tuning, or from `samples`."""
    load_plugins(options)
    if Path(path).suffix.lower() != ".pt2":
        file = ModelFile(path)
        is_unsized = last is not None and not (options.shapes or options.dims)
        if last and is_unsized and not all(d.is_leading for d in open_dims(file, {}, {}).values()):
            tuned_for = Options(**last.model_dump(include={"shapes", "dims", "state"}))
            options = tuned_for.updated(options)
        sizes = options.shapes, options.dims
        module = import_open(file, *sizes, options.state, samples, frees_batch=frees_batch)
        offer_state(module)
    elif options.shapes:
        raise TilewrightError("A .pt2 file has its shapes. Fix a free one with --dim INPUT.AXIS=N.")
    else:
        module = from_torch(path, dims=options.dims, state=options.state)
    return as_read(module, options.read, options.padding)


def load_plugins(options: Options) -> None:
    for plugin in options.plugins:
        _load_plugin(Path(plugin).expanduser().resolve())


@functools.cache
def _load_plugin(path: Path) -> object:
    """Run a plugin once. The cache keeps its globals alive, since its operators refer to them."""
    if not path.is_file():
        raise TilewrightError(f"There is no plugin {path}. Give the path of a Python file.")
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        raise TilewrightError(
            f"The plugin {path} failed with {type(error).__name__}: {error}. "
            "Run it with Python to see where."
        ) from error
