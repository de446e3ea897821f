"""Reads a night's config file, and completes each model's options from it."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator

from tilewright.base.target import resolve_target
from tilewright.errors import TilewrightError
from tilewright.options.config import Duration, Fraction, Options, located, read_config
from tilewright.options.settings import Settings, target_names
from tilewright.runtime.choice import chosen

_WEEK = 7 * 86400
_LONGEST_NAME = 200  # bytes; file systems allow 255, and a suffix is added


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


class _Tuned(Options, frozen=True):
    """Holds the options that may be set for one model or for all."""

    tolerance: Fraction = 1e-4
    inputs: _Path | None = None

    @pydantic.field_validator("target", "threads")
    @classmethod
    def _is_possible(cls, value: Any, field: pydantic.ValidationInfo) -> Any:
        try:
            each: list[Any] = target_names(value) if field.field_name == "target" else [value]
            for one in each:
                Settings.of(**{str(field.field_name): one})
        except TilewrightError as error:
            raise ValueError(str(error)) from error
        return value


class Entry(_Tuned, frozen=True):
    """Holds one [[model]]. Its `time` limits its own search."""

    name: Annotated[str, AfterValidator(_file_name)]
    path: _Path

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
    """Holds the whole file. An option above the first [[model]] is a default for them all."""

    db: _Path | None = None
    output: _Path = "out"
    time: Duration = 6 * 3600
    regression: Fraction = 0.05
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
    """Return the plan, with absolute paths, and each model's defaults and database filled in.

    `flags` overrule the top of the file.
    """
    plan = read_config(path, Plan)

    def beside(name: str) -> str:
        return str(Path(located(name, path)).absolute())

    # Where cron happens to start a night must not decide which database it continues.
    own = plan.db if plan.db and "://" in plan.db else beside(plan.db or "tilewright.db")
    db = flags.db or (own if plan.db else os.environ.get("TILEWRIGHT_DB") or own)
    given = flags.model_dump(exclude_unset=True, exclude_defaults=True)
    plan = plan.model_copy(update=given | {"db": db, "output": beside(plan.output)})
    defaults = plan.model_dump(exclude_unset=True, include=set(_Tuned.model_fields) - {"time"})

    def completed(entry: Entry) -> Entry:
        own = entry.model_dump(exclude_unset=True) | plan.tables_with(entry)
        if own.keys() & {"error", "precision"}:  # either replaces both
            own = {"error": None, "precision": None} | own
        inputs = entry.inputs or plan.inputs
        paths = {"path": beside(entry.path), "inputs": inputs and beside(inputs)}
        code = {"plugins": list(map(beside, plan.plugins + entry.plugins))}
        whole = entry.model_copy(update=defaults | own | paths | code)
        if len(names := whole.targets) > 1:  # the night is judged by the one that runs here
            judged = names.pop(chosen(list(map(resolve_target, names))))
            whole = whole.model_copy(update={"target": [judged, *names]})
        if whole.budget is not None and not inputs:
            raise TilewrightError(
                f"{path}: {entry.name!r} has an `error` and no `inputs`. Name its samples."
            )
        return whole

    return plan.model_copy(update={"model": list(map(completed, plan.model))})
