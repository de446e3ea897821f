"""Turns an optimised graph into a flat list of instructions over tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.codegen.instructions import (
    Bind,
    Copy,
    Draw,
    Instruction,
    Jump,
    Label,
    Launch,
    Place,
    Require,
    Scatter,
    Tensor,
    touched,
)
from tilewright.compiler.assembly.sharing import overwritable, share_memory
from tilewright.compiler.tasks.bands import bands_of
from tilewright.compiler.tasks.extraction import Task
from tilewright.errors import TilewrightError
from tilewright.ir import IRModule, PrimFunc, Symbol, Var, graph
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Block, Value, device_of, tensor_type
from tilewright.ir.index import Dim
from tilewright.ir.traverse import device_map
from tilewright.ir.types import ANY_DEVICE, HOST, TupleType, Type, VirtualDevice
from tilewright.runtime.context import SIZE_MARK

# Maps a task and the tensors of one call to the arguments of its scheduled kernel.
Arguments = Callable[[Task, Sequence[Tensor]], Sequence[Tensor | Place]]


class Program:
    def __init__(self, module: IRModule, tasks: Sequence[Task], arguments: Arguments) -> None:
        self._module, self._tasks, self._arguments = module, tasks, arguments
        self._numbers = {(task.key, task.device): n for n, task in enumerate(tasks)}
        self._aliases: dict[Value, Any] = {}  # a tensor, or a list for a tuple
        for device in set(device_map(module).values()):
            _require_support(device)
        self.instructions: list[Instruction] = []
        dims = (dim for param in module.main.params for dim in tensor_type(param).shape)
        # Where a run keeps the sizes that errors can quote. The free dimensions come first.
        self.free = list(dict.fromkeys(filter(None, map(ix.symbol_of, dims))))
        self.positions = {symbol: n for n, symbol in enumerate(self.free)}
        # A state's inputs and outputs come last, in the order of its ties.
        named, tied = {p.name: p for p in module.main.params}, {t.input for t in module.state}
        carried = [tie for tie in module.state if tie.axis is None and tie.first_shape is None]
        params = [p for p in module.main.params if p.name not in tied]
        params += [named[tie.input] for tie in carried]
        self.caches = [named[tie.input] for tie in module.state if tie.axis is not None]
        self.caches += [named[tie.input] for tie in module.state if tie.first_shape is not None]
        self.in_cache: dict[Tensor, Tensor] = {}  # the cache that each result of a write lies in
        self._targets: dict[Value, Tensor] = {}  # where a kernel writes, which saves a copy
        # The caller's arrays are in the host's memory, wherever the graph wants them.
        self.inputs = [p if device_of(p) == HOST.kind else _on_host(p) for p in params]
        pairs = zip(self.inputs, params, strict=True)
        self.instructions += [Copy(given, param) for given, param in pairs if given is not param]
        self.outputs: list[Tensor] = []  # distinct, even if the graph returns one value twice
        written: set[Tensor] = set(self.inputs)
        for tensor in _tensors(self._block(module.main.body)):
            on_host = isinstance(tensor, Var) and device_of(tensor) == HOST.kind
            in_place = on_host and tensor not in written
            self.outputs.append(tensor if in_place else self._copied(tensor, _on_host(tensor)))
            written.add(tensor)
        names = module.main.output_names or [f"output{n}" for n in range(len(self.outputs))]
        places = {tie.output: n for n, tie in enumerate(carried)}
        order = sorted(range(len(names)), key=lambda n: places.get(names[n], -1))
        self.outputs = [self.outputs[n] for n in order]
        self.output_names = [names[n] for n in order]
        given = {*self.inputs, *self.caches, *self.in_cache}
        self.instructions, self.owners = share_memory(
            self.instructions, given, self.outputs, self.free
        )

    def ends_for(self, device: str) -> list[int]:
        """Return the positions of inputs and outputs that are only copied to or from `device`."""

        def is_transfer(s: Instruction) -> bool:
            is_whole = isinstance(s, Copy) and s.at == 0
            return is_whole and device in map(device_of, touched(s))

        others = {t for s in self.instructions if not is_transfer(s) for t in touched(s)}
        others |= {self.owners[tensor] for tensor in others & self.owners.keys()}
        ends = enumerate([*self.inputs, *self.outputs])
        sized = ((n, t) for n, t in ends if {*ix.leaves(*tensor_type(t).shape)} <= {*self.free})
        return [n for n, tensor in sized if tensor not in others]

    def in_place(self, updates: Mapping[int, int]) -> dict[int, int]:
        """Given the input that each of some outputs replaces, keep those that may overwrite it."""
        pairs = {n: (self.inputs[old], self.outputs[n]) for n, old in updates.items()}
        safe = overwritable(self.instructions, self.owners, pairs.values())
        return {n: old for n, old in updates.items() if pairs[n] in safe}

    def _resolve(self, value: Value) -> Any:
        return self._aliases.get(value, value)

    def _block(self, block: Block) -> Any:
        """Emit a block. Its kernels write straight into shared caches."""
        calls = {each.var for each in block.bindings if self._module.kernel(each.node)}
        for binding in block.bindings:
            match binding.node:
                case graph.Call(graph.Intrinsic.FILL, (_, value)):
                    if value in calls and binding.var.type == value.type:
                        self._targets.setdefault(value, binding.var)
        for binding in block.bindings:
            self._aliases[binding.var] = self._binding(binding)
        return self._resolve(block.result)

    def _binding(self, binding: Binding) -> Any:
        match node := binding.node:
            case graph.Call(graph.Intrinsic.CALL_TIR, args) if func := self._module.kernel(node):
                return self._call(func, list(map(self._resolve, args)), binding)
            case graph.Call(graph.Intrinsic.APPEND, args):
                cache, rows, *starts = map(self._resolve, args)
                self.instructions.append(Copy(rows, cache, tensor_type(cache).nbytes))
                self.instructions += [Scatter(rows, cache, each) for each in starts]
                self.in_cache[binding.var] = cache
                return binding.var
            case graph.Call(graph.Intrinsic.FILL, (cache, value)):
                self._assign(binding.var, self._resolve(value))
                self.in_cache[binding.var] = cache
                return binding.var
            case graph.Call(graph.Intrinsic.BIND_DIM, (value,), {"symbol": symbol}):
                outside = f"The size {symbol.name!r} is outside {symbol.low}:{symbol.high}"
                values = self._values(node.attrs.get("sizes", ()))
                error = _failure(node.attrs.get("problem") or outside, binding.origin, values)
                self.instructions.append(Bind(symbol, self._resolve(value), error))
                return self._resolve(value)
            case graph.Call(graph.Intrinsic.DRAW_KEY, (), {"stream": stream}):
                self.instructions.append(Draw(stream, binding.var))
                return binding.var
            case graph.Call(graph.Intrinsic.DEVICE_COPY, (value,)):
                return self._copied(self._resolve(value), _fresh(binding.var.type))
            case graph.Tuple(fields):
                return list(map(self._resolve, fields))
            case graph.TupleGetItem(value, index):
                return self._resolve(value)[index]
            case graph.If():
                return self._branch(node, binding.var.type)
        assert isinstance(node, graph.While)
        return self._loop(node, binding)

    def _call(self, func: PrimFunc, inputs: list[Tensor], binding: Binding) -> Any:
        """Launch the form of a kernel whose band holds the run's size."""
        result, end = self._targets.get(binding.var) or _fresh(binding.var.type), Label()
        outputs, bands = _tensors(result), bands_of(self._module)[func]
        numbers = [self._numbers[band.key, device_of(binding.var)] for band in bands]
        error = self._index_error(func, outputs, binding.origin or [self._tasks[numbers[0]].name])
        for band, number in zip(bands, numbers, strict=True):
            following = Label()
            args = self._arguments(self._tasks[number], inputs)
            launch = Launch(number, args, outputs, band.symbols, error)
            if band.func.reusable and device_of(binding.var) == HOST.kind:
                source = inputs[band.func.inputs.index(band.func.reusable)]
                reused = source if isinstance(source, Var) else None
                launch = replace(launch, reused=reused, only_copies=not band.func.is_opaque)
            if isinstance(band.unless, ix.Index):
                self.instructions += Jump(following, band.unless), launch, Jump(end), following
            else:
                self.instructions += [launch, end] if len(bands) > 1 else [launch]
        return result

    def _index_error(
        self, func: PrimFunc, outputs: list[Tensor], origin: Sequence[str]
    ) -> str | None:
        """Return the message for a kernel's bad index, if any, and require something to index."""
        error = None
        if extents := dict.fromkeys(check.extent for check in func.checks):
            nodes = [name for name in origin if "gather" in name.lower()] or origin[:1]
            error = (
                f"An index is out of range for a dimension of {' or '.join(map(str, extents))}, "
                f"at {' or '.join(map(repr, nodes))}{self._values(list(extents))}. "
                "Check the indices, such as token ids, among the inputs."
            )
            # A kernel reads element 0 in the place of a bad index, and an empty tensor has none.
            wanted = ix.minimum(tensor_type(outputs[0]).nbytes, 1)
            self.instructions += [Require(n - wanted, error) for n in extents if ix.lower(n) < 1]
        return error

    def _values(self, sizes: Sequence[Dim]) -> str:
        """Return a clause for an error, into which a failed run puts the values of these sizes."""
        parts = []
        for size in dict.fromkeys([*sizes, *ix.leaves(*sizes)]):
            if isinstance(size, int):
                continue
            symbol = size if isinstance(size, Symbol) else Symbol("quoted", *ix.bounds(size))
            if symbol is not size:
                self.instructions.append(Bind(symbol, size))
            position = self.positions.setdefault(symbol, len(self.positions))
            parts.append(f"{size} = {SIZE_MARK}{position}")
        return f", where {', '.join(parts)}" if parts else ""

    def _copied(self, tensor: Tensor, copy: Tensor) -> Tensor:
        self.instructions.append(Copy(tensor, copy))
        return copy

    def _assign(self, targets: Any, sources: Any) -> None:
        """Copy the sources to the targets as if all at once, since a source may be a target too."""
        old, new = _tensors(targets), _tensors(sources)
        pairs = [(a, b) for a, b in zip(old, new, strict=True) if a is not b]
        safe = [self._copied(b, _fresh(b.type)) if b in old else b for _, b in pairs]
        self.instructions += map(Copy, safe, (target for target, _ in pairs))

    def _branch(self, node: graph.If, kind: Type) -> Any:
        result, otherwise, end = _fresh(kind), Label(), Label()
        self.instructions.append(Jump(otherwise, unless=self._resolve(node.condition)))
        self._assign(result, self._block(node.then))
        self.instructions += Jump(end), otherwise
        self._assign(result, self._block(node.otherwise))
        self.instructions.append(end)
        return result

    def _loop(self, node: graph.While, binding: Binding) -> Any:
        state, stacks = result = _fresh(binding.var.type)
        self._aliases[node.state] = state
        top, end = Label(), Label()
        count, *filled = counters = [Symbol("count", 0, 1 << 62) for _ in range(1 + len(stacks))]
        self._assign(state, self._resolve(node.initial))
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


def _failure(problem: str, origin: Sequence[str], values: str = "") -> str:
    place = f", at {origin[0]!r}" if origin else ""
    return f"{problem}{place}{values}. Check the shapes and values of the inputs."
