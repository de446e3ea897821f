"""Extracts the distinct kernels of an optimised model. Each is one task for the tuner."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.backend import Backend
from tilewright.backend.work import main_shapes
from tilewright.compiler.tasks.bands import bands_of
from tilewright.compiler.tasks.features import Features, features_of
from tilewright.compiler.tasks.names import kernel_name
from tilewright.database.records import Machine, TaskEntry
from tilewright.errors import TilewrightError, listed, nearest
from tilewright.ir import IRModule, PrimFunc
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Block, Call, While, device_of
from tilewright.ir.loops import LoopFunc
from tilewright.ir.printer import format_prim_func
from tilewright.ir.sizes import typical
from tilewright.ir.traverse import blocks
from tilewright.ir.types import TensorType
from tilewright.schedule.knobs import DEFAULTS, Chooser, Knobs, Space
from tilewright.schedule.plan import AnySchedule
from tilewright.schedule.rules import Rule

NO_SUCH_DEVICE = "A value is placed on {}, but the target is a CPU. Add --target cuda:sm_90."
_LONGEST_SIZE = 40  # in letters; a size that comes from data can fill many lines


@dataclass(eq=False)
class Task:
    name: str  # as users see it
    function: str  # the kernel's name in the fused module, which commands accept too
    key: str  # the structural hash, which records are stored under
    func: PrimFunc
    backend: Backend
    calls: int = 0
    nodes: list[str] = field(default_factory=list)  # the model's nodes that it computes
    is_primary: bool = True  # its band holds the primary likely size

    @property
    def flops(self) -> int:
        return typical(self.func.flops)

    @property
    def constant_bytes(self) -> int:
        constants = (buffer for buffer in self.func.inputs if buffer.constant)
        return sum(typical(TensorType(b.shape, b.dtype).nbytes) for b in constants)

    @property
    def device(self) -> str:
        return self.backend.settings.target.device

    @cached_property
    def rule(self) -> Rule:
        return self.backend.rule_for(self.func)

    @cached_property
    def features(self) -> Features:
        return features_of(self.func, self.rule.name)

    @property
    def record_key(self) -> tuple[str, Machine, int]:
        """Return the key, machine and rule version that its trials are stored under."""
        return self.key, self.backend.machine, self.rule.version

    @property
    def entry(self) -> TaskEntry:
        return TaskEntry(self.key, self.name, format_prim_func(self.func, self.name), self.features)

    def schedule(self, chooser: Chooser = DEFAULTS) -> tuple[AnySchedule, Space]:
        return self.backend.schedule(self.func, chooser)

    def replay(self, knobs: Knobs) -> tuple[AnySchedule, Space]:
        return self.backend.replay(self.func, knobs)

    def lower(self, knobs: Knobs) -> LoopFunc:
        return self.backend.lower(self.replay(knobs)[0])

    @property
    def signature(self) -> str:
        """Return the shapes of the largest inputs and of the output."""

        def shown(shape: ix.Shape) -> str:
            sizes = (size if len(size) <= _LONGEST_SIZE else "?" for size in map(str, shape))
            return "x".join(sizes) or "scalar"

        *inputs, output = map(shown, main_shapes(self.func))
        return f"{', '.join(inputs)} -> {output}"


def _counted(block: Block, times: int = 1) -> Iterator[tuple[Binding, int]]:
    """Yield each binding, with how often a typical run comes to it."""
    for binding in block.bindings:
        trips = max(typical(binding.node.trips), 1) if isinstance(binding.node, While) else 1
        for inner in blocks(binding.node):
            yield from _counted(inner, times * trips)
        yield binding, times


def extract_tasks(
    module: IRModule, backends: Mapping[str, Backend], operators: Mapping[str, str]
) -> list[Task]:
    """Return the tasks in the order of their first call, given the type of each imported node.

    A kernel that runs on two devices is two tasks.
    """
    tasks: dict[tuple[str, str], Task] = {}
    functions: set[str] = set()
    bands = bands_of(module)
    for binding, times in _counted(module.main.body):
        for band in bands[whole] if (whole := module.kernel(binding.node)) else ():
            assert isinstance(binding.node, Call)
            func, key = band.func, band.key
            if (device := device_of(binding.var)) not in backends:
                raise TilewrightError(NO_SUCH_DEVICE.format(device))
            if (key, device) not in tasks:
                function = binding.node.attrs["func"].name
                types = [operators[node] for node in binding.origin if node in operators]
                name = kernel_name(func, function, types)
                if band.suffix:
                    name, function = f"{name}.{band.suffix}", f"{function}_{band.suffix}"
                if function in functions:
                    function = f"{function}_{device}"
                functions.add(function)
                tasks[key, device] = Task(name, function, key, func, backends[device])
                tasks[key, device].is_primary = band.is_primary
            tasks[key, device].calls += times
            tasks[key, device].nodes += binding.origin
    _number_duplicates(list(tasks.values()))
    return list(tasks.values())


def _number_duplicates(tasks: Sequence[Task]) -> None:
    """Give numbers to tasks that have the name of another task, or of another task's function."""
    counts, numbers = Counter(n for t in tasks for n in {t.name, t.function}), Counter[str]()
    for task in (task for task in tasks if counts[task.name] > 1):
        numbers[task.name] += 1
        task.name = f"{task.name}.{numbers[task.name]}"


def find_task(tasks: Sequence[Task], name: str) -> Task:
    for task in (task for task in tasks if name in (task.name, task.function)):
        return task
    names = [task.name for task in tasks]
    raise TilewrightError(
        f"There is no task {name!r}.{nearest(name, names)} The tasks are: {listed(names)}."
    )
