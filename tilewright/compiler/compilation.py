"""A compilation is a module, optimised once and cut into the tasks that every command uses."""

import copy
import functools
import logging
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from tilewright.backend import Backend, backends_for
from tilewright.base.garbage import collecting_seldom
from tilewright.base.progress import announce
from tilewright.base.version import VERSION
from tilewright.compiler.assembly.assemble import Assembly
from tilewright.compiler.tasks.extraction import Task, extract_tasks
from tilewright.errors import TilewrightError, TilewrightWarning, listed
from tilewright.ir import IRModule
from tilewright.ir.graph import Defaults
from tilewright.ir.matrix import needs_headroom
from tilewright.options.settings import Settings
from tilewright.runtime.model import Model
from tilewright.schedule.knobs import Knobs
from tilewright.transform.devices.placement import node_pins
from tilewright.transform.pipeline import optimize_kernels, optimize_operators
from tilewright.transform.quantization.attention import find_attentions
from tilewright.transform.quantization.headroom import state_headroom
from tilewright.transform.quantization.layers import Layer, Use, find_weight_layers
from tilewright.transform.quantization.narrow import (
    Edited,
    disturb_on_request,
    narrow,
    narrow_on_request,
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Precision:
    """Says which variant each layer gets. The others stay as the model has them."""

    variants: Mapping[Layer, str] = field(default_factory=dict)
    name: str | None = None  # of the precision that the user asked for
    budget: float | None = None  # the error that the user allows
    measure: str | None = None  # that errors are in; None for the user's own metric
    error: float | None = None  # as measured on the samples, with its margin

    @property
    def options(self) -> dict[str, object]:
        """Return the request as a config file would give it."""
        given = {"precision": self.name, "error": self.budget, "measure": self.measure}
        return {key: value for key, value in given.items() if value is not None}


class Compilation:
    @collecting_seldom()
    def __init__(self, module: IRModule, settings: Settings | None = None) -> None:
        self.module, self.settings, self.precision = module, settings or Settings.of(), Precision()
        self.backends = backends_for(self.settings)
        announce("running passes")
        self._operators = optimize_operators(module, self.settings)
        self._cut(narrow(self._operators, {}))
        on_cpu = None if self.settings.accelerator else self.fused
        self._layers = functools.cache(partial(_layers, self._operators, on_cpu))  # copies share it

    @collecting_seldom()
    def _cut(self, edited: Edited) -> None:
        pins = node_pins(self.module, self.settings)
        fused = optimize_kernels(edited.operators, pins, self.settings, self.preferred.obstacle)
        self._kernels = edited.after_fusion(fused)
        self._extract()

    def _extract(self) -> None:
        fused = state_headroom(self._kernels, self.preferred.settings.target)
        self.fused = replace(fused, shares_weights=self.module.shares_weights)
        self.tasks = extract_tasks(self.fused, self.backends, self.module.operators)

    @property
    def preferred(self) -> Backend:
        """Return the accelerator's back end, if there is one, and else the host's."""
        return next(reversed(self.backends.values()))

    @property
    def layers(self) -> list[Layer]:
        return self._layers()

    def narrowed(self, precision: Precision) -> Self:
        """Return this compilation with the variants of its layers that `precision` gives."""
        other = copy.copy(self)
        other.precision = precision
        if precision.variants != self.precision.variants:
            other._cut(narrow(self._operators, precision.variants))
        return other

    def probe(self, layers: Sequence[Layer], variant: str) -> Self:
        """Return this compilation with an extra first input, which picks the layer to narrow."""
        other = copy.copy(self)
        other._cut(narrow_on_request(self._operators, layers, variant))
        return other

    def disturbed(self, uses: Sequence[Use]) -> Self:
        """Return this compilation with an extra first input, which picks the use to disturb."""
        other = copy.copy(self)
        other._cut(disturb_on_request(self._operators, self.layers, uses))
        return other

    def strict(self) -> Self:
        """Return this compilation with no layer narrowed, and under strict math."""
        return self.narrowed(Precision()).retargeted(replace(self.settings, math="strict"))

    def retargeted(self, settings: Settings) -> Self:
        """Return the same kernels for other settings on the same kinds of device."""
        other = copy.copy(self)
        other.settings, other.backends = settings, backends_for(settings)
        other.tasks = [replace(task, backend=other.backends[task.device]) for task in self.tasks]
        if len({needs_headroom(each.preferred.settings.target) for each in (self, other)}) > 1:
            other._extract()
        return other

    def knobs_like(self, knobs: Mapping[Task, Knobs]) -> dict[Task, Knobs]:
        """Return the knobs of another compilation's tasks, for those that this one has too."""
        by_key = {(task.key, task.device): chosen for task, chosen in knobs.items()}
        return {t: by_key[t.key, t.device] for t in self.tasks if (t.key, t.device) in by_key}

    def attached(self) -> Self:
        """Return this compilation, bound to the local devices. Fail if they cannot run it."""
        targets = (backend.attach() for backend in self.backends.values())
        return self.retargeted(self.settings.with_targets(*targets))

    def explain_padding(self) -> None:
        """Say why padding is computed. That is a warning if the user has named its mask."""
        if note := self.fused.padding_note:
            _log.log(logging.WARNING if self.module.padding else logging.INFO, note)

    def warn_of_limits(self) -> None:
        """Warn of padding that is computed, and of what an accelerator leaves to the CPU."""
        self.explain_padding()
        if self.preferred.caveat:
            _log.warning(self.preferred.caveat)
        obstacles = ((task, self.preferred.obstacle(task.func)) for task in self.tasks)
        if stuck := [f"{task.name} ({why})" for task, why in obstacles if why]:
            message = f"These kernels have no GPU rule, and run on the CPU: {', '.join(stuck)}."
            warnings.warn(message, TilewrightWarning, stacklevel=3)

    @collecting_seldom()
    def build(
        self, knobs: Mapping[Task, Knobs], others: Sequence[Self] = (), portable: bool = True
    ) -> Model:
        """Return the model. Tasks that have knobs count as tuned, and the rest get defaults.

        The `others` are the same model for more CPUs, and the build then holds them all.
        A build that only this machine runs need not be `portable`, which saves compiling.
        """
        assemblies: list[Assembly] = []
        for each in (self, *others):
            assemblies.append(each._assembled(knobs, assemblies, portable))
        announce("packing weights")
        artifact = Assembly.artifact(*assemblies)
        if (defaults := self.module.defaults) is None:
            return Model(artifact)
        by_key = {(task.key, task.device): knobs[task] for task in self.tasks if task in knobs}
        return Model(artifact, build_variant=partial(_with_inputs, defaults, by_key, self.settings))

    def _assembled(
        self, knobs: Mapping[Task, Knobs], beside: Sequence[Assembly], portable: bool
    ) -> Assembly:
        assembly = Assembly(self.fused, self.tasks, knobs, self.settings, None, beside, portable)
        counts, source = Counter(self.precision.variants.values()), self.module.source
        facts: dict[str, Any] = {"precisions": dict(counts), "error": self.precision.error}
        facts |= {"measure": self.precision.measure}
        facts |= {"metadata": self.module.metadata, "version": VERSION}
        if source:
            facts["imported"] = {"digest": source.digest, **source.options}
        if self.module.defaults:
            facts["defaults"] = list(self.module.defaults.names)
        assembly.manifest = replace(assembly.manifest, **facts)
        return assembly


def _layers(operators: IRModule, fused: IRModule | None) -> list[Layer]:
    return [*find_weight_layers(operators), *(find_attentions(operators, fused) if fused else ())]


def _with_inputs(
    defaults: Defaults,
    by_key: Mapping[tuple[str, str], Knobs],
    settings: Settings,
    shapes: Mapping[str, Sequence[int]],
) -> Model:
    """Build a model that takes some defaults as inputs. Kernels that stay keep their knobs."""
    _log.info("Compiling the model again, with %s among its inputs.", listed(shapes))
    try:
        again = Compilation(replace(defaults.reimport(shapes), defaults=None), settings)
    except TilewrightError as error:
        raise TilewrightError(
            f"The default of {listed(shapes)} cannot be replaced. {error}"
        ) from error
    return again.build({task: by_key.get((task.key, task.device), {}) for task in again.tasks})
