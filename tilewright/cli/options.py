"""Declares the flags that commands share, and combines them with a config file."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from tilewright.base.files import default_database
from tilewright.base.units import parse_duration
from tilewright.errors import TilewrightError
from tilewright.options.config import (
    Measure,
    Options,
    Precision,
    checked_budget,
    parse_dim,
    parse_fraction,
    parse_shape,
    read_options,
)
from tilewright.options.settings import parse_device
from tilewright.runtime.artifact import is_artifact

T = TypeVar("T")
Command = Callable[..., None]
Math = Literal["fast", "strict"]


def _flag(kind: Any, name: str, text: str, metavar: str | None = None, **more: Any) -> Any:
    return Annotated[kind | None, typer.Option(name, help=text, metavar=metavar, **more)]


ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or a .pt2 file.")]
FromDb = Annotated[bool, typer.Option("--from-db", help="Use the best records. --db implies it.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Config = _flag(Path, "--config", "Read options from a TOML file.", "FILE")

# The flag of each field of `Options`.
_FLAGS = {
    "trials": _flag(int, "--trials", "Candidates to measure. Default: 500.", "N", min=1),
    "time": _flag(str, "--time", "End the whole command within this time.", "20m"),
    "seed": _flag(int, "--seed", "Seed the search.", "N", min=0),
    "scheduler": _flag(str, "--scheduler", "Measure on a Dask scheduler's workers.", "ADDRESS"),
    "db": _flag(
        str, "--db", "The database. Default: $TILEWRIGHT_DB, else ./tilewright.db.", "PATH|URL"
    ),
    "shapes": _flag(list[str], "--shape", "Fix an input's shape.", "NAME=1x3x224x224"),
    "dims": _flag(
        list[str], "--dim", "Fix a dimension, or give its range.", "NAME=128|1:512[:STEP][@16,128]"
    ),
    "state": _flag(
        list[str], "--state", "Keep an output as the next run's input.", "'past.*=present.*'"
    ),
    "read": _flag(
        list[str], "--read", "Return only this output, or this part of it.", "'logits[:, -1:]'"
    ),
    "padding": _flag(
        str, "--padding", "The input whose zeros mark positions that are not read.", "MASK"
    ),
    "plugins": _flag(list[str], "--plugin", "Run a Python file that registers operators.", "FILE"),
    "threads": _flag(int, "--threads", "Default: the usable cores.", "N", min=1),
    "target": _flag(
        list[str], "--target", "host (default), LLVM's name of a CPU, or cuda:sm_90.", "NAME"
    ),
    "place": _flag(
        list[str], "--place", "Put a node, an operator type or * on a device.", "NAME=cpu|cuda"
    ),
    "math": _flag(Math, "--math", "fast (default) admits algorithms that round differently."),
    "inputs": _flag(
        str, "--inputs", "Samples: a folder of .npz files, or one that stacks them.", "PATH"
    ),
    "error": _flag(str, "--error", "The error that narrower layers may cause.", "0.01"),
    "measure": _flag(
        Measure, "--measure", "What --error is in. Default: l2.", case_sensitive=False
    ),
    "precision": _flag(Precision, "--precision", "Narrow the layers, and measure no error."),
}
# The flags that are written NAME=VALUE, and how to read each one's value.
_TABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "shapes": ("--shape", parse_shape),
    "dims": ("--dim", parse_dim),
    "state": ("--state", str),
    "place": ("--place", parse_device),
}
SEARCH = "trials", "time", "seed", "scheduler", "inputs"
MODEL = tuple(name for name in _FLAGS if name not in SEARCH)  # these decide what is built


def with_options(*fields: str) -> Callable[[Command], Command]:
    """Give a command --config and the flags of these fields, which it receives as `options`."""

    def decorate(command: Command) -> Command:
        own = dict(inspect.signature(command).parameters)

        @functools.wraps(command)
        def parse(**arguments: Any) -> None:
            flags = {field: arguments.pop(field) for field in fields}
            config = arguments["config"] if "config" in own else arguments.pop("config")
            command(options=gather(config, **flags), **arguments)

        flags = {field: _FLAGS[field] for field in fields} | {"config": Config}
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        params = [param for name, param in own.items() if name not in ("options", "config")]
        params += [keyword(name, default=None, annotation=flag) for name, flag in flags.items()]
        parse.__annotations__ = {param.name: param.annotation for param in params}
        vars(parse)["__signature__"] = inspect.Signature(params)
        return parse

    return decorate


def gather(config: Path | None, **flags: Any) -> Options:
    """Return the config's options, overruled by the flags that were given."""
    given = {field: value for field, value in flags.items() if value not in (None, [])}
    for field, (flag, parse) in _TABLES.items():
        if field in given:
            given[field] = _pairs(flag, given[field], parse)
    if len(given.get("target", ())) == 1:
        (given["target"],) = given["target"]
    if "time" in given:
        given["time"] = _parsed("--time", given["time"], parse_duration)
        if not given["time"]:
            raise typer.BadParameter("Give a time above zero.", param_hint="--time")
    if "error" in given:
        wanted = _parsed("--error", given["error"], parse_fraction)
        check = functools.partial(checked_budget, precision=given.get("precision"))
        given["error"] = _parsed("--error", wanted, check)
    base = read_options(config) if config else Options()
    if given.keys() & {"trials", "time"}:  # either flag replaces both of the config's limits
        base = Options(**base.model_dump(exclude_unset=True, exclude={"trials", "time"}))
    return base.updated(Options(**given))


def _parsed(flag: str, text: Any, parse: Callable[[Any], T]) -> T:
    try:
        return parse(text)
    except TilewrightError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from error


def _pairs(flag: str, texts: list[str], parse: Callable[[str], T]) -> dict[str, T]:
    pairs = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name:
            raise typer.BadParameter(f"{text!r} has no name. Write NAME=...", param_hint=flag)
        pairs[name] = _parsed(flag, value, parse)
    return pairs


def records(options: Options, from_db: bool) -> str | None:
    """Return the database to build from, if one was asked for."""
    return options.db or (default_database() if from_db else None)


def _weight_files(model: Path) -> set[Path]:
    from tilewright.frontend.onnx.reader import ModelFile
    from tilewright.frontend.onnx.weights import location_of, tensors_of

    try:
        locations = [location_of(tensor) for _, tensor in tensors_of(ModelFile(model).proto)]
    except TilewrightError:  # a report may name a model that has gone
        return set()
    return {model.parent / location for location in locations if location}


def protect(output: Path, *inputs: Path | str | None) -> None:
    """Refuse to write over a file that the command reads, or over a model's external weights."""
    paths = list(map(Path, filter(None, inputs)))
    if output.is_file() and not is_artifact(output):
        near = [p for p in paths if output.resolve().is_relative_to(p.parent.resolve())]
        paths += [file for path in near if path.suffix == ".onnx" for file in _weight_files(path)]
    for path in paths:
        if output.exists() and path.exists() and output.samefile(path):
            raise TilewrightError(f"{output} is also an input. Name another output.")
