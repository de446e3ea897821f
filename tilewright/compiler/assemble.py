"""Puts a model together from compiled kernels: the entry point, weights and the arena."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from functools import partial

import numpy as np

from tilewright.codegen import machine
from tilewright.codegen.arena import Life, plan_arena, plan_slots, spans
from tilewright.codegen.entry import FIRST_FREE_SLOT, Callee, Entry, emit_shapes
from tilewright.codegen.instructions import Bind, Launch, Place, Tensor
from tilewright.codegen.kernel import aligned
from tilewright.codegen.support import support_code
from tilewright.codegen.text import Module
from tilewright.compiler.program import Program
from tilewright.compiler.single import Compiled
from tilewright.errors import TilewrightError
from tilewright.ir import Constant, IRModule, Symbol, TensorType
from tilewright.ir import index as ix
from tilewright.ir.graph import tensor_type
from tilewright.runtime.artifact import Artifact, KernelInfo, Manifest, TensorInfo
from tilewright.runtime.native import allocate
from tilewright.schedule.knobs import sample_points, typical
from tilewright.schedule.weights import Weight
from tilewright.settings import Settings
from tilewright.tasks import Task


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
        self,
        module: IRModule,
        kernels: Mapping[Task, Compiled],
        settings: Settings,
        tuned: Container[Task] = (),
    ) -> None:
        self.code = Module(settings.target)
        self._weights = _Weights()
        self._kernels = kernels
        run = Program(module, list(kernels), self._arguments)
        callees = [Callee(kernel.symbol, kernel.scratch) for kernel in kernels.values()]
        arena_bytes, slots = self._place_tensors(run)
        free, found = _symbols(run)
        ends = [tensor_type(tensor) for tensor in (*run.inputs, *run.outputs)]
        emit_shapes(self.code, free + found, [dim for kind in ends for dim in kind.shape])
        entry = Entry(self.code, free + found, self._place)
        errors = entry.emit(run.instructions, arena_bytes, callees)

        def info(task: Task) -> KernelInfo:
            traffic = kernels[task].traffic
            return KernelInfo(task.name, task.signature, task.flops, traffic, task in tuned)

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
            weight_bytes=self._weights.size,
            arena_bytes=arena_bytes,
            slots=slots,
            kernels=list(map(info, kernels)),
            calls=[each.kernel for each in run.instructions if isinstance(each, Launch)],
            errors=errors,
        )

    def artifact(self) -> Artifact:
        kernels = (kernel.code for kernel in self._kernels.values())
        objects = machine.object_code(self.code), *kernels, support_code(self.code.target)
        return Artifact(self._manifest, objects, self._weights.contents())

    def _place_tensors(self, run: Program) -> tuple[int, int]:
        """Kernels write the model's outputs in place. Returns the arena's size, and the slots."""
        ends = enumerate([*run.inputs, *run.outputs])
        self._places: dict[Tensor, Place] = {tensor: Place("tensors", n) for n, tensor in ends}
        fixed: dict[Tensor, Life] = {}
        varying: dict[Tensor, Life] = {}
        for tensor, span in spans(run.instructions).items():
            if tensor not in self._places and not isinstance(tensor, Constant):
                size = tensor_type(tensor).nbytes
                (fixed if isinstance(size, int) else varying)[tensor] = Life(typical(size), *span)
        (offsets, arena_bytes), (numbers, count) = plan_arena(fixed), plan_slots(varying)
        self._places |= {tensor: Place("arena", at) for tensor, at in offsets.items()}
        self._places |= {t: Place("slots", FIRST_FREE_SLOT + n) for t, n in numbers.items()}
        return arena_bytes, FIRST_FREE_SLOT + count

    def _place(self, tensor: Tensor) -> Place:
        if isinstance(tensor, Constant):
            return self._weights.place(tensor, tensor.data.nbytes, lambda: tensor.data)
        return self._places[tensor]

    def _arguments(self, task: Task, inputs: Sequence[Tensor]) -> list[Tensor | Place]:
        def packed(need: Weight) -> Place:
            sources = [c for n in need.sources if isinstance(c := inputs[n], Constant)]
            make = partial(_packed, need, [constant.data for constant in sources])
            return self._weights.place((need, *sources), need.nbytes, make)

        needs = self._kernels[task].arguments
        return [inputs[n] if isinstance(n, int) else packed(n) for n in needs]


def _packed(weight: Weight, constants: list[np.ndarray]) -> np.ndarray:
    return weight.layout.arrange(weight.compute(constants))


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
