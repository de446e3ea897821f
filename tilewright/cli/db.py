"""Defines the `db` commands, which maintain a database."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.base.files import default_database
from tilewright.cli import options as opt
from tilewright.cli.terminal import say, say_json
from tilewright.options.config import Options

if TYPE_CHECKING:
    from tilewright.database.store import Database

File = Annotated[Path, typer.Argument(metavar="FILE", help="A JSON Lines file.")]


@opt.with_options("db")
def stats(options: Options, json: opt.Json = False) -> None:
    """Count what a database holds."""
    with _open(options) as database:
        found = database.stats()
    if json:
        return say_json(found)
    lines = ["{trials} trials of {tasks} tasks on {targets} target(s)".format(**found)]
    lines += map("  {target}, {threads} thread(s): {trials} trials".format_map, found["by_target"])
    lines += [f"  failed ({reason}): {count}" for reason, count in found["failures"].items()]
    lines += [f"  model: {path}" for path in found["models"]]
    return say("\n".join(lines))


@opt.with_options("db")
def export(
    options: Options,
    config: Path | None,
    file: File,
    best: Annotated[
        bool, typer.Option("--best", help="Only the trials that `prune` would keep.")
    ] = False,
    json: opt.Json = False,
) -> None:
    """Write a database as text that is fit to commit."""
    from tilewright.database.exports import write_export
    from tilewright.database.pruning import best_ids
    from tilewright.database.tables import trials
    from tilewright.database.transfer import contents

    file = file.expanduser()
    with _open(options) as database:
        opt.protect(file, database.file, config)
        rows = contents(database)
        if best:
            kept = best_ids(database)
            rows = ((table, row) for table, row in rows if table is not trials or row["id"] in kept)
        _report(f"Wrote {file}", write_export(file, rows), json)


@opt.with_options("db")
def import_(options: Options, file: File, json: opt.Json = False) -> None:
    """Add all the records of an export, or none."""
    from tilewright.database.exports import read_export
    from tilewright.database.transfer import merge_rows

    file = file.expanduser()
    for _ in read_export(file):  # so that a bad file neither creates a database nor locks one
        pass
    with _open(options, create=True) as database:
        _report("New or revised", merge_rows(database, lambda: read_export(file)), json)


@opt.with_options("db")
def merge(
    options: Options,
    other: Annotated[str, typer.Argument(metavar="OTHER", help="A database's path or URL.")],
    json: opt.Json = False,
) -> None:
    """Add all the records of another database, which keeps them too."""
    from tilewright.database.store import Database
    from tilewright.database.transfer import merge_rows
    from tilewright.database.validation import checked_contents

    with Database(other) as source, _open(options, create=True) as database:
        _report("New or revised", merge_rows(database, lambda: checked_contents(source)), json)


@opt.with_options("db")
def prune(
    options: Options,
    keep: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Trials to keep of each task. Default: 4."),
    ] = None,
    json: opt.Json = False,
) -> None:
    """Delete failed and slow trials. Every build stays the same."""
    from tilewright.database import pruning

    with _open(options, upgrade=True) as database:
        counts = {"removed": pruning.prune(database, keep or pruning.KEEP)}
        counts["kept"] = database.stats()["trials"]
    if json:
        return say_json(counts)
    return say("Removed {removed} trials and kept {kept}.".format(**counts))


def _open(options: Options, **mode: bool) -> "Database":
    from tilewright.database.store import Database

    return Database(options.db or default_database(), **mode)


def _report(what: str, counts: Mapping[str, int], json: bool) -> None:
    if json:
        return say_json(counts)
    return say(f"{what}: {', '.join(f'{count} {table}' for table, count in counts.items())}.")
