"""An optimised graph as a plain sequence of kernel calls over tensors."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.errors import TilewrightError
from tilewright.ir import IRModule, PrimFunc, TensorType, Var, structural_hash
from tilewright.ir.graph import Call, Intrinsic, Tuple, TupleGetItem, Value
from tilewright.ir.traverse import placed
from tilewright.tasks import Task

Tensor: TypeAlias = Value  # one that is no tuple, and no other's alias


@dataclass(frozen=True)
class Step:
    task: Task
    func: PrimFunc  # the task's, but over this call's own free dimensions
    inputs: list[Tensor]
    outputs: list[Tensor]
    origin: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    inputs: tuple[Var, ...]
    steps: list[Step]
    outputs: list[Tensor]


def linearize(module: IRModule, tasks: list[Task]) -> Program:
    by_key = {task.key: task for task in tasks}
    task_of = {task.func: task for task in tasks}
    aliases: dict[Value, Any] = {}  # a tensor, or a list for a tuple

    def tensors(value: Any) -> list[Tensor]:
        return [t for part in value for t in tensors(part)] if isinstance(value, list) else [value]

    def meant(value: Value) -> Any:
        return aliases.get(value, value)

    steps = []
    for binding, device in placed(module.main):
        var, node = binding.var, binding.node
        if device.kind not in (None, "cpu"):
            raise TilewrightError(f"A value is placed on {device}, but only CPUs can be built for.")
        match node:
            case Call(Intrinsic.CALL_TIR, args) if func := module.kernel(node):
                if len(func.outputs) > 1:
                    aliases[var] = [Var(b.name, TensorType(b.shape, b.dtype)) for b in func.outputs]
                if func not in task_of:
                    task_of[func] = by_key[structural_hash(func)]
                inputs = list(map(meant, args))
                steps.append(Step(task_of[func], func, inputs, tensors(meant(var)), binding.origin))
            case Call(Intrinsic.ON_DEVICE | Intrinsic.DEVICE_COPY, (value,)):
                aliases[var] = meant(value)
            case Tuple(fields):
                aliases[var] = list(map(meant, fields))
            case TupleGetItem(value, index):
                aliases[var] = meant(value)[index]
            case _:
                raise TilewrightError(
                    "Control flow and sizes that depend on data can be evaluated, but not built. "
                    "Build each branch or loop body as a model of its own."
                )
    return Program(module.main.params, steps, tensors(meant(module.main.body.result)))
