"""Holds an ONNX model and all its weights, as they were when a session was opened on them."""

import functools
import hashlib
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.base.weights import WeightFolder
from tilewright.compiler import cache
from tilewright.errors import TilewrightError
from tilewright.session.description import Description
from tilewright.session.options import WEIGHTS_FOLDER, Overrides
from tilewright.session.overrides import overrides_of
from tilewright.session.snapshot import Snapshot

if TYPE_CHECKING:
    from tilewright.frontend.onnx.reader import ModelFile

_MODEL = "the model"


class Source:
    """Its `key` covers the contents of the model and its weights, and not where they lay."""

    def __init__(self, model: Path | bytes, options: Any) -> None:
        self.path = model if isinstance(model, Path) else None
        self._model, self._weights = Snapshot({_MODEL: model}), Snapshot({})
        self._replaced: dict[str, np.ndarray] = {}
        # Which operators are registered decides whether the model is refused.
        key = cache.key_of("description", self.file_digest, _libraries(), registered_operators())
        declared = cache.memoized(key, self._described)
        overrides = overrides_of(options, declared)
        self.description = declared.with_sizes(overrides.size_of)
        self._weights = Snapshot(self._weight_files(overrides))
        self._replaced = {n: x for n, x in overrides.initializers.items() if n in declared.weights}
        if self._replaced:
            self.parsed()  # which refuses a replacement of the wrong type now

    @property
    def file_digest(self) -> str:
        return self._model.digests[_MODEL]

    def key(self) -> str:
        replaced = [
            (name, x.dtype.name, x.shape, hashlib.sha256(x.tobytes()).digest())
            for name, x in sorted(self._replaced.items())
        ]
        return cache.key_of(self.file_digest, self._weights.digests, replaced, _libraries())

    def parsed(self) -> "ModelFile":
        from tilewright.frontend.onnx.reader import ModelFile
        from tilewright.frontend.onnx.weights import replace_weights

        self._model, self._weights = self._model.checked(), self._weights.checked()
        data = self._model.contents(_MODEL)
        file = ModelFile(self.path or data, data, self._weights)
        replace_weights(file.proto, self._replaced)
        return file

    def _described(self) -> Description:
        from tilewright.session.compiling import describe

        return describe(self.parsed())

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
    # Whoever has registered one has imported this module, which a cached build does without.
    custom = sys.modules.get("tilewright.frontend.custom")
    return sorted(getattr(custom, "ONNX", ()))


@functools.cache
def _libraries() -> list[str]:
    """Return the versions of what defines some operators, and computes the constants."""
    # `importlib.metadata` would add a tenth to the time of a start from the cache.
    origin = getattr(find_spec("onnx"), "origin", None)
    installed = Path(origin).parents[1].glob("onnx*-info") if origin else ()
    names = (path.name for path in installed if path.name.startswith(("onnx-", "onnx_weekly-")))
    return [np.__version__, *sorted(names)]
