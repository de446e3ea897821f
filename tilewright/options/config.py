"""Reads options from a TOML file, and validates them before any work begins."""

import math
import re
import tomllib
from numbers import Real
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import pydantic
from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, Strict

from tilewright.base.files import reading
from tilewright.base.units import parse_duration
from tilewright.errors import TilewrightError, nearest
from tilewright.options.dims import Span, read_dim
from tilewright.options.settings import Settings, target_names

FORMAT_VERSION = 1
_TABLES = ("shapes", "dims", "state", "place")
Precision = Literal["float32", "bfloat16", "float16", "int16", "int8", "int4"]
PRECISIONS: tuple[str, ...] = get_args(Precision)
Measure = Literal["l2", "top1", "cosine", "max"]
MEASURES: tuple[str, ...] = get_args(Measure)
OWN_METRIC = "metric"  # stands for a user's function where a measure is named
Config = TypeVar("Config", bound=pydantic.BaseModel)


def parse_shape(text: str) -> list[int]:
    """Parse sizes such as 1x3x224x224. Empty text is the shape of a scalar."""
    if not re.fullmatch(r"(\d+(\s*[x×,]\s*\d+)*)?", text.strip(), re.IGNORECASE):
        raise TilewrightError(f"{text!r} is not a shape. Write it like 1x3x224x224.")
    return list(map(int, re.findall(r"\d+", text)))


def parse_dim(text: str) -> int | list[int] | str:
    """Return a size or a plain range as numbers, and any other valid dimension as text."""
    match read_dim(text):
        case Span(low, high, (), 1):
            return low if low == high else [low, high]
    return text.strip()


def parse_fraction(text: str) -> float:
    """Read a number such as 0.01 or 1e-2, or a percentage such as 1%."""
    try:
        return float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError as error:
        raise TilewrightError(f'{text!r} is not a fraction. Write it like 0.05 or "5%".') from error


def checked_budget(error: object, precision: str | None = None) -> float | None:
    """Validate the error budget. Return None if there is none, or if float32 was asked for."""
    if error is None or precision == "float32":
        return None
    if isinstance(error, bool) or not (isinstance(error, Real) and 0 <= float(error) < math.inf):
        raise TilewrightError(f"error is {error!r}. Give a fraction such as 0.01.")
    if precision is not None:
        raise TilewrightError("A precision leaves nothing for an error to choose. Give only one.")
    return float(error)


def checked_measure(measure: object, error: object) -> str | None:
    """Validate the name of the measure that an error budget is in, if one is given."""
    if measure is None:
        return None
    if (name := str(measure).strip().lower()) not in MEASURES:
        raise TilewrightError(
            f"There is no measure {measure!r:.60}.{nearest(name, MEASURES)} Use one of: "
            f"{', '.join(MEASURES)}."
        )
    if error is None:
        raise TilewrightError(
            f"{name} is the measure of an error budget, and there is none. Give one with --error, "
            "or pass error=."
        )
    return name


def from_text(parse: Any) -> BeforeValidator:
    def validate(value: object) -> object:
        try:
            return parse(value) if isinstance(value, str) else value
        except TilewrightError as error:
            raise ValueError(str(error).rstrip(".")) from error

    return BeforeValidator(validate)


def _as_ties(given: object) -> object:
    """Turn a state that is written as INPUT=OUTPUT, or as a list of such pairs, into a table."""
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        return given
    if not all("=" in text for text in texts):
        raise ValueError("write it like 'past_key_values.*=present.*'")
    return dict(text.rsplit("=", 1) for text in texts)


def _whole(text: str) -> int | str:
    return int(text) if text.strip().isdecimal() else text


_AnyCase = from_text(lambda text: text.strip().lower())
Count = Annotated[PositiveInt, Strict(), from_text(_whole)]
Size = Annotated[NonNegativeInt, Strict(), from_text(_whole)]
Duration = Annotated[float, Strict(), pydantic.Field(gt=0), from_text(parse_duration)]
Fraction = Annotated[
    float, Strict(), pydantic.Field(ge=0, allow_inf_nan=False), from_text(parse_fraction)
]


