"""Builds a session's ONNX model for the sizes that it was tuned for, or else for wide ranges."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from tilewright.base.files import PathLike
from tilewright.base.progress import showing
from tilewright.compiler import cache
from tilewright.compiler.reuse.recipes import Build, cached_build, new_build
from tilewright.compiler.reuse.records import Records
from tilewright.compiler.reuse.signature import Shapes, Signature
from tilewright.options.settings import Settings
from tilewright.runtime.builds import Builds
from tilewright.runtime.model import Model
from tilewright.session.source import Source, registered_operators

_MOST_LOADED = 4  # builds, each of which has its own copy of the weights


class SessionBuilds:
    def __init__(
        self, source: Source, threads: int | None, db: PathLike | None, is_quiet: bool
    ) -> None:
        self.source, self._threads, self._is_quiet = source, threads, is_quiet
        self._records, self._loaded = Records(db), Builds[Build](_MOST_LOADED)
        self._tuned_sizes, self._tuned = self._last_tuned()

    def for_shapes(self, shapes: Shapes) -> Model:
        sizes = self._tuned_sizes if self._tuned and self._tuned.takes(shapes) else None
        make = partial(self._build, shapes, sizes)
        return self._loaded.get(sizes, make, lambda build: build.signature.takes(shapes)).model

    def _build(self, shapes: Shapes, sizes: Mapping[str, Any] | None) -> Build:
        source, settings = self.source, Settings.of(threads=self._threads)
        # ONNX's function bodies may use any standard operator, so all of those count.
        used = source.description.operators
        operators = [name for name in registered_operators() if name in used or "." not in name]
        asked = sizes, source.reads.cuts, source.reads.padding
        key = cache.key_of("builds", source.key(), settings, operators, *asked)
        if build := cached_build(key, shapes, self._records):
            source.release()
            return build
        title = source.path.name if source.path else "a model"
        with contextlib.nullcontext() if self._is_quiet else showing(title):
            return new_build(key, partial(source.imported, shapes, sizes), settings, self._records)

    def _last_tuned(self) -> tuple[Mapping[str, Any], Signature | None]:
        """Return the `shapes` and `dims` that this file, or a copy of it, was last tuned for.

        They come with the shapes that they take, or with None if they no longer fit the model.
        """
        source = self.source
        stateless = (entry for entry in self._records.models() if "state" not in entry.options)
        own = (e for e in stateless if e.path == str(source.path) or e.digest == source.digest)
        if (entry := next(own, None)) is None:
            return {}, None
        sizes = {name: entry.options.get(name, {}) for name in ("shapes", "dims")}
        key = cache.key_of("tuned", source.file_digest, sizes)
        return cache.memoized(key, lambda: (sizes, source.signature(sizes)))
