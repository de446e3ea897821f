"""Defines the entry points, which turn errors into messages and exit statuses."""

import logging
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tilewright.base.version import VERSION
from tilewright.cli import (
    db,
    info,
    nightly_and_report,
    run_and_bench,
    tasks_and_show,
    tune_and_build,
)
from tilewright.cli.terminal import say, tell
from tilewright.errors import TilewrightError, TilewrightWarning

FAILED, INTERRUPTED = 1, 130


def _app(*commands: Callable[..., None], **settings: Any) -> typer.Typer:
    app = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings
    )
    for command in commands:
        app.command(command.__name__.rstrip("_"))(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"tilewright {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """An auto-tuning kernel compiler. Start with `tune MODEL`, then `build --from-db`."""


def main() -> None:
    commands = (
        *(tune_and_build.tune, tune_and_build.build),
        *(run_and_bench.run, run_and_bench.bench),
        *(tasks_and_show.tasks, tasks_and_show.show, info.info),
        *(nightly_and_report.report, nightly_and_report.nightly),
    )
    app = _app(*commands, callback=_root, no_args_is_help=True)
    db_app = _app(db.stats, db.export, db.import_, db.merge, db.prune, no_args_is_help=True)
    app.add_typer(db_app, name="db", help="Look after a database.")
    _launch(app)


def tune_main() -> None:
    _launch(_app(tune_and_build.tune))


def build_main() -> None:
    _launch(_app(tune_and_build.build))


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell("note", record.getMessage())


def _launch(app: typer.Typer) -> None:
    log = logging.getLogger("tilewright")
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)
    warnings.simplefilter("always", TilewrightWarning)
    warnings.showwarning = lambda message, *_, **__: tell("warning", message, "bold yellow")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        app()
    except (TilewrightError, MemoryError) as error:
        tell("error", str(error) or "Out of memory. Use smaller shapes.", "bold red")
        sys.exit(FAILED)
    except SystemExit as ending:  # Typer has turned the interrupt into its status
        if ending.code == INTERRUPTED:
            tell("interrupted", "Everything measured so far is kept.")
        raise
