"""Defines the commands `nightly` and `report`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.base.files import default_database
from tilewright.cli import options as opt
from tilewright.cli.terminal import say, say_json, say_table, tell
from tilewright.options.config import Options


def _overruling(key: str, metavar: str) -> Any:
    return typer.Option(f"--{key}", metavar=metavar, help=f"Overrules the config's `{key}`.")


def nightly(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The models to tune.")],
    db: Annotated[str | None, _overruling("db", "PATH|URL")] = None,
    limit: Annotated[str | None, _overruling("time", "6h")] = None,
    scheduler: Annotated[str | None, _overruling("scheduler", "ADDRESS")] = None,
    json: opt.Json = False,
) -> None:
    """Tune many models within a time limit, and publish each build that is right and no slower."""
    start = time.monotonic()
    from tilewright.nightly.plan import read_plan

    plan = read_plan(config, opt.gather(None, time=limit, db=db, scheduler=scheduler))
    from tilewright.nightly.night import run_night  # slow, so only once the config is sound

    summary = run_night(plan, start)
    models = summary["models"]
    for model in models:
        if model["problem"]:  # a failure or a regression
            tell("error", f"{model['name']}: {model['problem']}", "bold red")
    if json:
        say_json(summary)
    else:
        say_table(("model", "status", ">ms", ">last build", ">trials"), map(_row, models))
        say(f"Wrote report.html and summary.json in {plan.output}.")
    raise typer.Exit(summary["exit_status"])


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    times = (f"{model[key]:.3f}" if model[key] else "-" for key in ("ms", "previous_ms"))
    return model["name"], model["status"], *times, model["trials"]


@opt.with_options(*opt.MODEL)
def report(
    options: Options,
    config: Path | None,
    model: Annotated[
        Path | None,
        typer.Argument(metavar="[MODEL]", help="Default: every model in the database."),
    ] = None,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE")] = Path("report.html"),
    json: opt.Json = False,
) -> None:
    """Write one HTML page on the nights, the search and the kernels."""
    from tilewright.database.store import Database
    from tilewright.report.page import write_page
    from tilewright.report.sections import sections_of

    with Database(options.db or default_database()) as database:
        sections = sections_of(database, model, options)
    opt.protect(output, database.name, config, *(section.path for section in sections))
    write_page(output, "Tuning report", database.name, sections)
    if json:
        return say_json({"output": str(output), "models": [section.name for section in sections]})
    return say(f"Wrote {output}: {len(sections)} model(s).")
