"""Finds the file that a model was built from. A saved build holds only its name and its digest.

The cache remembers the folders, so they stay on the machine that made the build.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from tilewright.base.files import file_digest
from tilewright.compiler import cache
from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.ir.graph import Source
from tilewright.runtime.artifact import Manifest

_MOST_COPIES = 8  # of one model, whose paths are remembered


def remember_source(source: Source) -> None:
    if source.path not in (known := _remembered(source.digest)):
        cache.store(cache.lasting_key_of(source.digest), [source.path, *known][:_MOST_COPIES])


def find_source(
    manifest: Manifest, folders: Sequence[Path], imported_digest: Callable[[Path], str | None]
) -> Path:
    """Return a build's source file. Look at its remembered paths, and then in `folders`."""
    if manifest.source is None:
        raise TilewrightError(
            "This build names no model file to compare with. Build it again from one."
        )
    digest, named = (manifest.imported or {}).get("digest", ""), Path(manifest.source)
    # Formats 1 to 3 hold the whole path.
    known = [named] * named.is_absolute() + list(map(Path, _remembered(digest)))
    found = list(filter(Path.is_file, [*known, *(folder / named.name for folder in folders)]))
    for digest_of in file_digest, imported_digest:  # only the second covers external weights
        for path in found:
            with contextlib.suppress(TilewrightError):
                if not digest or digest_of(path) == digest:
                    return path
    for path in filter(Path.is_file, known):
        warnings.warn(f"{path} has changed since this build.", TilewrightWarning, stacklevel=2)
        return path
    raise TilewrightError(
        f"The model that this was built from, {named.name}, is neither beside the build nor in "
        "the current folder. Name it with --source."
    )


def _remembered(digest: str) -> list[str]:
    return cache.load(cache.lasting_key_of(digest)) or []
