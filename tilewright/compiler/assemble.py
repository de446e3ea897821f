"""Puts a model together from compiled kernels: the entry point, weights and the arena."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from functools import partial

import numpy as np

from tilewright.codegen import machine
from tilewright.codegen.arena import Life, plan_arena, plan_slots, spans
from tilewright.codegen.entry import FIRST_FREE_SLOT, QUEUE_SLOT, Callee, Entry, emit_shapes
from tilewright.codegen.instructions import Bind, Launch, Place, Tensor
from tilewright.codegen.kernel import aligned
from tilewright.codegen.support import support_code
from tilewright.codegen.text import Module
from tilewright.compiler.program import Program
from tilewright.compiler.single import Compiled
from tilewright.errors import TilewrightError
from tilewright.ir import Constant, IRModule, Symbol, TensorType, structural_hash
from tilewright.ir import index as ix
from tilewright.ir.graph import is_on_gpu, tensor_type
from tilewright.runtime.artifact import Artifact, GpuInfo, KernelInfo, Manifest, TensorInfo
from tilewright.runtime.native import allocate
from tilewright.schedule.knobs import sample_points, typical
from tilewright.schedule.weights import Weight
from tilewright.settings import Settings
from tilewright.tasks import Task


class _Weights:
    """Gives each weight its offset at once, and its contents only when they are asked for."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._offsets: dict[Hashable, int] = {}
        self._makers: list[tuple[int, Callable[[], np.ndarray]]] = []
        self.size = 0

    def place(self, key: Hashable, size: int, make: Callable[[], np.ndarray]) -> Place:
        if key not in self._offsets:
            self._offsets[key] = self.size
            self._makers.append((self.size, make))
            self.size += aligned(size)
        return Place("weights", self._offsets[key], self._on_gpu)

    def write(self, memory: np.ndarray) -> None:
        for offset, make in self._makers:
            data = make().ravel().view(np.uint8)
            memory[offset : offset + data.size] = data


