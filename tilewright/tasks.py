"""The distinct kernels of an optimised model. Each is one task for the tuner."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.errors import TilewrightError, listed, nearest
from tilewright.ir import IRModule, PrimFunc, structural_hash
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Block, Call, While, is_on_gpu
from tilewright.ir.traverse import blocks
from tilewright.ir.types import TensorType
from tilewright.schedule.knobs import typical
from tilewright.schedule.rules import Rule, rule_for
from tilewright.schedule.traits import Traits, traits_of
from tilewright.settings import Settings

_LONGEST_SIZE = 40  # in letters; a size that comes from data can fill many lines


@dataclass(eq=False)
class Task:
    name: str
    key: str  # the structural hash, which records are stored under
    func: PrimFunc
    rule: Rule
    on_gpu: bool = False
    calls: int = 0
    nodes: list[str] = field(default_factory=list)  # the model's nodes that it computes

    @property
    def flops(self) -> int:
        return typical(self.func.flops)

    @property
    def constant_bytes(self) -> int:
        constants = (buffer for buffer in self.func.inputs if buffer.constant)
        return sum(typical(TensorType(b.shape, b.dtype).nbytes) for b in constants)

    def own(self, settings: Settings) -> Settings:
        """Those of its device."""
        return settings.of_device(self.on_gpu)

    @cached_property
    def traits(self) -> Traits:
        return traits_of(self.func, self.rule.name)

    @property
    def signature(self) -> str:
        """The shapes of the largest inputs and of the output."""

        def shown(shape: ix.Shape) -> str:
            sizes = (size if len(size) <= _LONGEST_SIZE else "?" for size in map(str, shape))
            return "x".join(sizes) or "scalar"

        inputs = sorted(self.func.inputs, key=lambda b: -typical(ix.product(b.shape)))[:2]
        kept = (shown(b.shape) for b in self.func.inputs if b in inputs)
        return f"{', '.join(kept)} -> {shown(self.func.outputs[0].shape)}"


def _counted(block: Block, times: int = 1) -> Iterator[tuple[Binding, int]]:
    """Each binding, with how often a typical run comes to it."""
    for binding in block.bindings:
        turns = max(typical(binding.node.trips), 1) if isinstance(binding.node, While) else 1
        for inner in blocks(binding.node):
            yield from _counted(inner, times * turns)
        yield binding, times


def extract_tasks(module: IRModule) -> list[Task]:
    """In the order of their first call. A kernel that runs on two devices is two tasks."""
    tasks: dict[tuple[str, bool], Task] = {}
    keys: dict[PrimFunc, str] = {}
    names: set[str] = set()
    for binding, times in _counted(module.main.body):
        if (func := module.kernel(binding.node)) and isinstance(binding.node, Call):
            key = keys[func] = keys.get(func) or structural_hash(func)
            if (key, on_gpu := is_on_gpu(binding.var)) not in tasks:
                name = binding.node.attrs["func"].name
                names.add(
                    name := f"{name}_{'cuda' if on_gpu else 'cpu'}" if name in names else name
                )
                tasks[key, on_gpu] = Task(name, key, func, rule_for(func, on_gpu), on_gpu)
            tasks[key, on_gpu].calls += times
            tasks[key, on_gpu].nodes += binding.origin
    return list(tasks.values())


def by_device(tasks: Sequence[Task], settings: Settings) -> dict[Settings, list[Task]]:
    groups: dict[Settings, list[Task]] = {}
    for task in tasks:
        groups.setdefault(task.own(settings), []).append(task)
    return groups


def find_task(tasks: list[Task], name: str) -> Task:
    named = {task.name: task for task in tasks}
    if name not in named:
        raise TilewrightError(
            f"There is no task {name!r}.{nearest(name, named)} The tasks are: {listed(named)}."
        )
    return named[name]
