"""Replays a model's instructions on a feed, to find each kernel call's sizes, masks and tables.

Only those kernels are run that decide a size, a branch or a tensor of integers.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tilewright.backend import backends_for
from tilewright.backend.interface import Call
from tilewright.backend.kernel import Kernel
from tilewright.base.dtypes import numpy_type
from tilewright.bench.runs import Run
from tilewright.codegen.instructions import (
    Bind,
    Copy,
    Instruction,
    Jump,
    Label,
    Launch,
    Require,
    touched,
)
from tilewright.compiler.assembly.kernels import compile_kernels
from tilewright.compiler.assembly.program import Program
from tilewright.compiler.compilation import Compilation
from tilewright.compiler.tasks.extraction import Task
from tilewright.errors import TilewrightError
from tilewright.frontend.dimensions import sizes_in
from tilewright.ir import Constant, PrimFunc, Symbol, Var
from tilewright.ir import index as ix
from tilewright.ir.graph import Value, tensor_type
from tilewright.ir.prim import Stage
from tilewright.ir.structure import contraction
from tilewright.options.settings import Settings
from tilewright.tuner.measure.case import Case

_TABLE_TYPES = ("bool", "int32", "int64")
_LARGEST_TABLE = 1 << 22  # bytes; each trial sends its tables to a worker
_REFUSED = "A sample does not suit the model. Check the shapes and values of its inputs."
_NO_BYTES = np.zeros(0, np.uint8)


class Replay:
    def __init__(self, compilation: Compilation) -> None:
        self._params, self._tasks = compilation.module.main.params, compilation.tasks
        self._state = compilation.fused.state
        self._program = Program(compilation.fused, self._tasks, lambda _, inputs: inputs)
        self._needed, self._tables = _worth_computing(self._program.instructions, self._tasks)
        # The kernels run on this CPU, whichever machine the tasks are for.
        settings = Settings.of(threads=compilation.settings.threads, math=compilation.settings.math)
        (self._backend,) = backends_for(settings).values()
        launches = (s for s in self._program.instructions if isinstance(s, Launch))
        numbers = {s.kernel for s in launches if not self._needed.isdisjoint(s.outputs)}
        self._here = {n: replace(self._tasks[n], backend=self._backend) for n in numbers}
        self._sizes: dict[Symbol, int] = {}
        self._bytes: dict[Value, np.ndarray] = {}

    @property
    def is_light(self) -> bool:
        """Return whether there are tables, and no size or branch follows from a product."""
        return bool(self._tables) and not any(_is_heavy(task.func) for task in self._here.values())

    @cached_property
    def _kernels(self) -> dict[int, Kernel]:
        kernels = compile_kernels(list(self._here.values()), {})
        return {number: kernels[task] for number, task in self._here.items()}

    def calls(self, run: Run) -> dict[str, list[Case]]:
        """Return every call of each task in one run."""
        program, found = self._program, defaultdict[str, list[Case]](list)
        self._start(run)
        labels = {s: n for n, s in enumerate(program.instructions) if isinstance(s, Label)}
        position = 0
        while position < len(program.instructions):
            match step := program.instructions[position]:
                case Launch():
                    found[self._tasks[step.kernel].key].append(self._launched(step))
                case Bind(symbol, value):
                    self._sizes[symbol] = size = self._number(value)
                    if not symbol.low <= size <= symbol.high:
                        raise TilewrightError(_REFUSED)
                case Require(non_negative) if self._number(non_negative) < 0:
                    raise TilewrightError(_REFUSED)
                case Copy(source, target, at) if target in self._needed:
                    kept = np.resize(self._bytes.get(target, _NO_BYTES), self._number(at))
                    self._bytes[target] = np.append(kept, _as_bytes(self._array(source)))
                case Jump(label, unless):
                    is_size = isinstance(unless, ix.Index)
                    if unless is None or bool(self._number(unless)) == is_size:
                        position = labels[label]
            position += 1
        return found

    def _start(self, run: Run) -> None:
        """Take the sizes and the inputs from a run. The table of sources follows its beams."""
        tied, program = {tie.input for tie in self._state}, self._program
        given = (param for param in self._params if param.name in run.feed)
        # The inputs come last, since they have the beams that the state's tensors lack.
        self._sizes = {symbol: symbol.low for symbol in program.free}
        self._sizes |= sizes_in(sorted(given, key=lambda p: p.name not in tied), run.feed)
        sources = {tie.input for tie in self._state if tie.role == "sources"}
        self._bytes = {}
        for tensor in program.inputs:
            assert isinstance(tensor, Var)
            if tensor.name in sources:
                table = np.arange(len(self._blank(tensor)), dtype=np.int32) // run.beams
                self._bytes[tensor] = _as_bytes(table)
                self._sizes |= self._stored_sizes(int(table[-1]) + 1)
            elif tensor in self._needed and tensor.name in run.feed:
                self._bytes[tensor] = _as_bytes(run.feed[tensor.name])

    def _stored_sizes(self, sources: int) -> dict[Symbol, int]:
        """Return the size of the batch of the shared caches, which hold each source once."""
        stores = {cache.name: tensor_type(cache).shape for cache in self._program.caches}
        shared = (tie for tie in self._state if tie.first_shape is not None)
        sizes = (stores[tie.input][tie.batch_axis] for tie in shared if tie.batch_axis is not None)
        return {size: sources for size in sizes if isinstance(size, Symbol)}

    def _launched(self, launch: Launch) -> Case:
        inputs = [x for x in launch.inputs if isinstance(x, Value)]
        sizes = tuple(self._sizes[symbol] for symbol in launch.symbols)
        if not self._needed.isdisjoint(launch.outputs):
            kernel, given = self._kernels[launch.kernel], list(map(self._array, inputs))
            arrays = [
                given[need]
                if isinstance(need, int)
                else need.layout.arrange(need.compute([given[n] for n in need.sources]))
                for need in kernel.arguments
            ]
            call = Call(arrays, list(map(self._blank, launch.outputs)), sizes)
            if (results := self._backend.runner(kernel, call).run()) is None:
                raise TilewrightError(_REFUSED)
            self._bytes.update(zip(launch.outputs, map(_as_bytes, results), strict=True))
        tables = {n: self._array(x) for n, x in enumerate(inputs) if x in self._tables}
        return Case(sizes, {n: x for n, x in tables.items() if x.nbytes <= _LARGEST_TABLE})

    def _number(self, value: Value | ix.Dim) -> int:
        if isinstance(value, Value):
            return int(self._array(value).item())
        return int(ix.evaluate(value, self._sizes))

    def _blank(self, tensor: Value) -> np.ndarray:
        kind = tensor_type(tensor)
        return np.zeros(ix.concrete(kind.shape, self._sizes), numpy_type(kind.dtype))

    def _array(self, tensor: Value) -> np.ndarray:
        """Return a tensor's value. A cache and a random key are taken to be zeros."""
        if isinstance(tensor, Constant) and tensor.is_symbolic:
            sizes = ix.concrete(list(tensor.data.flat), self._sizes)
            return np.array(sizes, np.int64).reshape(tensor.data.shape)
        if isinstance(tensor, Constant):
            return tensor.data
        blank = self._blank(tensor)
        known = self._bytes.get(tensor)
        return blank if known is None else known.view(blank.dtype).reshape(blank.shape)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.array(array, order="C").reshape(-1).view(np.uint8)


