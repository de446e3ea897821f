"""Options as a TOML file gives them, validated before any work begins."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import pydantic
from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, Strict

from tilewright.dims import Span, read_dim
from tilewright.errors import TilewrightError, nearest
from tilewright.settings import Settings
from tilewright.units import parse_duration

FORMAT_VERSION = 1
_TABLES = ("shapes", "dims", "place")
Config = TypeVar("Config", bound=pydantic.BaseModel)


def parse_shape(text: str) -> list[int]:
    if not re.fullmatch(r"\d+(\s*[x×,]\s*\d+)*", text.strip(), re.IGNORECASE):
        raise TilewrightError(f"{text!r} is not a shape. Write it like 1x3x224x224.")
    return list(map(int, re.findall(r"\d+", text)))


def parse_dim(text: str) -> int | list[int] | str:
    """A size or a plain range as numbers. Anything more stays text, once it is known to parse."""
    match read_dim(text):
        case Span(low, high, ()):
            return low if low == high else [low, high]
    return text.strip()


def from_text(parse: Any) -> BeforeValidator:
    def validate(value: object) -> object:
        try:
            return parse(value) if isinstance(value, str) else value
        except TilewrightError as error:
            raise ValueError(str(error).rstrip(".")) from error

    return BeforeValidator(validate)


Count = Annotated[PositiveInt, Strict()]
Size = Annotated[NonNegativeInt, Strict()]
Duration = Annotated[float, Strict(), pydantic.Field(gt=0), from_text(parse_duration)]


class Options(pydantic.BaseModel, extra="forbid", frozen=True):
    """What the commands have in common. None means that it was not said."""

    version: Literal[1] = 1
    db: str | None = None
    shapes: dict[str, Annotated[list[Size], from_text(parse_shape)]] = {}
    dims: dict[str, Annotated[Size | list[Size] | str, from_text(parse_dim)]] = {}
    threads: Count | None = None
    target: str = "host"
    math: Literal["fast", "strict"] = "fast"
    place: dict[str, Literal["cpu", "cuda"]] = {}
    trials: Count | None = None
    time: Duration | None = None
    seed: Size | None = None
    scheduler: str | None = None
    plugins: list[str] = []

    @property
    def settings(self) -> Settings:
        return Settings.of(self.target, self.threads, self.math, self.place)

    def tables_with(self, other: "Options") -> dict[str, Any]:
        """A table is overruled entry by entry."""
        return {key: getattr(self, key) | getattr(other, key) for key in _TABLES}

    def updated(self, other: "Options") -> "Options":
        """These options, overruled by all that the other says."""
        said = other.model_dump(exclude_unset=True)
        said["plugins"] = self.plugins + other.plugins
        return Options.model_validate(
            self.model_dump(exclude_unset=True) | said | self.tables_with(other)
        )


def read_options(path: Path) -> Options:
    options = read_config(path, Options)
    paths: dict[str, Any] = {"plugins": [located(plugin, path) for plugin in options.plugins]}
    if options.db and "://" not in options.db:
        paths["db"] = located(options.db, path)
    return options.model_copy(update=paths)


def located(name: str, config: Path) -> str:
    """A path that a config file gives, which is relative to that file."""
    try:
        return str(config.expanduser().parent / Path(name).expanduser())
    except RuntimeError as error:
        raise TilewrightError(
            f"{config}: {name!r} starts with no known home folder. Give the full path."
        ) from error


def read_config(path: Path, schema: type[Config]) -> Config:
    try:
        raw = path.expanduser().read_bytes()
        data = tomllib.loads(
            raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        )
    except OSError as error:
        raise TilewrightError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise TilewrightError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise TilewrightError(f"{path} is not valid TOML: {error}. Mend that line.") from error
    if isinstance(data.get("version"), int) and data["version"] > FORMAT_VERSION:
        raise TilewrightError(f"{path} is for a newer Tilewright. Upgrade Tilewright to use it.")
    try:
        return schema.model_validate(data)
    except pydantic.ValidationError as error:
        problems = dict.fromkeys(_explain(problem, schema) for problem in error.errors())
        raise TilewrightError("\n  ".join([f"{path} has mistakes:", *problems])) from error


def _explain(problem: Any, schema: type[pydantic.BaseModel]) -> str:
    place, table = problem["loc"], ""
    if len(place) > 1 and isinstance(place[1], int):  # in one of an array of tables
        table = f"[[{place[0]}]] number {place[1] + 1}"
        place, outer = place[2:], schema.model_fields
        (schema,) = get_args(outer[problem["loc"][0]].annotation)
        if problem["type"] == "extra_forbidden" and place[0] in outer:
            return f"{table}, {place[0]}: it is for the whole file. Move it above the first table."
    key = ", ".join(filter(None, [table, ".".join(map(str, place[:2]))]))
    if problem["type"] == "extra_forbidden":
        keys = schema.model_fields
        advice = nearest(place[0].lower(), keys) or f" Use {', '.join(keys)}."
        return f"{key}: there is no such key.{advice}"
    if problem["type"] == "missing":
        return f"{key}: this key is needed. Add it."
    return f"{key}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
