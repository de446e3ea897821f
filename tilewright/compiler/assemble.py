"""Puts a model together from its scheduled kernels: code, packed weights and the arena's plan."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.codegen import machine
from tilewright.codegen.arena import Life, plan_arena
from tilewright.codegen.entry import Copy, KernelCall, Place, emit_entry
from tilewright.codegen.kernel import aligned, emit_kernel
from tilewright.codegen.pool import emit_pool
from tilewright.codegen.text import Module
from tilewright.compiler.program import Program, Step, Tensor, linearize
from tilewright.errors import TilewrightError
from tilewright.ir import Constant, IRModule, Symbol, TensorType
from tilewright.ir import index as ix
from tilewright.ir.expr import Load, children
from tilewright.ir.graph import tensor_type
from tilewright.ir.loops import LoopFunc
from tilewright.ir.types import itemsize
from tilewright.runtime.artifact import Artifact, KernelInfo, Manifest, TensorInfo
from tilewright.runtime.native import allocate
from tilewright.schedule.knobs import typical
from tilewright.schedule.lower import lower, parameters
from tilewright.schedule.plan import Schedule
from tilewright.schedule.weights import Weight, arguments
from tilewright.settings import Settings
from tilewright.tasks import Task


@dataclass(frozen=True)
class Scheduled:
    schedule: Schedule
    tuned: bool


class _Weights:
    """Gives each weight its offset at once, and its contents only when they are asked for."""

    def __init__(self) -> None:
        self._offsets: dict[Hashable, int] = {}
        self._makers: list[tuple[int, Callable[[], np.ndarray]]] = []
        self.size = 0

    def place(self, key: Hashable, size: int, make: Callable[[], np.ndarray]) -> Place:
        if key not in self._offsets:
            self._offsets[key] = self.size
            self._makers.append((self.size, make))
            self.size += aligned(size)
        return Place("weights", self._offsets[key])

    def contents(self) -> np.ndarray:
        memory = allocate(aligned(self.size, 4096))
        for offset, make in self._makers:
            data = make().ravel().view(np.uint8)
            memory[offset : offset + data.size] = data
        return memory


class Assembly:
    def __init__(
        self, module: IRModule, kernels: Mapping[Task, Scheduled], settings: Settings
    ) -> None:
        self.code = Module(settings.target)
        self._weights = _Weights()
        run = linearize(module, list(kernels))
        numbers = {task: n for n, task in enumerate(kernels)}
        needs = {task: arguments(kernel.schedule) for task, kernel in kernels.items()}
        lowered = [lower(kernel.schedule) for kernel in kernels.values()]
        scratch = [emit_kernel(self.code, func, f"kernel{n}") for n, func in enumerate(lowered)]
        arena_bytes = self._place_tensors(run)

        def call(step: Step) -> KernelCall:
            places = [self._argument(step, need) for need in needs[step.task]]
            places += map(self._place, step.outputs)
            return KernelCall(f"kernel{numbers[step.task]}", places, step.func.symbols)

        copies = []
        for n, tensor in enumerate(run.outputs, len(run.inputs)):
            if (source := self._place(tensor)) != Place("tensors", n):
                copies.append(Copy(source, Place("tensors", n), tensor_type(tensor).nbytes))
        symbols = _symbols(run)
        output_dims = [dim for tensor in run.outputs for dim in tensor_type(tensor).shape]
        emit_pool(self.code)
        emit_entry(self.code, symbols, list(map(call, run.steps)), copies, output_dims)

        def info(task: Task) -> KernelInfo:
            size = _traffic(task, kernels[task].schedule, lowered[numbers[task]])
            return KernelInfo(task.name, task.signature, task.flops, size, kernels[task].tuned)

        names = module.main.output_names or [f"output{n}" for n in range(len(run.outputs))]
        self._manifest = Manifest(
            source=module.source.path if module.source else None,
            arch=settings.target.arch,
            cpu=settings.target.cpu,
            features=list(settings.target.features),
            threads=settings.threads,
            math=settings.math,
            dims={symbol.name: [symbol.low, symbol.high] for symbol in symbols},
            inputs=[_described(var.name, tensor_type(var)) for var in run.inputs],
            outputs=[
                _described(n, tensor_type(t)) for n, t in zip(names, run.outputs, strict=True)
            ],
            weight_bytes=self._weights.size,
            arena_bytes=arena_bytes,
            scratch=[[each.shared, each.per_thread] for each in scratch],
            kernels=list(map(info, kernels)),
            calls=[numbers[step.task] for step in run.steps],
            checks={str(n): _checks(s) for n, s in enumerate(run.steps) if s.func.checks},
        )

    def artifact(self) -> Artifact:
        return Artifact(self._manifest, machine.object_code(self.code), self._weights.contents())

    def _place_tensors(self, run: Program) -> int:
        """Kernels write the model's outputs in place. The rest goes to the arena."""
        self._places: dict[Tensor, Place] = {}
        for n, tensor in enumerate([*run.inputs, *run.outputs]):
            if not isinstance(tensor, Constant):
                self._places.setdefault(tensor, Place("tensors", n))
        last = {tensor: n for n, step in enumerate(run.steps) for tensor in step.inputs}
        lives = {
            tensor: Life(ix.upper(tensor_type(tensor).nbytes), n, last.get(tensor, n))
            for n, step in enumerate(run.steps)
            for tensor in step.outputs
            if tensor not in self._places
        }
        offsets, size = plan_arena(lives)
        self._places.update((tensor, Place("arena", at)) for tensor, at in offsets.items())
        return size

    def _place(self, tensor: Tensor) -> Place:
        if isinstance(tensor, Constant):
            return self._weights.place(tensor, tensor.data.nbytes, lambda: tensor.data)
        return self._places[tensor]

    def _argument(self, step: Step, need: int | Weight) -> Place:
        if isinstance(need, int):
            return self._place(step.inputs[need])
        sources = [c for n in need.sources if isinstance(c := step.inputs[n], Constant)]
        make = partial(_packed, need, [constant.data for constant in sources])
        return self._weights.place((need, *sources), need.nbytes, make)


