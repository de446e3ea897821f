"""The one exception that bad input can cause, and the warning that goes with it."""

import difflib
from collections.abc import Iterable


class TilewrightError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""


class DeviceFault(TilewrightError):
    """A GPU's driver reported an error. After most, the process cannot use the GPU again."""


class TilewrightWarning(UserWarning):
    """The work was done, but not quite as asked."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to a mistyped one, if any is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
