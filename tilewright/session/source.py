"""Holds an ONNX model and all its weights, as they were when a session was opened on them."""

import contextlib
import functools
import hashlib
import sys
import tempfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.base.weights import WeightFolder
from tilewright.compiler import cache
from tilewright.compiler.reuse.signature import Shapes, Signature
from tilewright.errors import TilewrightError
from tilewright.session.description import Description, Reads
from tilewright.session.options import WEIGHTS_FOLDER, Overrides
from tilewright.session.overrides import overrides_of
from tilewright.session.snapshot import Snapshot

if TYPE_CHECKING:
    from tilewright.frontend.onnx.reader import ModelFile
    from tilewright.ir import IRModule

_MODEL = "the model"


class Source:
    def __init__(self, model: Path | bytes, options: Any, reads: Reads) -> None:
        self.path = model if isinstance(model, Path) else None
        self._model, self._weights = Snapshot({_MODEL: model}), Snapshot({})
        self._replaced: dict[str, np.ndarray] = {}
        self._kept: ModelFile | None = None
        # Which operators are registered decides whether the model is refused.
        key = cache.key_of("description", self.file_digest, _libraries(), registered_operators())
        declared = cache.memoized(key, self._described)
        overrides = overrides_of(options, declared)
        self.reads = reads.for_inputs(declared.inputs)
        self.description = declared.with_sizes(overrides.size_of).as_read(self.reads)
        self._weights = Snapshot(self._weight_files(overrides))
        self._replaced = {n: x for n, x in overrides.initializers.items() if n in declared.weights}
        if self._replaced:
            self._parsed()  # which refuses a replacement of the wrong type now

    @property
    def file_digest(self) -> str:
        return self._model.digests[_MODEL]

    @functools.cached_property
    def digest(self) -> str:
        """Return the digest by which the database knows the model. It covers external weights."""

        def with_weights() -> str:
            from tilewright.session.reading import digest_with_weights

            return digest_with_weights(self._parsed())

        if not self.description.external:
            return self.file_digest
        return cache.memoized(cache.key_of("digest", self.key()), with_weights)

    def key(self) -> str:
        """Return a key of the contents of the model and its weights, whatever their paths."""
        replaced = [
            (name, x.dtype.name, x.shape, hashlib.sha256(x.tobytes()).digest())
            for name, x in sorted(self._replaced.items())
        ]
        return cache.key_of(self.file_digest, self._weights.digests, replaced, _libraries())

    def imported(self, shapes: Shapes, sizes: Mapping[str, Any] | None) -> "IRModule":
        from tilewright.frontend.reading import as_read
        from tilewright.session.reading import imported

        file = self._parsed()
        self.release()
        return as_read(imported(file, shapes, sizes), self.reads.cuts, self.reads.padding)

    def signature(self, sizes: Mapping[str, Any]) -> Signature | None:
        from tilewright.session.reading import signature

        return signature(self._parsed(), sizes)

    @contextlib.contextmanager
    def copied(self) -> Iterator[Path | bytes]:
        """Yield the model for another runtime: as bytes, or with external weights as a file."""
        from tilewright.session.reading import serialized

        file, locations = self._parsed(), list(self._weights.digests)
        self.release()
        if not locations:
            yield serialized(file, {})
            return
        # A location may name any path, so the copies are numbered.
        names = {location: str(n) for n, location in enumerate(locations)}
        with tempfile.TemporaryDirectory() as folder:
            for location, name in names.items():
                Path(folder, name).write_bytes(self._weights.contents(location))
            (path := Path(folder, "model.onnx")).write_bytes(serialized(file, names))
            yield path

    def release(self) -> None:
        """Free the parsed model, which is as large as its weights."""
        self._kept = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    def _parsed(self, checks: bool = True) -> "ModelFile":
        from tilewright.frontend.onnx.reader import ModelFile
        from tilewright.frontend.onnx.weights import replace_weights

        if (file := self._kept) is None:
            if checks:
                self._model, self._weights = self._model.checked(), self._weights.checked()
            data = self._model.contents(_MODEL)
            file = ModelFile(self.path or data, data, self._weights)
        replace_weights(file.proto, self._replaced)
        return file

    def _described(self) -> Description:
        from tilewright.session.reading import describe

        description = describe(file := self._parsed(checks=False))  # the snapshot was just taken
        # A model that is new to the cache will soon be imported, and is slow to parse again.
        self._kept = None if description.external else file
        return description

    def _weight_files(self, overrides: Overrides) -> dict[str, Path | bytes]:
        folder = WeightFolder.beside(self.path) if self.path else None
        folder = WeightFolder(Path(overrides.folder).absolute()) if overrides.folder else folder
        files: dict[str, Path | bytes] = {}
        for tensor, location in self.description.external:
            if tensor in overrides.initializers or location in files:
                continue
            if location in overrides.files:
                files[location] = overrides.files[location]
            elif folder:
                files[location] = folder.file(tensor, location)
            else:
                raise TilewrightError(
                    f"The weights of {tensor!r} are in an external file. Pass the model's path, "
                    f"or name their folder in the config entry {WEIGHTS_FOLDER!r}."
                )
        return files


def registered_operators() -> list[str]:
    # A warm start must not import this module. If it is not loaded, nothing was registered.
    custom = sys.modules.get("tilewright.frontend.custom")
    return sorted(getattr(custom, "ONNX", ()))


@functools.cache
def _libraries() -> list[str]:
    """Return the versions of NumPy, which folds constants, and `onnx`, which defines operators."""
    # `importlib.metadata` would add a tenth to the time of a start from the cache.
    origin = getattr(find_spec("onnx"), "origin", None)
    installed = Path(origin).parents[1].glob("onnx*-info") if origin else ()
    names = (path.name for path in installed if path.name.startswith(("onnx-", "onnx_weekly-")))
    return [np.__version__, *sorted(names)]
