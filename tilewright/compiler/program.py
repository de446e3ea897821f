"""An optimised graph as a flat list of instructions over tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.codegen.instructions import (
    Bind,
    Copy,
    Instruction,
    Jump,
    Label,
    Launch,
    Place,
    Require,
    Tensor,
)
from tilewright.errors import TilewrightError
from tilewright.ir import IRModule, PrimFunc, Symbol, Var, structural_hash
from tilewright.ir import index as ix
from tilewright.ir.graph import (
    Binding,
    Block,
    Call,
    If,
    Intrinsic,
    Tuple,
    TupleGetItem,
    Value,
    While,
    is_on_gpu,
    tensor_type,
)
from tilewright.ir.traverse import device_map
from tilewright.ir.types import ANY_DEVICE, TupleType, Type, VirtualDevice
from tilewright.tasks import Task

# Given a task and the tensors of one call, what its scheduled kernel takes.
Arguments = Callable[[Task, Sequence[Tensor]], Sequence[Tensor | Place]]


class Program:
    def __init__(self, module: IRModule, tasks: Sequence[Task], arguments: Arguments) -> None:
        self._module, self._tasks, self._arguments = module, tasks, arguments
        self._numbers = {(task.key, task.on_gpu): n for n, task in enumerate(tasks)}
        self._keys = {task.func: task.key for task in tasks}
        self._aliases: dict[Value, Any] = {}  # a tensor, or a list for a tuple
        for device in set(device_map(module).values()):
            _require_support(device)
        self.instructions: list[Instruction] = []
        # The caller's arrays are in the host's memory, wherever the graph wants them.
        self.inputs = [_on_host(p) if is_on_gpu(p) else p for p in module.main.params]
        pairs = zip(self.inputs, module.main.params, strict=True)
        self.instructions += [Copy(given, param) for given, param in pairs if given is not param]
        self.outputs: list[Tensor] = []  # each its own, even where the graph's repeat
        written: set[Tensor] = set(self.inputs)
        for tensor in _tensors(self._block(module.main.body)):
            shared = tensor in written or not isinstance(tensor, Var) or is_on_gpu(tensor)
            self.outputs.append(self._copied(tensor, _on_host(tensor)) if shared else tensor)
            written.add(tensor)

    def _meant(self, value: Value) -> Any:
        return self._aliases.get(value, value)

    def _block(self, block: Block) -> Any:
        for binding in block.bindings:
            self._aliases[binding.var] = self._binding(binding)
        return self._meant(block.result)

    def _binding(self, binding: Binding) -> Any:
        match node := binding.node:
            case Call(Intrinsic.CALL_TIR, args) if func := self._module.kernel(node):
                return self._launch(func, list(map(self._meant, args)), binding)
            case Call(Intrinsic.BIND_DIM, (value,), {"symbol": symbol}):
                outside = f"The size {symbol.name!r} is outside {symbol.low}:{symbol.high}"
                error = _failure(node.attrs.get("problem") or outside, binding.origin)
                self.instructions.append(Bind(symbol, self._meant(value), error))
                return self._meant(value)
            case Call(Intrinsic.DEVICE_COPY, (value,)):
                return self._copied(self._meant(value), _fresh(binding.var.type))
            case Tuple(fields):
                return list(map(self._meant, fields))
            case TupleGetItem(value, index):
                return self._meant(value)[index]
            case If():
                return self._branch(node, binding.var.type)
        assert isinstance(node, While)
        return self._loop(node, binding)

    def _launch(self, func: PrimFunc, inputs: list[Tensor], binding: Binding) -> Any:
        key = self._keys[func] = self._keys.get(func) or structural_hash(func)
        number = self._numbers[key, is_on_gpu(binding.var)]
        result, error = _fresh(binding.var.type), None
        task, outputs = self._tasks[number], _tensors(result)
        if extents := dict.fromkeys(check.extent for check in func.checks):
            origin = binding.origin or (task.name,)
            nodes = [name for name in origin if "gather" in name.lower()] or origin[:1]
            error = (
                f"An index is out of range for a dimension of {' or '.join(map(str, extents))}, "
                f"at {' or '.join(map(repr, nodes))}. "
                "Check the indices, such as token ids, among the inputs."
            )
            # A kernel reads element 0 in the place of a bad index, and an empty tensor has none.
            wanted = ix.minimum(tensor_type(outputs[0]).nbytes, 1)
            self.instructions += [Require(n - wanted, error) for n in extents if ix.lower(n) < 1]
        args = self._arguments(task, inputs)
        self.instructions.append(Launch(number, args, outputs, func.symbols, error))
        return result

    def _copied(self, tensor: Tensor, copy: Tensor) -> Tensor:
        self.instructions.append(Copy(tensor, copy))
        return copy

    def _assign(self, targets: Any, sources: Any) -> None:
        """All at once: a source may be one of the targets."""
        old, new = _tensors(targets), _tensors(sources)
        pairs = [(a, b) for a, b in zip(old, new, strict=True) if a is not b]
        safe = [self._copied(b, _fresh(b.type)) if b in old else b for _, b in pairs]
        self.instructions += map(Copy, safe, (target for target, _ in pairs))

    def _branch(self, node: If, kind: Type) -> Any:
        result, otherwise, end = _fresh(kind), Label(), Label()
        self.instructions.append(Jump(otherwise, unless=self._meant(node.condition)))
        self._assign(result, self._block(node.then))
        self.instructions += Jump(end), otherwise
        self._assign(result, self._block(node.otherwise))
        self.instructions.append(end)
        return result

    def _loop(self, node: While, binding: Binding) -> Any:
        state, stacks = result = _fresh(binding.var.type)
        self._aliases[node.state] = state
        top, end = Label(), Label()
        count, *filled = counters = [Symbol("count", 0, 1 << 62) for _ in range(1 + len(stacks))]
        self._assign(state, self._meant(node.initial))
        self.instructions += [*(Bind(counter, 0) for counter in counters), top]
        test = self._block(node.condition)
        self.instructions.append(Jump(end, unless=test))
        following, rows = self._block(node.body)
        for row, stack, at in zip(rows, stacks, filled, strict=True):
            self.instructions += Copy(row, stack, at), Bind(at, at + tensor_type(row).nbytes)
        self._assign(state, following)
        self.instructions += Bind(count, count + 1), Jump(top), end
        if stacks and isinstance(node.trips, Symbol):
            too_long = _failure(f"A loop ran more than {node.trips.high} times", binding.origin)
            self.instructions.append(Bind(node.trips, count, too_long))
        uneven = _failure("What a loop gives on each turn must keep one shape", binding.origin)
        for stack, at in zip(stacks, filled, strict=True):
            gap = at - tensor_type(stack).nbytes
            self.instructions += Require(gap, uneven), Require(-gap, uneven)
        return result


def _require_support(device: VirtualDevice) -> None:
    if device.kind not in (None, "cpu", "cuda") or device.index or device.scope:
        raise TilewrightError(
            f"A value is placed on {device}. A build can use the global memory of cpu:0 and "
            "cuda:0. To choose another GPU, set CUDA_VISIBLE_DEVICES."
        )


def _on_host(tensor: Tensor) -> Var:
    name = tensor.name if isinstance(tensor, Var) else "copy"
    return Var(name, replace(tensor_type(tensor), device=ANY_DEVICE))


def _fresh(kind: Type) -> Any:
    return list(map(_fresh, kind.fields)) if isinstance(kind, TupleType) else Var("tensor", kind)


def _tensors(value: Any) -> list[Tensor]:
    return [t for part in value for t in _tensors(part)] if isinstance(value, list) else [value]


def _failure(problem: str, origin: Sequence[str]) -> str:
    return f"{problem}{f', at {origin[0]!r}' if origin else ''}. Check the values of the inputs."
