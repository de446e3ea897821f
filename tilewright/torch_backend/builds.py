"""Builds a segment as the options of `torch.compile` say, or finds that build in the cache.

On a CPU, a build takes its large packed weights as inputs, so all builds share one copy of each.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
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
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Model, loaded
from tilewright.schedule.knobs import Knobs


class Build(NamedTuple):
    model: Model
    weights: list[np.ndarray]  # its last inputs
    in_place: dict[int, int]  # the input that each of some outputs may overwrite
    could_share: bool  # its weights have layouts of their own, and need not


class Request(NamedTuple):
    module: Callable[[], IRModule]
    key: str | None  # of that module, if its build may be cached
    is_current: Callable[[], bool]  # false once another thread has written to its weights
    target: str
    updates: Mapping[int, int]  # the input that each of some outputs replaces
    shares: bool  # whether its weights should have the layout that every kernel can read


_Parts = tuple[Artifact, list[np.ndarray], dict[int, int]]


@dataclass(frozen=True)
class Builder:
    db: PathLike | None
    budget: Mapping[str, Any]  # for `tune`
    threads: int | None
    math: str
    freeze: bool

    def build(self, request: Request) -> Build:
        settings = Settings.of(request.target, self.threads or torch.get_num_threads(), self.math)
        can_share = not (self.db or settings.accelerator)  # records choose their own layouts
        shares = can_share and request.shares
        module = functools.cache(lambda: replace(request.module(), shares_weights=shares))
        compilation = functools.cache(lambda: Compilation(module(), settings))
        if self.budget:
            from tilewright.tuner.tune import tune  # slow to import

            options: dict[str, Any] = {**self.budget, **settings.options, "target": request.target}
            tune(module(), db=self.db, **options)
        keys = None
        if request.key:
            key = cache.key_of(request.key, settings, request.updates, shares, bool(self.db))
            # A copy of a task lacks what it has cached.
            tasks = partial(cache.memoized, key, lambda: list(map(replace, compilation().tasks)))
            knobs = Records(self.db).knobs(key, tasks) if self.db else {}
            keys = key, cache.key_of(key, knobs)
        parts = _cached(*keys) if keys else None
        artifact, weights, in_place = parts or self._compiled(compilation(), request, keys)
        return Build(loaded(Model(artifact)), weights, in_place, can_share and not shares)

    @collecting_seldom()
    def _compiled(
        self, compilation: Compilation, request: Request, keys: tuple[str, str] | None
    ) -> _Parts:
        compilation.warn_of_limits()
        knobs, settings = self._knobs(compilation), compilation.settings
        is_on_cpu = settings.accelerator is None
        assembly = Assembly(
            compilation.fused,
            compilation.tasks,
            knobs,
            settings,
            portable=False,
            external=is_on_cpu,
        )
        artifact, (weights, fresh) = assembly.artifact(), packed_weights(assembly.external)
        ctypes.CDLL(None).malloc_trim(0)  # or the packing threads' heaps would keep their copies
        in_place = assembly.program.in_place(request.updates) if is_on_cpu else {}
        if keys and request.is_current():
            cache.store_weights(fresh)
            cache.store_build(*keys, artifact)
            cache.store(keys[1], ([(each.key, each.size) for each in assembly.external], in_place))
        return artifact, weights, in_place

    def _knobs(self, compilation: Compilation) -> dict[Task, Knobs]:
        try:
            return stored_knobs(compilation, self.db)
        except NoRecords as error:  # one piece of a model that graph breaks have cut up
            message = f"{error} This graph gets default schedules."
            warnings.warn(message, TilewrightWarning, stacklevel=2)
            return {}


def _cached(model_key: str, build_key: str) -> _Parts | None:
    if (facts := cache.load(build_key)) and (artifact := cache.load_build(model_key, build_key)):
        external, in_place = facts
        if (weights := cached_weights(external)) is not None:
            return artifact, weights, in_place
    return None
