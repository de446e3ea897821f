"""The options that several commands share, and how flags, a config and the database combine."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import tilewright as tw
from tilewright.config import Options, parse_dim, parse_shape, read_options
from tilewright.errors import TilewrightError
from tilewright.files import default_database
from tilewright.ir import IRModule
from tilewright.settings import parse_device
from tilewright.units import parse_duration

T = TypeVar("T")


class Math(enum.StrEnum):
    fast = "fast"
    strict = "strict"


def _option(name: str, text: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(name, help=text, metavar=metavar, show_default=False, **more)


ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or a .pt2 file.")]
Db = Annotated[
    str | None,
    _option("--db", "The database. Default: $TILEWRIGHT_DB, else ./tilewright.db.", "PATH|URL"),
]
FromDb = Annotated[bool, _option("--from-db", "Use the best records. --db implies it.")]
Shape = Annotated[list[str] | None, _option("--shape", "Fix an input's shape.", "NAME=1x3x224x224")]
Dim = Annotated[
    list[str] | None,
    _option("--dim", "Fix a dimension, or give its range.", "NAME=128|1:512[@16,128]"),
]
Threads = Annotated[int | None, _option("--threads", "Default: the usable cores.", "N", min=1)]
Target = Annotated[
    str | None, _option("--target", "host (default), an LLVM CPU name, or cuda:sm_90.", "NAME")
]
Place = Annotated[
    list[str] | None,
    _option("--place", "Put a node, an operator type or * on a device.", "NAME=cpu|cuda"),
]
MathMode = Annotated[
    Math | None, _option("--math", "fast (default) admits algorithms that round differently.")
]
Config = Annotated[Path | None, _option("--config", "Read options from a TOML file.", "FILE")]
Plugin = Annotated[
    list[str] | None, _option("--plugin", "Run a Python file that registers operators.", "FILE")
]
Json = Annotated[bool, _option("--json", "Print one JSON object.")]


def gather(
    config: Path | None,
    shape: list[str] | None = None,
    dim: list[str] | None = None,
    time: str | None = None,
    place: list[str] | None = None,
    **flags: Any,
) -> Options:
    """The config's options, overruled by the flags that were given."""
    flags["shapes"] = _pairs("--shape", shape, parse_shape)
    flags["dims"] = _pairs("--dim", dim, parse_dim)
    flags["place"] = _pairs("--place", place, parse_device)
    flags["time"] = None if time is None else _parsed("--time", time, parse_duration)
    if flags["time"] == 0:
        raise typer.BadParameter("Give a time above zero.", param_hint="--time")
    flags["math"] = flags.get("math") and flags["math"].value
    said = Options(**{key: value for key, value in flags.items() if value is not None})
    base = read_options(config) if config else Options()
    if said.trials or said.time:  # a budget is replaced whole
        base = Options(**base.model_dump(exclude_unset=True, exclude={"trials", "time"}))
    return base.updated(said)


def _parsed(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except TilewrightError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from error


def _pairs(flag: str, given: list[str] | None, parse: Callable[[str], T]) -> dict[str, T]:
    pairs = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if not name:
            raise typer.BadParameter(f"{text!r} has no name. Write NAME=...", param_hint=flag)
        pairs[name] = _parsed(flag, value, parse)
    return pairs


def import_model(path: Path, options: Options) -> IRModule:
    from tilewright.frontend import loading

    return loading.import_model(path, options)


def build_model(
    module: IRModule, options: Options, db: str | None, strict: bool = False
) -> tw.Model:
    return tw.build(
        module,
        db=db,
        threads=options.threads,
        target=options.target,
        math=options.math,
        strict=strict,
        place=options.place,
    )


def records(options: Options, from_db: bool) -> str | None:
    """The database to build from, if one was asked for."""
    return options.db or (default_database() if from_db else None)


def protect(output: Path, *inputs: Path | str | None) -> None:
    """Refuse to write over a file that the command reads."""
    for path in filter(None, inputs):
        if output.exists() and Path(path).exists() and output.samefile(path):
            raise TilewrightError(f"{output} is also an input. Name another output.")
