"""Writes the report: one file with no script, which fetches nothing. All names are escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer

from tilewright.base.files import PathLike, replacing
from tilewright.base.units import format_duration, format_error, format_ms
from tilewright.database.nights import Outcome
from tilewright.errors import escape_controls
from tilewright.report import charts
from tilewright.report.profile import Profile


@dataclass(frozen=True)
class Section:
    """Describes one model, built one way."""

    name: str
    path: str
    options: Mapping[str, Any] = field(default_factory=dict)
    nights: Sequence[Outcome] = ()  # the oldest first
    profile: Profile | None = None
    problem: str | None = None  # why it has no profile

    @staticmethod
    def of(nights: Sequence[Outcome], profile: Profile | None = None) -> "Section":
        last = nights[-1]
        return Section(last.name, last.path, last.options, nights, profile)

    @property
    def last(self) -> Outcome | None:
        return self.nights[-1] if self.nights else None

    @property
    def ms(self) -> float | None:
        """Return the time of the published build or, without any nights, of the profiled one."""
        if self.last:
            return self.last.served_ms
        kernels = self.profile.kernels if self.profile else []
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
    templates.filters["error"] = format_error
    page = templates.get_template("page.html").render(
        title=title, database=database, sections=sections, now=datetime.now(UTC)
    )
    with replacing(path) as file:
        file.write(escape_controls(page).encode())


def _coloured(loops: str) -> Markup:
    """Highlight loops as Python, which they resemble. Pygments escapes what it is given."""
    return Markup(pygments.highlight(loops, PythonLexer(), HtmlFormatter(nowrap=True)))
