"""Imports a model as the database remembers tuning it."""

import warnings
from pathlib import Path

from tilewright.config import Options
from tilewright.database.store import Database
from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.frontend.loading import import_model
from tilewright.ir import IRModule


def recall(db: str, path: Path | None, options: Options) -> tuple[IRModule, Options]:
    """With no path, the database's only model, with the options it was last tuned for."""
    with Database(db) as database:
        known = {entry.path: entry for entry in database.models()}
    if path is None:
        if len(known) != 1:
            held = "".join(f"\n  {name}" for name in known)
            raise TilewrightError(
                f"The database {database.name} knows {len(known)} model files. "
                f"Name the one to build: build MODEL --from-db{held}"
            )
        (entry,) = known.values()
        path, options = Path(entry.path), Options(**entry.options).updated(options)
    module = import_model(path, options)
    source = module.source
    if source and source.path in known and known[source.path].digest != source.digest:
        warnings.warn(
            f"{path} has changed since it was tuned. Its records serve the kernels that are the "
            "same; run `tune` for the rest.",
            TilewrightWarning,
            stacklevel=2,
        )
    return module, options