def _packed(weight: Weight, constants: list[np.ndarray]) -> np.ndarray:
    return weight.layout.arrange(weight.compute(constants))


def _traffic(task: Task, schedule: Schedule, loops: LoopFunc) -> int:
    """The bytes of a kernel's arguments. Of a table, a gather reads no more than it writes."""
    tables = {e.buffer for e in task.func.nodes if isinstance(e, Load) and children(e)}
    sizes = [typical(flat.shape[0]) * itemsize(flat.dtype) for flat in loops.params]
    pairs = zip(parameters(schedule), sizes, strict=True)
    return sum(min(size, sizes[-1]) if buffer in tables else size for buffer, size in pairs)


def _symbols(run: Program) -> tuple[Symbol, ...]:
    dims = [dim for var in run.inputs for dim in tensor_type(var).shape]
    symbols = tuple({dim: None for dim in dims if isinstance(dim, Symbol)})
    needed = ix.leaves(*(symbol for step in run.steps for symbol in step.func.symbols))
    unreadable = [d for d in (*dims, *needed) if not isinstance(d, int) and d not in symbols]
    if unreadable or len({symbol.name for symbol in symbols}) < len(symbols):
        raise TilewrightError(
            f"The free dimensions {unreadable or list(symbols)} cannot be read off the inputs. "
            "Give each a name of its own, and let it be a whole dimension of some input."
        )
    return symbols


def _described(name: str, kind: TensorType) -> TensorInfo:
    return TensorInfo(name, kind.dtype, [d if isinstance(d, int) else repr(d) for d in kind.shape])


def _checks(step: Step) -> str:
    extents = " or ".join(dict.fromkeys(str(check.extent) for check in step.func.checks))
    nodes = [name for name in step.origin if "gather" in name.lower()] or step.origin[:1]
    return f"for a dimension of {extents}, at {' or '.join(map(repr, nodes or [step.task.name]))}"