def _flow(step: Instruction) -> tuple[list[Value], list[Value]]:
    """Return the tensors that an instruction reads, and those that it writes."""
    if isinstance(step, Launch):
        return [x for x in step.inputs if isinstance(x, Value)], list(step.outputs)
    return ([step.source], [step.target]) if isinstance(step, Copy) else ([], [])


def _worth_computing(
    instructions: Sequence[Instruction], tasks: Sequence[Task]
) -> tuple[set[Value], set[Value]]:
    """Return the tensors to compute, and the tables among them.

    A table that follows from a product is left to be drawn, unless a size or a branch needs it.
    """
    flows = list(map(_flow, instructions))
    launches = [step for step in instructions if isinstance(step, Launch)]
    products = {x for s in launches if _is_heavy(tasks[s.kernel].func) for x in s.outputs}
    heavy, backward = _closure(products, flows), [flow[::-1] for flow in reversed(flows)]
    read = (x for launch in launches for x in _flow(launch)[0] if not isinstance(x, Constant))
    integers: set[Value] = {x for x in read if tensor_type(x).dtype in _TABLE_TYPES}
    deciding = {x for step in instructions if isinstance(step, Bind | Jump) for x in touched(step)}
    needed = _closure(deciding | (integers - heavy), backward)
    return needed, integers & needed


def _closure(start: set[Value], edges: Sequence[tuple[list[Value], list[Value]]]) -> set[Value]:
    found, count = set(start), -1
    while count != len(found):  # a loop carries values backward, so one sweep is not enough
        count = len(found)
        for sources, targets in edges:
            found.update(() if found.isdisjoint(sources) else targets)
    return found


def _is_heavy(func: PrimFunc) -> bool:
    stages = (stage for stage in func.stages if isinstance(stage, Stage))
    return any(contraction(stage) and stage.buffer.dtype != "bool" for stage in stages)
