"""Prints results to stdout and everything else to stderr. A user's text is never markup."""

import json
from collections.abc import Iterable, Sequence

from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from tilewright.errors import escape_controls, one_line

out, err = Console(highlight=False), Console(stderr=True, highlight=False)


def plain(text: object, style: str = "") -> Text:
    """Return text in which neither markup nor a control character has any effect."""
    return Text(escape_controls(str(text)), style)


def say(text: object) -> None:
    out.print(plain(text), soft_wrap=True)


def tell(label: str, text: object, style: str = "bold") -> None:
    err.print(plain(f"{label}: ", style) + plain(text), soft_wrap=True)


def say_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table. A heading that starts with `>` marks a column of numbers."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        is_number, title = heading.startswith(">"), heading.lstrip(">")
        justify: JustifyMethod = "right" if is_number else "left"
        result.add_column(title, justify=justify, overflow="fold", no_wrap=is_number)
    for row in rows:
        result.add_row(*(plain(one_line(cell)) for cell in row))
    return result


def say_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None
) -> None:
    """Print a table. Without a `width`, lines that go to a file or a pipe are never folded."""
    console = out if out.is_terminal and not width else Console(width=width or 10_000)
    console.print(table(headings, rows))