class Assembly:
    def __init__(
        self,
        module: IRModule,
        kernels: Mapping[Task, Compiled],
        settings: Settings,
        tuned: Container[Task] = (),
        sums: dict[Hashable, np.ndarray] | None = None,
    ) -> None:
        """Builds of one module that share `sums` compute each transformed weight only once."""
        self.code = Module(settings.target)
        self._weights = {on_gpu: _Weights(on_gpu) for on_gpu in (False, True)}
        self._kernels, self._sums = kernels, sums
        run = Program(module, list(kernels), self._arguments)
        callees = [Callee(k.symbol, k.scratch, task.on_gpu) for task, k in kernels.items()]
        self._places = self._ends(run)
        lives = spans(run.instructions)
        devices = sorted({False, *map(is_on_gpu, lives)})
        plans = {on_gpu: self._plan(lives, on_gpu) for on_gpu in devices}
        arenas = {on_gpu: size for on_gpu, (size, _) in plans.items()}
        free, found = _symbols(run)
        ends = [tensor_type(tensor) for tensor in (*run.inputs, *run.outputs)]
        emit_shapes(self.code, free + found, [dim for kind in ends for dim in kind.shape])
        entry = Entry(self.code, free + found, self._place)
        errors = entry.emit(run.instructions, arenas, callees)
        gpu = None
        if True in plans:
            code = [kernel.ptx for kernel in kernels.values() if kernel.ptx]
            checks = any(task.on_gpu and task.func.checks for task in kernels)
            target, start = settings.of_device(True).target.cpu, self._weights[False].size
            gpu = GpuInfo(target, code, start, *plans[True], QUEUE_SLOT, checks)

        def info(task: Task) -> KernelInfo:
            traffic = kernels[task].traffic
            return KernelInfo(
                task.name, task.signature, task.flops, traffic, task in tuned, task.on_gpu
            )

        names = module.main.output_names or [f"output{n}" for n in range(len(run.outputs))]
        outputs = ends[len(run.inputs) :]
        self._manifest = Manifest(
            source=module.source.path if module.source else None,
            arch=settings.target.arch,
            cpu=settings.target.cpu,
            features=list(settings.target.features),
            threads=settings.threads,
            math=settings.math,
            dims={symbol.name: [symbol.low, symbol.high] for symbol in free},
            samples=[{s.name: n for s, n in point.items()} for point in sample_points(free)],
            found=[symbol.low for symbol in found],
            inputs=[_described(var.name, tensor_type(var)) for var in run.inputs],
            outputs=[_described(*pair) for pair in zip(names, outputs, strict=True)],
            unforeseen=[n for n, t in enumerate(outputs) if set(ix.leaves(*t.shape)) - set(free)],
            weight_bytes=sum(weights.size for weights in self._weights.values()),
            arena_bytes=arenas[False],
            slots=plans[False][1],
            kernels=list(map(info, kernels)),
            calls=[each.kernel for each in run.instructions if isinstance(each, Launch)],
            errors=errors,
            gpu=gpu,
        )

    def artifact(self) -> Artifact:
        kernels = (kernel.code for kernel in self._kernels.values())
        objects = machine.object_code(self.code), *kernels, support_code(self.code.target)
        memory = allocate(aligned(self._manifest.weight_bytes, 4096))
        self._weights[False].write(memory)
        self._weights[True].write(memory[self._weights[False].size :])
        return Artifact(self._manifest, objects, memory)

    def _ends(self, run: Program) -> dict[Tensor, Place]:
        """Kernels write the model's outputs in place."""
        return {t: Place("tensors", n) for n, t in enumerate([*run.inputs, *run.outputs])}

    def _plan(self, lives: Mapping[Tensor, tuple[int, int]], on_gpu: bool) -> tuple[int, int]:
        """Places the tensors of one device. Returns the size of its arena, and its slots."""
        fixed: dict[Tensor, Life] = {}
        varying: dict[Tensor, Life] = {}
        for tensor, span in lives.items():
            is_own = is_on_gpu(tensor) == on_gpu and not isinstance(tensor, Constant)
            if is_own and tensor not in self._places:
                size = tensor_type(tensor).nbytes
                (fixed if isinstance(size, int) else varying)[tensor] = Life(typical(size), *span)
        (offsets, arena_bytes), (numbers, count) = plan_arena(fixed), plan_slots(varying)
        self._places |= {tensor: Place("arena", at, on_gpu) for tensor, at in offsets.items()}
        self._places |= {t: Place("slots", FIRST_FREE_SLOT + n, on_gpu) for t, n in numbers.items()}
        return arena_bytes, FIRST_FREE_SLOT + count

    def _place(self, tensor: Tensor, on_gpu: bool = False) -> Place:
        """A constant is stored on each device that reads it."""
        if isinstance(tensor, Constant):
            return self._weights[on_gpu].place(tensor, tensor.data.nbytes, lambda: tensor.data)
        return self._places[tensor]

    def _arguments(self, task: Task, inputs: Sequence[Tensor]) -> list[Tensor | Place]:
        def argument(need: int | Weight) -> Tensor | Place:
            if isinstance(need, int):
                given = inputs[need]
                return self._place(given, task.on_gpu) if isinstance(given, Constant) else given
            sources = [c for n in need.sources if isinstance(c := inputs[n], Constant)]
            make = partial(_packed, need, sources, self._sums)
            return self._weights[task.on_gpu].place((need, *sources), need.nbytes, make)

        return list(map(argument, self._kernels[task].arguments))


def _packed(
    weight: Weight, sources: list[Constant], sums: dict[Hashable, np.ndarray] | None
) -> np.ndarray:
    compute = partial(weight.compute, [constant.data for constant in sources])
    if sums is None or not weight.has_sums:
        return weight.layout.arrange(compute())
    if (key := (structural_hash(weight.recipe), *sources)) not in sums:
        sums[key] = compute()
    return weight.layout.arrange(sums[key])


def _symbols(run: Program) -> tuple[list[Symbol], list[Symbol]]:
    """The sizes that are read off the inputs, and those that a run finds."""
    dims = [dim for var in run.inputs for dim in tensor_type(var).shape]
    free = {dim: None for dim in dims if isinstance(dim, Symbol)}
    found = {s.symbol: None for s in run.instructions if isinstance(s, Bind)}
    taken = (symbol for s in run.instructions if isinstance(s, Launch) for symbol in s.symbols)
    unreadable = [s for s in ix.leaves(*dims) if s not in free]
    unreadable += [s for s in ix.leaves(*taken) if s not in free and s not in found]
    if unreadable or len({symbol.name for symbol in free}) < len(free):
        raise TilewrightError(
            f"The free dimensions {unreadable or list(free)} cannot be read off the inputs. "
            "Give each a name of its own, and let it be a whole dimension of some input."
        )
    return list(free), [symbol for symbol in found if symbol not in free]


def _described(name: str, kind: TensorType) -> TensorInfo:
    return TensorInfo(name, kind.dtype, [d if isinstance(d, int) else repr(d) for d in kind.shape])
