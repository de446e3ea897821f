"""Finds a build of an ONNX model for some shapes: in memory, in the cache, or by compiling.

A cached build is keyed by the contents of all that it was made from. Which operators and records
those are shows only once the model is imported, so the cache also keeps a recipe of each import.
"""

import concurrent.futures.thread  # noqa: F401 (see `register_at_fork`)
import contextlib
import logging  # noqa: F401 (likewise)
import os
import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tilewright.base.files import PathLike
from tilewright.compiler import cache
from tilewright.options.settings import Settings
from tilewright.runtime.model import Model, artifact_of, loaded, manifest_of
from tilewright.session.description import Shapes, Signature, Tuned
from tilewright.session.records import Records
from tilewright.session.source import Source, registered_operators

if TYPE_CHECKING:
    from tilewright.compiler.tasks.extraction import Task

_MOST_LOADED = 4  # builds, each of which has its own copy of the weights
_MOST_RECIPES = 256  # of one model, which may need a build for each size

# A fork waits for a compilation, whose locks the child would never see released. The handlers that
# were registered last run first, so the modules whose locks a compilation needs are imported above.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


@dataclass(frozen=True)
class _Recipe:
    """Says what one import of a model came to."""

    key: str  # its tasks are stored under this
    signature: Signature
    traces: bytes | None  # of registered operators; pickled, as only they need the compiler

    def is_current(self) -> bool:
        return not self.traces or all(trace.is_current() for trace in pickle.loads(self.traces))

    def tasks(self) -> Sequence["Task"]:
        tasks: Sequence[Task] | None = cache.load(self.key)
        if tasks is None:
            raise _Evicted
        return tasks


class _Evicted(Exception):
    """The cache no longer has a recipe's tasks."""


class Builds:
    def __init__(self, source: Source, threads: int | None, db: PathLike | None) -> None:
        self._source, self._threads, self._records = source, threads, Records(db)
        self._tuned = self._last_tuned()
        self._loaded: list[tuple[Signature, Model]] = []

    def __getstate__(self) -> dict[str, Any]:
        """Leave the builds behind, since they are for this machine."""
        return vars(self) | {"_loaded": []}

    def for_shapes(self, shapes: Shapes) -> Model:
        """Return a build. While one thread compiles, others go on with the earlier builds."""
        if model := self._in_memory(shapes):
            return model
        with _compiling:
            if (model := self._in_memory(shapes)) is None:
                settings = Settings.of(threads=self._threads)
                key = cache.key_of("builds", self._source.key(), settings, self._own_operators())
                model = self._from_cache(key, shapes) or self._compiled(key, shapes, settings)
                signature = Signature.of(manifest_of(loaded(model)))
                self._loaded = [(signature, model), *self._loaded][:_MOST_LOADED]
        return model

    def _own_operators(self) -> list[str]:
        """Name the registered operators that count. ONNX's function bodies use standard ones."""
        used = self._source.description.operators
        return [name for name in registered_operators() if name in used or "." not in name]

    def _tuned_for(self, shapes: Shapes) -> Tuned | None:
        is_among = self._tuned and self._tuned.signature and self._tuned.signature.takes(shapes)
        return self._tuned if is_among else None

    def _serves(self, signature: Signature, shapes: Shapes) -> bool:
        tuned = self._tuned_for(shapes)
        return signature == tuned.signature if tuned else signature.takes(shapes)

    def _in_memory(self, shapes: Shapes) -> Model | None:
        return next((model for own, model in self._loaded if self._serves(own, shapes)), None)

    def _from_cache(self, key: str, shapes: Shapes) -> Model | None:
        for recipe in cache.load(key) or ():
            if self._serves(recipe.signature, shapes) and recipe.is_current():
                with contextlib.suppress(_Evicted):
                    knobs = self._records.knobs(recipe.key, recipe.tasks)
                    if artifact := cache.load_build(recipe.key, cache.key_of(knobs)):
                        return Model(artifact)
        return None

    def _compiled(self, key: str, shapes: Shapes, settings: Settings) -> Model:
        from tilewright.frontend.custom import tracing
        from tilewright.session.compiling import compilation_for, signature_of

        with tracing() as traces:
            file = self._source.parsed()
            compilation = compilation_for(file, shapes, self._tuned_for(shapes), settings)
        tasks, signature = compilation.tasks, signature_of(compilation.module.main.params)
        kernels = [task.key for task in tasks], [(trace.name, trace.kernel) for trace in traces]
        pickled = pickle.dumps(traces) if traces else None
        recipe = _Recipe(cache.key_of(key, signature, kernels), signature, pickled)
        knobs = self._records.knobs(recipe.key, lambda: tasks)
        if artifact := cache.load_build(recipe.key, cache.key_of(knobs)):
            model = Model(artifact)
        else:
            model = compilation.build({tasks[n]: chosen for n, chosen in knobs.items()})
            cache.store_build(recipe.key, cache.key_of(knobs), artifact_of(model))
        cache.store(recipe.key, [replace(task) for task in tasks])  # without what they have cached
        others = (other for other in cache.load(key) or () if other.key != recipe.key)
        cache.store(key, [recipe, *others][:_MOST_RECIPES])
        return model

    def _last_tuned(self) -> Tuned | None:
        """Return the sizes that this file, or a copy of it, was last tuned for."""
        source = self._source
        if not (known := [each for each in self._records.models() if "state" not in each.options]):
            return None

        def tuned() -> Tuned:
            from tilewright.session.compiling import tuned_as

            return tuned_as(source.parsed(), entry.options)

        def whole_digest() -> str:
            from tilewright.session.compiling import digest_with_weights

            return digest_with_weights(source.parsed())

        digest = source.file_digest
        if source.description.external:
            digest = cache.memoized(cache.key_of("digest", source.key()), whole_digest)
        for entry in known:
            if entry.path == str(source.path) or entry.digest == digest:
                sizes = entry.options.get("shapes"), entry.options.get("dims")
                return cache.memoized(cache.key_of("tuned", source.file_digest, sizes), tuned)
        return None
