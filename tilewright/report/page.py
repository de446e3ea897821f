"""Writes the report: one file with no script, which fetches nothing. All names are escaped."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer

from tilewright.database.nights import Outcome
from tilewright.files import PathLike, replacing
from tilewright.report import charts
from tilewright.report.portrait import Portrait
from tilewright.units import format_duration, format_ms

# They could hide or reorder the text around them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Section:
    """One model, built one way."""

    name: str
    path: str
    options: Mapping[str, Any] = field(default_factory=dict)
    nights: Sequence[Outcome] = ()  # the oldest first
    portrait: Portrait | None = None
    problem: str | None = None  # why it has no portrait

    @staticmethod
    def of(nights: Sequence[Outcome], portrait: Portrait | None = None) -> "Section":
        last = nights[-1]
        return Section(last.name, last.path, last.options, nights, portrait)

    @property
    def last(self) -> Outcome | None:
        return self.nights[-1] if self.nights else None

    @property
    def ms(self) -> float | None:
        """Of the build in place after the last night. With no nights, of the one profiled."""
        if self.last:
            return self.last.served_ms
        kernels = self.portrait.kernels if self.portrait else []
        return sum(kernel.time.ms for kernel in kernels if kernel.time) or None


def write_page(path: PathLike, title: str, database: str, sections: Sequence[Section]) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tilewright.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["charts"] = charts
    templates.filters |= {"ms": format_ms, "duration": format_duration, "coloured": _coloured}
    page = templates.get_template("page.html").render(
        title=title, database=database, sections=sections, now=datetime.now(UTC)
    )
    with replacing(path) as file:
        file.write(_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], page).encode())


def _coloured(loops: str) -> Markup:
    """Loops read much like Python. Pygments escapes what it is given."""
    return Markup(pygments.highlight(loops, PythonLexer(), HtmlFormatter(nowrap=True)))
