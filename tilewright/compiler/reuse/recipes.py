"""Loads a model's build for some shapes from the cache, or else compiles and stores it.

A build is keyed by the contents of all that it was made from. Which registered operators and which
records those are shows only once the model is imported, so the cache keeps a recipe of each import.
"""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from tilewright.base.progress import announce
from tilewright.compiler import cache
from tilewright.compiler.reuse.records import Records
from tilewright.compiler.reuse.signature import Shapes, Signature
from tilewright.options.settings import Settings
from tilewright.runtime.model import Model, artifact_of, loaded

if TYPE_CHECKING:
    from tilewright.compiler.tasks.extraction import Task
    from tilewright.ir import IRModule

_MOST_RECIPES = 256  # of one model, which may need a build for each size


class Build(NamedTuple):
    signature: Signature
    model: Model


class _Evicted(Exception):
    """The cache no longer has a recipe's tasks."""


@dataclass(frozen=True)
class _Recipe:
    """Records the result of one import of a model: its tasks, and the shapes that it takes."""

    key: str  # its tasks are stored under this
    signature: Signature
    traces: bytes | None  # of registered operators; pickled, as only they need the compiler

    def is_current(self) -> bool:
        """Return whether the registered operators still give the kernels that they gave then."""
        return not self.traces or all(trace.is_current() for trace in pickle.loads(self.traces))

    def tasks(self) -> Sequence["Task"]:
        tasks: Sequence[Task] | None = cache.load(self.key)
        if tasks is None:
            raise _Evicted
        return tasks


def cached_build(key: str, shapes: Shapes, records: Records) -> Build | None:
    """Return a build that takes these shapes, if `new_build` has stored one under this key."""
    for recipe in cache.load(key) or ():
        if recipe.signature.takes(shapes) and recipe.is_current():
            with contextlib.suppress(_Evicted):
                knobs = records.knobs(recipe.key, recipe.tasks)
                if artifact := cache.load_build(recipe.key, cache.key_of(knobs)):
                    return Build(recipe.signature, loaded(Model(artifact)))
    return None


def new_build(
    key: str, import_model: Callable[[], "IRModule"], settings: Settings, records: Records
) -> Build:
    """Import, compile and store a model. `key` must cover its contents and the settings."""
    announce("importing")
    from tilewright.compiler.compilation import Compilation
    from tilewright.frontend.custom import tracing

    with tracing() as traces:
        compilation = Compilation(module := import_model(), settings)
    compilation.explain_padding()
    tasks, signature = compilation.tasks, Signature.of(module.main.params)
    kernels = [task.key for task in tasks], [(trace.name, trace.kernel) for trace in traces]
    pickled = pickle.dumps(traces) if traces else None
    recipe = _Recipe(cache.key_of(key, signature, kernels), signature, pickled)
    knobs = records.knobs(recipe.key, lambda: tasks)
    by_task = {tasks[n]: chosen for n, chosen in knobs.items()}
    artifact = artifact_of(compilation.build(by_task, portable=False))  # the key has the CPU
    cache.store_build(recipe.key, cache.key_of(knobs), artifact)
    cache.store(recipe.key, [replace(task) for task in tasks])  # without what they have cached
    others = (other for other in cache.load(key) or () if other.key != recipe.key)
    cache.store(key, [recipe, *others][:_MOST_RECIPES])
    return Build(signature, loaded(Model(artifact)))
