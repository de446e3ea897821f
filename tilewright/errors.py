"""Defines the exceptions that bad input can cause, the warning, and parts of their messages."""

import difflib
import re
import shlex
from collections.abc import Iterable


class TilewrightError(Exception):
    """Reports a problem that the user can fix. The message names the cause and the remedy."""


class DeviceFault(TilewrightError):
    """A GPU's driver reported an error. Usually the process cannot use the GPU again."""


class TilewrightWarning(UserWarning):
    """The work was done, but not quite as asked."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name nearest to a mistyped one, if any is near."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def escape_controls(text: str) -> str:
    """Escape the characters that could hide or reorder the text around them."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def one_line(text: object) -> str:
    """Return a name or a path with its line breaks escaped."""
    return str(text).replace("\n", "\\n")


def shell_line(flags: Iterable[Iterable[str]]) -> str:
    """Return flags and their values as a line to paste into a shell."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        each = (c if c.isprintable() and c not in "\\'" else f"\\U{ord(c):08x}" for c in word)
        return f"$'{''.join(each)}'"

    return " ".join(quoted(word) for flag in flags for word in flag)


def listed(names: Iterable[str], most: int | None = None) -> str:
    """Return names in quotes. Beyond the `most` first ones, only their number is given."""
    shown = (every := list(map(repr, names)))[:most]
    return (", ".join(shown) or "none") + f" and {len(every) - len(shown)} more" * (shown != every)
