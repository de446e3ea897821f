"""Finds a build of an ONNX model for some shapes: in memory, in the cache, or by compiling."""

import contextlib
import datetime
import hashlib
import io
import os
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tilewright.base.files import PathLike, default_database, reading
from tilewright.base.target import host
from tilewright.compiler import cache
from tilewright.errors import TilewrightError
from tilewright.runtime.artifact import read_manifest
from tilewright.runtime.model import Model, load, manifest_of
from tilewright.session.description import Description, Shapes, Signature

if TYPE_CHECKING:
    from tilewright.frontend.onnx.reader import ModelFile

_MOST_LOADED = 4  # builds, each of which has its own copy of the weights
_locks: dict[int, threading.Lock] = {}  # by process, so that a fork cannot strand one


class Builds:
    def __init__(self, model: Path | bytes, threads: int, db: PathLike | None) -> None:
        self._threads, self._db = threads, _database(db)
        self._path = model if isinstance(model, Path) else None
        # The file stays open, so it may be deleted or replaced before its model is compiled.
        with reading(self._path or "the model", "Check the path of the model"):
            self._file: BinaryIO = (
                model.open("rb") if isinstance(model, Path) else io.BytesIO(model)
            )
            weakref.finalize(self, self._file.close)
            self._digest = hashlib.file_digest(self._file, "sha256").digest()
        key = cache.key_of("session", self._digest, self._db, _stamp(self._db))
        self.description: Description = cache.load(key) or self._described(key)
        folder = self._path.parent if self._path else Path()
        weights = [_stamp(str(folder / name)) for name in self.description.external_files]
        self._key = cache.key_of(key, weights, host(), threads)
        self._loaded: list[tuple[Signature, Model]] = []

    def for_shapes(self, shapes: Shapes) -> Model:
        """Return a build. While one thread compiles, others go on with the earlier builds."""
        if model := self._in_memory(shapes):
            return model
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if (model := self._in_memory(shapes)) is None:
                model = self._from_cache(shapes) or self._compiled(shapes)
                signature = Signature.of(manifest_of(model))
                self._loaded = [(signature, model), *self._loaded][:_MOST_LOADED]
        return model

    def _serves(self, signature: Signature, shapes: Shapes) -> bool:
        tuned = self.description.tuned
        return signature == tuned if tuned and tuned.takes(shapes) else signature.takes(shapes)

    def _in_memory(self, shapes: Shapes) -> Model | None:
        return next((model for own, model in self._loaded if self._serves(own, shapes)), None)

    def _from_cache(self, shapes: Shapes) -> Model | None:
        for path in cache.builds(self._key):
            with contextlib.suppress(TilewrightError, OSError):  # it is damaged, or has just gone
                if self._serves(Signature.of(read_manifest(path)), shapes):
                    model = load(path, threads=self._threads)
                    with contextlib.suppress(OSError):
                        path.touch()  # the least recently used go first
                    return model
        return None

    def _described(self, key: str) -> Description:
        from tilewright.session.compiling import describe

        cache.store(key, description := describe(self._parsed(), self._db))
        return description

    def _compiled(self, shapes: Shapes) -> Model:
        from tilewright.session.compiling import compile_for

        model = compile_for(self._parsed(), shapes, self._threads, self._db)
        name = cache.key_of(Signature.of(manifest := manifest_of(model)))
        cache.store_build(self._key, name, manifest.weight_bytes, model.save)
        return model

    def _parsed(self) -> "ModelFile":
        from tilewright.frontend.onnx.reader import ModelFile

        self._file.seek(0)
        if hashlib.sha256(data := self._file.read()).digest() != self._digest:
            raise TilewrightError(f"{self._path} has been overwritten. Open a new session on it.")
        return ModelFile(self._path or data, data)


def _database(given: PathLike | None) -> str | None:
    """Return the database that was named, or else the default one if that exists."""
    name = os.fspath(given or default_database())
    if "://" in name:
        return name
    path = Path(name).expanduser().absolute()
    return str(path) if given or path.is_file() else None


def _stamp(name: str | None) -> object:
    """Return what changes when a file does. A server's database is taken to change daily."""
    if name is None or "://" in name:
        return name and datetime.datetime.now(datetime.UTC).date()
    files = (path for path in map(Path, (name, f"{name}-wal")) if path.is_file())
    statuses = (path.stat() for path in files)
    return [(status.st_size, status.st_mtime_ns) for status in statuses if status.st_size]
