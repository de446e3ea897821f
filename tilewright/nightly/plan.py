"""The night's config file, and each model's options as they come out of it."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, Strict

from tilewright.config import Duration, Options, from_text, located, read_config
from tilewright.errors import TilewrightError
from tilewright.settings import Settings

_WEEK = 7 * 86400
_LONGEST_NAME = 200  # bytes


def _percentage(text: str) -> float:
    if not (found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", text)):
        raise TilewrightError(f'{text!r} is not a fraction. Write it like 0.05 or "5%".')
    return float(found[1]) / 100


def _file_name(name: str) -> str:
    odd = re.search(r"[/\\\x00-\x1f\x7f]|^[.\s]|\s$", name)
    if odd or not 0 < len(name.encode()) <= _LONGEST_NAME:
        raise ValueError(
            f"{name!r} cannot name a file. Give the model a name of 1 to {_LONGEST_NAME} bytes, "
            "with no slash or control character, no dot in front and no space at either end"
        )
    return name


def _path(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} is not a path. Give one, relative to this file")
    return text


def _tables(value: object) -> object:
    if not (value and isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ValueError("give each model a table that starts with [[model]], in double brackets")
    return value


_Path = Annotated[str, AfterValidator(_path)]
_Fraction = Annotated[float, Strict(), Field(ge=0, allow_inf_nan=False), from_text(_percentage)]


class _Tuned(Options, frozen=True):
    """What may be said of one model, or of all."""

    tolerance: _Fraction = 1e-4

    @pydantic.field_validator("target", "threads")
    @classmethod
    def _is_possible(cls, value: Any, field: pydantic.ValidationInfo) -> Any:
        try:
            Settings.of(**{str(field.field_name): value})
        except TilewrightError as error:
            raise ValueError(str(error)) from error
        return value


class Entry(_Tuned, frozen=True):
    """One [[model]]. Its `time` limits its own search."""

    name: Annotated[str, AfterValidator(_file_name)]
    path: _Path
    inputs: _Path | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _named_after_its_file(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {"name": Path(str(data.get("path"))).stem, **data}
        return data

    @pydantic.field_validator("db")
    @classmethod
    def _has_no_database(cls, _: str) -> str:
        raise ValueError("the models share one database. Move it above the first [[model]]")


class Plan(_Tuned, frozen=True):
    """The whole file. An option above the first [[model]] is a default for them all."""

    db: _Path | None = None
    output: _Path = "out"
    time: Duration = 6 * 3600
    regression: _Fraction = 0.05
    model: Annotated[list[Entry], BeforeValidator(_tables)]

    @pydantic.field_validator("time")
    @classmethod
    def _ends(cls, time: float) -> float:
        if time > _WEEK:
            raise ValueError("a night lasts a week at most. Give a shorter time")
        return time

    @pydantic.field_validator("model")
    @classmethod
    def _names_differ(cls, entries: list[Entry]) -> list[Entry]:
        # Some file systems ignore case, and how an accent is composed.
        names = [unicodedata.normalize("NFC", entry.name).casefold() for entry in entries]
        for number, name in enumerate(names):
            if name in names[:number]:
                raise ValueError(
                    f"two models are named {entries[number].name!r}. Give each a `name` of its own"
                )
        return entries


def read_plan(path: Path, flags: Options) -> Plan:
    """With every path absolute, and the defaults and the database filled in for each model.

    `flags` overrule the top of the file.
    """
    plan = read_config(path, Plan)

    def beside(name: str) -> str:
        return str(Path(located(name, path)).absolute())

    # Where cron happens to start a night must not decide which database it continues.
    own = plan.db if plan.db and "://" in plan.db else beside(plan.db or "tilewright.db")
    db = flags.db or (own if plan.db else os.environ.get("TILEWRIGHT_DB") or own)
    said = flags.model_dump(exclude_unset=True, exclude_defaults=True)
    plan = plan.model_copy(update=said | {"db": db, "output": beside(plan.output)})
    defaults = plan.model_dump(exclude_unset=True, include=set(_Tuned.model_fields) - {"time"})

    def completed(entry: Entry) -> Entry:
        own = entry.model_dump(exclude_unset=True) | plan.tables_with(entry)
        paths = {"path": beside(entry.path), "inputs": entry.inputs and beside(entry.inputs)}
        code = {"plugins": list(map(beside, plan.plugins + entry.plugins))}
        return entry.model_copy(update=defaults | own | paths | code)

    return plan.model_copy(update={"model": list(map(completed, plan.model))})