class Options(pydantic.BaseModel, extra="forbid", frozen=True):
    """Holds the options that the commands share. None means that one was not set."""

    version: Literal[1] = 1
    db: str | None = None
    shapes: dict[str, Annotated[list[Size], from_text(parse_shape)]] = {}
    dims: dict[str, Annotated[Size | list[Size] | str, from_text(parse_dim)]] = {}
    state: Annotated[dict[str, str], BeforeValidator(_as_ties)] = {}
    read: Annotated[list[str], from_text(lambda text: [text])] = []
    padding: str | None = None
    threads: Count | None = None
    target: str | list[str] = "host"
    math: Annotated[Literal["fast", "strict"], _AnyCase] = "fast"
    place: dict[str, Literal["cpu", "cuda"]] = {}
    trials: Count | None = None
    time: Duration | None = None
    seed: Size | None = None
    scheduler: str | None = None
    plugins: list[str] = []
    inputs: str | None = None  # the samples
    error: Fraction | None = None
    measure: Annotated[Measure | None, _AnyCase] = None  # that the error is in
    precision: Annotated[Precision | None, _AnyCase] = None

    @pydantic.model_validator(mode="after")
    def _asks_one_way(self) -> Self:
        if self.error is not None and self.precision not in (None, "float32"):
            raise ValueError("precision leaves nothing for error to choose. Give only one")
        return self

    @property
    def settings(self) -> Settings:
        """Return the settings for the first target."""
        return Settings.of(self.targets[0], self.threads, self.math, self.place)

    @property
    def targets(self) -> list[str]:
        return target_names(self.target)

    @property
    def budget(self) -> float | None:
        return checked_budget(self.error, self.precision)

    def tables_with(self, other: "Options") -> dict[str, Any]:
        """Merge the options that are tables, entry by entry. The entries of `other` win."""
        return {key: getattr(self, key) | getattr(other, key) for key in _TABLES}

    def updated(self, other: "Options") -> "Options":
        """Return these options, overruled by those that are set in `other`."""
        given = other.model_dump(exclude_unset=True)
        given["plugins"] = self.plugins + other.plugins
        if given.keys() & {"error", "precision"}:  # either replaces both
            given = {"error": None, "precision": None} | given
        return Options.model_validate(
            self.model_dump(exclude_unset=True) | given | self.tables_with(other)
        )


def read_options(path: Path) -> Options:
    options = read_config(path, Options)
    paths: dict[str, Any] = {"plugins": [located(plugin, path) for plugin in options.plugins]}
    if options.db and "://" not in options.db:
        paths["db"] = located(options.db, path)
    if options.inputs:
        paths["inputs"] = located(options.inputs, path)
    return options.model_copy(update=paths)


def located(name: str, config: Path) -> str:
    """Resolve a path from a config file against that file's folder. It may have backslashes."""
    if PureWindowsPath(name).drive and not name.startswith("/"):
        raise TilewrightError(
            f"{config}: {name} is a Windows path. Give one on this machine instead."
        )
    if re.search(r"[\b\t\n\f\r]", name):  # as "models\new.onnx" has, in double quotes
        raise TilewrightError(
            f"{config}: the path {name!r} has a control character. Write / in the place of \\."
        )
    name = name if (config.parent / name).exists() else name.replace("\\", "/")
    try:
        return str(config.expanduser().parent / Path(name).expanduser())
    except RuntimeError as error:
        raise TilewrightError(
            f"{config}: {name!r} starts with no known home folder. Give the full path."
        ) from error


def read_config(path: Path, schema: type[Config]) -> Config:
    with reading(path):
        raw = path.expanduser().read_bytes()
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        data = tomllib.loads(raw.decode(encoding))
    except UnicodeDecodeError as error:
        raise TilewrightError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        is_escape = re.search("backslash|'\\\\'|hex value|Unicode scalar", str(error))
        remedy = "Write a path with / in the place of \\" if is_escape else "Mend that line"
        raise TilewrightError(f"{path} is not valid TOML: {error}. {remedy}.") from error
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
    text = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{key}: {text}." if key else f"{text}."
