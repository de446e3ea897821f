"""Puts a model together from compiled kernels: the entry point, weights and the arena."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.backend import backends_for
from tilewright.backend.interface import DeviceMemory
from tilewright.base.extensions import flag_of
from tilewright.codegen import machine
from tilewright.codegen.arena import LiveRange, plan_arena, plan_slots, spans
from tilewright.codegen.entry import Callee, Entry, emit_shapes
from tilewright.codegen.instructions import Bind, Launch, Place, Tensor
from tilewright.codegen.kernel import aligned
from tilewright.codegen.linkage import FIRST_FREE_SLOT
from tilewright.codegen.support import support_module
from tilewright.codegen.text import Module
from tilewright.compiler import cache
from tilewright.compiler.assembly.ends import described_state, tensor_info
from tilewright.compiler.assembly.kernels import compile_kernels
from tilewright.compiler.assembly.program import Program
from tilewright.compiler.assembly.weights import ExternalWeight, Make, Weights, digest
from tilewright.compiler.sources import remember_source
from tilewright.compiler.tasks.extraction import NO_SUCH_DEVICE, Task
from tilewright.errors import TilewrightError
from tilewright.ir import Constant, IRModule, Symbol, TensorType, Var
from tilewright.ir import index as ix
from tilewright.ir.constants import DistinctConstants
from tilewright.ir.graph import device_of, tensor_type
from tilewright.ir.sizes import sample_points, typical
from tilewright.options.settings import Settings
from tilewright.runtime.artifact import (
    CHECKSUM_BLOCK,
    Artifact,
    KernelInfo,
    Manifest,
)
from tilewright.runtime.native import allocate
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.weights import Weight

_SMALLEST_EXTERNAL = 1 << 17  # bytes; smaller weights are not worth an input and a file each


class Assembly:
    def __init__(
        self,
        module: IRModule,
        tasks: Sequence[Task],
        knobs: Mapping[Task, Knobs],
        settings: Settings,
        transformed: dict[Hashable, np.ndarray] | None = None,
        beside: Sequence["Assembly"] = (),
        portable: bool = True,
        external: bool = False,
    ) -> None:
        """Assemblies that share the dict `transformed` compute each transformed weight once.

        `beside` has the model's assemblies for other CPUs, with which this one shares its weights.
        A `portable` assembly also runs, slowly, on a CPU that lacks its extensions.
        With `external`, the build lacks its large weights, and takes them as its last inputs.
        """
        self.code, backends = Module(settings.target), backends_for(settings)
        self._weights: dict[str, Weights] = (
            beside[0]._weights if beside else {device: Weights(device) for device in backends}
        )
        self._distinct: DistinctConstants = beside[0]._distinct if beside else DistinctConstants()
        suffix = f"_{len(beside)}" if beside else ""
        self._kernels, self._transformed = compile_kernels(tasks, knobs), transformed
        self._external: dict[Hashable, ExternalWeight] | None = {} if external else None
        kernels, run = self._kernels, Program(module, tasks, self._arguments)
        self.program, self.external = run, list((self._external or {}).values())
        run.inputs += [weight.var for weight in self.external]
        # A kernel that uses an extension is called by way of its portable form.
        extended = [task for task, kernel in kernels.items() if kernel.extension and portable]
        self._portable = compile_kernels(extended, knobs, portable=True)
        extensions = sorted({kernels[task].extension for task in extended})
        for extension in extensions:
            self.code.add(f"@{flag_of(extension)} = weak global i8 0")
        # Kernels write the model's outputs in place.
        given = enumerate([*run.inputs, *run.outputs, *run.caches])
        self._places = {tensor: Place("tensors", n) for n, tensor in given}
        self._places |= {x: self._places[cache] for x, cache in run.in_cache.items()}
        lives = spans(run.instructions, run.owners)
        used = {settings.target.device, *map(device_of, lives)}
        if absent := used - backends.keys():
            raise TilewrightError(NO_SUCH_DEVICE.format(*absent))
        plans = {device: self._plan(lives, device) for device in backends if device in used}
        self._places |= {
            x: self._places[owner] for x, owner in run.owners.items() if owner in lives
        }
        free, found = _symbols(run)
        ends = [tensor_type(tensor) for tensor in (*run.inputs, *run.outputs)]
        lengths, of_state = described_state(module, run)
        sizes = [*(dim for kind in ends for dim in kind.shape), *lengths]
        emit_shapes(self.code, free + found, sizes, suffix)
        errors = Entry(self.code, free + found, self._place, suffix).emit(
            run.instructions,
            {device: (backends[device].linkage, size) for device, (size, _) in plans.items()},
            [
                Callee(k.symbol, k.scratch, task.device)
                for task, k in (kernels | self._portable).items()
            ],
        )
        by_device: dict[str, Any] = {}
        for device, start in self._weight_starts().items():
            own = [kernel for task, kernel in kernels.items() if task.device == device]
            if device in plans:
                memory = DeviceMemory(start, *plans[device], run.ends_for(device))
                by_device |= backends[device].manifest_fields(own, memory)

        def info(task: Task) -> KernelInfo:
            figures = task.flops, kernels[task].traffic, task in knobs
            on_gpu = task.device != settings.target.device
            details = next(iter(task.nodes), ""), kernels[task].instruction, kernels[task].work
            return KernelInfo(task.name, task.signature, *figures, on_gpu, *details)

        if module.source:
            remember_source(module.source)
        outputs = ends[len(run.inputs) :]
        launches = [each for each in run.instructions if isinstance(each, Launch)]
        positions = {symbol: n for n, symbol in enumerate(free + found)}
        self.manifest = Manifest(
            source=module.source.path if module.source else None,
            arch=settings.target.arch,
            cpu=settings.target.cpu,
            features=list(settings.target.features),
            threads=settings.threads,
            leaves_threads_open=settings.leaves_threads_open,
            guards_remainders=True,
            math=settings.math,
            **free_dims(free),
            samples=[
                {s.dimension: n * s.step for s, n in at.items()} for at in sample_points(free)
            ],
            found=[symbol.low for symbol in found],
            inputs=[tensor_info(var.name, tensor_type(var)) for var in run.inputs],
            outputs=[tensor_info(*pair) for pair in zip(run.output_names, outputs, strict=True)],
            unforeseen=[n for n, t in enumerate(outputs) if set(ix.leaves(*t.shape)) - set(free)],
            weight_bytes=sum(weights.size for weights in self._weights.values()),
            kernels=list(map(info, kernels)),
            calls=[each.kernel for each in launches],
            call_sizes=[[positions[symbol] for symbol in each.symbols] for each in launches],
            errors=errors,
            extensions=extensions,
            suffix=suffix,
            **by_device,
            **of_state,
        )

    def artifact(self, *others: "Assembly") -> Artifact:
        """Return the build, which also holds the code of the `others` that were made beside it."""
        size = sum(weights.size for weights in self._weights.values())
        memory = allocate(aligned(size, CHECKSUM_BLOCK))
        for device, start in self._weight_starts().items():
            self._weights[device].write(memory[start:])
        rest = tuple(Artifact(other.manifest, other._objects(), memory) for other in others)
        return Artifact(self.manifest, self._objects(), memory, rest)

    def _objects(self) -> tuple[bytes, ...]:
        kernels = (kernel.code for kernel in (*self._kernels.values(), *self._portable.values()))
        return _object_code(self.code), *kernels, _object_code(support_module(self.code.target))

    def _weight_starts(self) -> dict[str, int]:
        starts = accumulate((weights.size for weights in self._weights.values()), initial=0)
        return dict(zip(self._weights, starts, strict=False))

    def _plan(self, lives: Mapping[Tensor, tuple[int, int]], device: str) -> tuple[int, int]:
        """Place the tensors of one device. Return the size of its arena, and its slots."""
        fixed: dict[Tensor, LiveRange] = {}
        varying: dict[Tensor, LiveRange] = {}
        for tensor, span in lives.items():
            is_own = device_of(tensor) == device and not isinstance(tensor, Constant)
            if is_own and tensor not in self._places:
                size = tensor_type(tensor).nbytes
                ranges = fixed if isinstance(size, int) else varying
                ranges[tensor] = LiveRange(typical(size), *span)
        (offsets, arena_bytes), (numbers, count) = plan_arena(fixed), plan_slots(varying)
        self._places |= {tensor: Place("arena", at, device) for tensor, at in offsets.items()}
        self._places |= {t: Place("slots", FIRST_FREE_SLOT + n, device) for t, n in numbers.items()}
        return arena_bytes, FIRST_FREE_SLOT + count

    def _place(self, tensor: Tensor, device: str = "cpu") -> Place:
        """Return where a tensor is stored. A constant is stored on each device that reads it."""
        if isinstance(tensor, Constant):
            first = self._distinct[tensor]
            return self._weights[device].place((None, first), first.data.nbytes, lambda: first.data)
        return self._places[tensor]

    def _arguments(self, task: Task, inputs: Sequence[Tensor]) -> list[Tensor | Place]:
        def argument(need: int | Weight) -> Tensor | Place:
            if isinstance(need, int):
                if not isinstance(given := inputs[need], Constant):
                    return given
                data = (first := self._distinct[given]).data
                return self._weight(task.device, None, [first], data.nbytes, lambda: data)
            sources = [
                self._distinct[c] for n in need.sources if isinstance(c := inputs[n], Constant)
            ]
            make = partial(_packed, need, sources, self._transformed)
            return self._weight(task.device, need.key, sources, need.nbytes, make)

        return list(map(argument, self._kernels[task].arguments))

    def _weight(
        self, device: str, recipe: Hashable, sources: Sequence[Constant], size: int, make: Make
    ) -> Var | Place:
        key = recipe, *sources
        if self._external is None or size < _SMALLEST_EXTERNAL:
            return self._weights[device].place(key, size, make)
        if key not in self._external:
            var = Var(f"weight.{len(self._external)}", TensorType((size,), "uint8"))
            contents = cache.key_of(recipe, size, [digest(each.data) for each in sources])
            self._external[key] = ExternalWeight(var, contents, size, make)
        return self._external[key].var


def _object_code(module: Module) -> bytes:
    key = cache.key_of(module.target, str(module))
    return cache.memoized(key, partial(machine.object_code, module))


def _packed(
    weight: Weight, sources: list[Constant], transformed: dict[Hashable, np.ndarray] | None
) -> np.ndarray:
    compute = partial(weight.compute, [constant.data for constant in sources])
    if transformed is None or not weight.has_sums:
        return weight.layout.arrange(compute())
    if (key := (weight.key[0], *sources)) not in transformed:
        transformed[key] = compute()
    return weight.layout.arrange(transformed[key])


def _symbols(run: Program) -> tuple[list[Symbol], list[Symbol]]:
    """Return the sizes that are read off the inputs, and those that a run finds."""
    dims = [dim for var in (*run.inputs, *run.caches) for dim in tensor_type(var).shape]
    free = dict.fromkeys(run.free)
    found = {s.symbol: None for s in run.instructions if isinstance(s, Bind)}
    taken = (symbol for s in run.instructions if isinstance(s, Launch) for symbol in s.symbols)
    unreadable = [s for s in ix.leaves(*dims) if s not in free]
    unreadable += [s for s in ix.leaves(*taken) if s not in free and s not in found]
    if unreadable or len({symbol.name for symbol in free}) < len(free):
        raise TilewrightError(
            f"The free dimensions {unreadable or list(free)} cannot be read off the inputs. "
            "Give each a name of its own, and let it be a whole dimension of some input."
        )
    return list(free), [symbol for symbol in {**run.positions, **found} if symbol not in free]


def free_dims(free: Sequence[Symbol]) -> dict[str, Any]:
    """Return the range and any step of each free dimension, as a manifest has them."""
    return {
        "dims": {s.dimension: [s.low * s.step, s.high * s.step] for s in free},
        "steps": {s.dimension: s.step for s in free if s.step > 1},
    }
