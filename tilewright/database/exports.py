"""Writes and reads a database as JSON Lines: a header, then a row to a line.

The same rows always give the same bytes, and paths are relative to the file, so that it can be
committed beside a model and serve in any checkout.
"""

import codecs
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from tilewright.base.files import reading, replacing
from tilewright.database.tables import metadata
from tilewright.database.transfer import Row
from tilewright.database.validation import RowValidator
from tilewright.errors import TilewrightError

FORMAT_VERSION = 6
_HEADER = {"format": "tilewright-records", "version": FORMAT_VERSION}


def write_export(path: Path, rows: Iterable[Row]) -> dict[str, int]:
    """Write an export, and return how many rows of each table it has."""
    counts = Counter(dict.fromkeys(metadata.tables, 0))
    with replacing(path) as file:
        file.write(_line(_HEADER))
        for table, row in rows:
            if row.get("path"):
                row["path"] = os.path.relpath(row["path"], path.absolute().parent)
            for column in ("knobs", "departures", "traits"):
                if row.get(column):
                    row[column] = dict(sorted(row[column].items()))
            file.write(_line({"table": table.name, **row}))
            counts[table.name] += 1
    return dict(counts)


def _line(value: dict[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=datetime.isoformat).encode() + b"\n"


def read_export(path: Path) -> Iterator[Row]:
    """Yield the validated rows. Exports that were joined end to end read as one."""
    validator, has_header = RowValidator(), False
    for number, line in _lines(path):
        try:
            fields = _parse(line)
            if fields.get("format") == _HEADER["format"]:
                _check_version(path, fields.get("version"))
                has_header = True
                continue
            if not has_header:
                raise ValueError("it is not the header of a Tilewright export")
            table = metadata.tables.get(str(fields.pop("table", "")))
            if table is None:
                raise ValueError(f"table: it is not one of {', '.join(metadata.tables)}")
            row = validator.check(table, fields)
        except ValueError as error:
            raise TilewrightError(
                f"{path}, line {number}: {error}. Nothing was imported. "
                "Mend or delete that line, or export again."
            ) from error
        if row.get("path"):
            row["path"] = os.path.normpath(path.absolute().parent / row["path"])
        yield table, row
    if not has_header:
        raise TilewrightError(f"{path} is empty. Write it with `tilewright db export`.")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with reading(path):
        with path.open("rb") as raw:
            start = raw.read(16)
        if start.startswith(b"SQLite format"):
            raise TilewrightError(f"{path} is a database. Use `tilewright db merge` for it.")
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


def _parse(line: str) -> dict[str, Any]:
    if "\ufffd" in line:
        raise ValueError("it is not UTF-8 text")
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON at column {error.pos + 1}") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    return fields


def _check_version(path: Path, version: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError("version: it is not a version number")
    if version > FORMAT_VERSION:
        raise TilewrightError(
            f"{path} is from a newer Tilewright (format {version}). Upgrade Tilewright to use it."
        )
