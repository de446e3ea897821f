"""Builds a segment as the options of `torch.compile` say, or finds that build in the cache.

On a CPU, a build takes its large packed weights as inputs, so all builds share one copy of each.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.base.files import PathLike
from tilewright.base.garbage import collecting_seldom
from tilewright.compiler import cache
from tilewright.compiler.assembly.assemble import Assembly
from tilewright.compiler.building import stored_knobs
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.reuse.records import Records
from tilewright.compiler.reuse.weights import cached_weights, packed_weights
from tilewright.compiler.tasks.extraction import Task
from tilewright.compiler.tasks.records import NoRecords
from tilewright.errors import TilewrightWarning
from tilewright.ir import IRModule
from tilewright.options.settings import Settings
from tilewright.runtime.model import Model, loaded
from tilewright.schedule.knobs import Knobs


class Build(NamedTuple):
    model: Model
    weights: list[np.ndarray]  # its last inputs
    in_place: dict[int, int]  # the input that each of some outputs may overwrite


class Request(NamedTuple):
    module: Callable[[], IRModule]
    key: str | None  # of that module, if its build may be cached
    target: str
    updates: Mapping[int, int]  # the input that each of some outputs replaces
    shares: bool  # whether its weights must have the layout that every kernel can read


@dataclass(frozen=True)
class Builder:
    db: PathLike | None
    budget: Mapping[str, Any]  # for `tune`
    threads: int | None
    math: str
    freeze: bool

    def build(self, request: Request) -> Build:
        threads = self.threads or torch.get_num_threads()
        settings = Settings.of(request.target, threads, self.math)
        module = functools.cache(lambda: replace(request.module(), shares_weights=request.shares))
        if self.budget:
            from tilewright.tuner.tune import tune  # slow to import

            tune(module(), db=self.db, **self.budget, **settings.options)

        compilation = functools.cache(lambda: Compilation(module(), settings))
        if request.key is None:
            return self._compiled(compilation(), request, None)
        key = cache.key_of(request.key, settings, request.updates, request.shares, bool(self.db))
        knobs = Records(self.db).knobs(key, lambda: compilation().tasks) if self.db else {}
        keys = key, cache.key_of(key, knobs)
        return _cached(*keys) or self._compiled(compilation(), request, keys)

    @collecting_seldom()
    def _compiled(
        self, compilation: Compilation, request: Request, keys: tuple[str, str] | None
    ) -> Build:
        compilation.warn_of_limits()
        is_on_cpu = compilation.settings.accelerator is None
        parts = compilation.fused, compilation.tasks, self._knobs(compilation), compilation.settings
        assembly = Assembly(*parts, portable=False, external=is_on_cpu)
        artifact, weights = assembly.artifact(), packed_weights(assembly.external, bool(keys))
        in_place = assembly.program.in_place(request.updates) if is_on_cpu else {}
        if keys:
            cache.store_build(*keys, artifact)
            cache.store(keys[1], ([(each.key, each.size) for each in assembly.external], in_place))
        ctypes.CDLL(None).malloc_trim(0)  # or the packing threads' heaps would keep their copies
        return Build(loaded(Model(artifact)), weights, in_place)

    def _knobs(self, compilation: Compilation) -> dict[Task, Knobs]:
        try:
            return stored_knobs(compilation, self.db)
        except NoRecords as error:  # one piece of a model that graph breaks have cut up
            message = f"{error} This graph gets default schedules."
            warnings.warn(message, TilewrightWarning, stacklevel=2)
            return {}


def _cached(model_key: str, build_key: str) -> Build | None:
    if (facts := cache.load(build_key)) and (artifact := cache.load_build(model_key, build_key)):
        external, in_place = facts
        if (weights := cached_weights(external)) is not None:
            return Build(loaded(Model(artifact)), weights, in_place)
    return None
