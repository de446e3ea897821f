"""This module defines a back end. No code outside this package asks which kind it is using."""

import abc
import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from tilewright.backend.kernel import Kernel
from tilewright.backend.work import traffic_of, work_of
from tilewright.base.target import Target
from tilewright.codegen import machine
from tilewright.codegen.kernel import Scratch, emit_dispatch, emit_kernel
from tilewright.codegen.linkage import Linkage
from tilewright.codegen.text import Module
from tilewright.database.records import Machine
from tilewright.ir import PrimFunc, structural_hash
from tilewright.ir.loops import LoopFunc, instruction_of
from tilewright.ir.sizes import typical
from tilewright.options.settings import Settings
from tilewright.schedule.knobs import DEFAULTS, TIMED_AT, Chooser, Knobs, Space, replaying
from tilewright.schedule.plan import AnySchedule
from tilewright.schedule.rules import Rule, Structure, structure_of
from tilewright.schedule.weights import arguments


class DeviceMemory(NamedTuple):
    """A build lays out the memory of each device in this way."""

    weights_at: int  # where the device's weights begin among those of the build
    arena_bytes: int
    slots: int
    direct: list[int]  # the inputs and outputs that are only copied to or from the device


class Call(NamedTuple):
    """A call holds the arrays and the free sizes on which a kernel is run and timed."""

    arrays: Sequence[np.ndarray]  # the kernel's arguments
    outputs: Sequence[np.ndarray]  # what the outputs hold at first
    dims: Sequence[int]
    model_weight_bytes: int = 0  # decides whether the kernel finds its weights in the cache


class Runner(Protocol):
    """A runner is a compiled kernel with its arguments in the device's memory."""

    nbytes: int

    def write(self, position: int, array: np.ndarray) -> None:
        """Replace the contents of one argument."""

    def run(self) -> Sequence[np.ndarray] | None:
        """Return the outputs of one call, or None if the kernel reports a failure."""

    def time(self, repeats: int) -> float:
        """Return the seconds of one call, as the mean of `repeats` calls."""


@dataclass(frozen=True)
class Backend(abc.ABC):
    settings: Settings  # their target is this device

    rules: ClassVar[Mapping[Structure, Rule]]
    linkage: ClassVar[type[Linkage]]
    # Whether the host's clock can time a kernel inside a running model.
    is_synchronous: ClassVar[bool]
    caveat: ClassVar[str] = ""  # a warning that every compilation for this device gives

    # Rules

    def rule_for(self, func: PrimFunc) -> Rule:
        return self.rules[structure_of(func)].at(func)

    def obstacle(self, func: PrimFunc) -> str | None:
        """Return what keeps a kernel off this device, if anything does."""
        return None

    def schedule(self, func: PrimFunc, chooser: Chooser = DEFAULTS) -> tuple[AnySchedule, Space]:
        """Return the schedule that a chooser picks, and the choices that it was offered."""
        space = Space(self.settings, chooser)
        return self.rule_for(func).apply(func, space), space

    def replay(self, func: PrimFunc, knobs: Knobs) -> tuple[AnySchedule, Space]:
        """Return the schedule of stored knobs, planned for the sizes that they were timed at."""
        if TIMED_AT not in knobs:
            return self.schedule(func, replaying(knobs))
        func = copy.deepcopy(func)
        for symbol, sizes in zip(func.symbols, json.loads(str(knobs[TIMED_AT])), strict=True):
            symbol.likely = tuple(sizes)
        schedule, space = self.schedule(func, replaying(knobs))
        space.chosen[TIMED_AT] = knobs[TIMED_AT]
        return schedule, space

    # Code generation

    @abc.abstractmethod
    def lower(self, schedule: Any) -> LoopFunc:
        """Return the loops of a schedule that one of this back end's rules made."""

    @abc.abstractmethod
    def emit(self, loops: LoopFunc, symbol: str) -> tuple[list[Module], Scratch]:
        """Return a kernel's LLVM modules, the host's first, and the scratch memory it needs."""

    @abc.abstractmethod
    def manifest_fields(self, kernels: Sequence[Kernel], memory: DeviceMemory) -> dict[str, Any]:
        """Return what a build's manifest says of this device, given its kernels and memory."""

    def symbol(self, func: PrimFunc) -> str:
        """Return a kernel's symbol. It names the target, since a library may hold several."""
        target = self.settings.target
        return re.sub(r"\W", "_", f"{target.device}_{structural_hash(func)[:16]}_{target.name}")

    def compile(self, func: PrimFunc, knobs: Knobs) -> Kernel:
        schedule, symbol = self.replay(func, knobs)[0], self.symbol(func)
        loops = self.lower(schedule)
        (host, *device), scratch = self.emit(loops, symbol)
        code = machine.object_code(host), "".join(map(machine.assembly, device))
        traffic, may_fail = typical(traffic_of(schedule, loops)[0]), bool(func.checks)
        needs = str(instruction_of(loops.body) or ""), "".join(host.extensions)
        given, work = arguments(schedule), work_of(schedule, loops)
        return Kernel(*code, symbol, given, scratch, traffic, may_fail, *needs, work)

    def compile_portable(self, func: PrimFunc, knobs: Knobs) -> Kernel:
        """Compile a form with no CPU extension, and a function that picks it or the native form."""
        schedule, native = self.replay(func, knobs)[0], self.symbol(func)
        loops, target = self.lower(schedule), self.settings.target
        instruction = instruction_of(loops.body)
        module = Module(replace(target, extensions=()), self.settings.is_checked)
        assert instruction is not None
        scratch = emit_kernel(module, loops, portable := f"{native}_portable")
        extension = str(instruction.feature_of(target))
        emit_dispatch(module, either := f"{native}_either", native, portable, extension)
        return Kernel(machine.object_code(module), "", either, arguments(schedule), scratch)

    # Timing

    @abc.abstractmethod
    def attach(self) -> Target:
        """Return the target as this machine has it, or raise an error if it cannot run here."""

    @abc.abstractmethod
    def runner(self, kernel: Kernel, call: Call) -> Runner:
        """Copy the arrays of a call to the device, and return a runner of the kernel on them."""

    # Records

    @property
    @abc.abstractmethod
    def machine(self) -> Machine:
        """Return the machine that this back end's trials are recorded for."""

    @abc.abstractmethod
    def serving(self, machines: Sequence[Machine]) -> list[Machine]:
        """Return those of a database's machines whose records serve a build, the best first."""
