"""Refuses, with a clear error, what this operating system or installation cannot do."""

import contextlib
import sys
from collections.abc import Iterator

from tilewright.errors import TilewrightError

_SYSTEMS = {"darwin": "macOS", "win32": "Windows"}


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        raise TilewrightError(
            f"Tilewright needs Linux, and this is {_SYSTEMS.get(sys.platform, sys.platform)}. "
            "Run it in a Linux container, a virtual machine or WSL."
        )


@contextlib.contextmanager
def needing_the_compiler(what: str) -> Iterator[None]:
    """Explain an import in the block that fails because only `tilewright-runtime` is installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise TilewrightError(
            f"{what} needs the whole of Tilewright ({error}). Install it: pip install tilewright"
        ) from error
