"""All that the commands print. Results go to stdout, the rest to stderr; users' text stays text."""

import json
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

out, err = Console(highlight=False), Console(stderr=True, highlight=False)


def plain(text: object, style: str = "") -> Text:
    """Text in which neither markup nor a control character has any effect."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return Text(re.sub(controls, lambda found: ascii(found[0])[1:-1], str(text)), style)


def say(text: object) -> None:
    out.print(plain(text), soft_wrap=True)


def tell(label: str, text: object, style: str = "bold") -> None:
    err.print(plain(f"{label}: ", style) + plain(text), soft_wrap=True)


def say_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with `>` is of a column of numbers."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        number = heading.startswith(">")
        result.add_column(
            heading.lstrip(">"),
            justify="right" if number else "left",
            overflow="fold",
            no_wrap=number,
        )
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Lines that go to a file or a pipe are never folded.
    console = out if out.is_terminal else Console(width=10_000)
    console.print(table(headings, rows))
