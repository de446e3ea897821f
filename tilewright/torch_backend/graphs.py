"""Runs one of Dynamo's graphs. Sizes and integers stay free in its traces, and floats are fixed."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.fx.experimental.symbolic_shapes import free_symbols

from tilewright.runtime.builds import Builds
from tilewright.runtime.native import overlapping
from tilewright.torch_backend.builds import Builder
from tilewright.torch_backend.devices import GPU, gpu_target
from tilewright.torch_backend.gradients import with_gradients
from tilewright.torch_backend.snapshots import extent
from tilewright.torch_backend.symbols import LARGEST, Symbols, Values
from tilewright.torch_backend.tracing import Trace, trace

_TRACES_KEPT = 64
_MOST_NUMBERS = 2  # so many values of a number that is no symbol are compiled in, and then none
_log = logging.getLogger(__name__)


class _Guarded(NamedTuple):
    trace: Trace | str
    serves: Callable[[Values], bool]


class CompiledGraph:
    def __init__(
        self, graph: torch.fx.GraphModule, builder: Builder, warn: Callable[[str, str], None]
    ) -> None:
        self._graph, self._builder, self._warn = graph, builder, warn
        # Tracing patches PyTorch for the whole process, so it needs Dynamo's lock.
        self._traces = Builds[_Guarded](_TRACES_KEPT, compile_lock)
        inputs = graph.graph.find_nodes(op="placeholder")
        self._examples = examples = list(map(_example, inputs))
        tensors = {n: x for n, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        self._is_plain = all(map(_is_plain, examples))
        # Dynamo wraps a float in a tensor, and the graph takes its item.
        self._wrapped = [n for n, node in enumerate(inputs) if _is_wrapped_number(node)]
        self._tensors = [n for n in tensors if n not in self._wrapped]
        # Dynamo's guards have checked all that is not symbolic, but for offsets into storage.
        self._reads_storage = any("as_strided" in str(node.target) for node in graph.graph.nodes)
        symbols = {n: set(free_symbols(x)) for n, x in enumerate(examples) if self._is_plain}
        self._integers = {n: own for n, own in symbols.items() if n not in tensors}
        self._varying = {n: symbols[n] for n in self._tensors if symbols.get(n)}
        sizes = set().union(*self._varying.values())
        numbers = (n for n, own in self._integers.items() if not own <= sizes)
        self._seen = {n: set[str]() for n in (*self._wrapped, *numbers)}
        # Each symbol is an argument too. These are the positions of those that stay free.
        places = {examples[n].node.expr: n for n in self._integers}
        free = () if self._reads_storage else places.items()
        self._symbols = {n: symbol for symbol, n in free if symbol.is_Symbol}
        (results,) = graph.graph.output_node().args
        self._differentiable = [getattr(_example(r), "requires_grad", False) for r in results]
        self._records_history = any(self._differentiable) or any(
            x._version and x.grad_fn is not None and not x.is_inference() for x in tensors.values()
        )

    def run(self, *args: Any) -> Sequence[Any]:
        if not self._is_plain:
            return self._eagerly(args, "An argument is no plain tensor on the CPU or the first GPU")
        traced, inputs = self._specialised(args)
        if isinstance(traced, str):
            return self._eagerly(args, traced)
        if traced.changed and _overlap(inputs, traced):
            return self._eagerly(args, "It changes an argument that overlaps another")
        if self._records_history and (self._reads_storage or not traced.is_pure):
            return self._eagerly(
                args,
                "It needs gradients, and works in place, returns views or draws random numbers. "
                "For inference, call the model under torch.no_grad()",
            )
        for subject, reason in traced.lacking.items():
            self._warn(subject, reason)
        if not self._records_history:
            return traced.run(*inputs)
        return with_gradients(lambda: traced.run(*inputs), self._graph, args, self._differentiable)

    def _eagerly(self, args: Sequence[Any], reason: str) -> Sequence[Any]:
        self._warn("A graph", f"{reason}.")
        results: Sequence[Any] = self._graph(*args)
        return results

    def _specialised(self, args: Sequence[Any]) -> tuple[Trace | str, list[Any]]:
        """Return the trace for this call, or why there is none, and the arguments that it takes."""
        free = {n: symbol for n, symbol in self._symbols.items() if 0 <= args[n] <= LARGEST}
        values, symbols = tuple([args[n] for n in free]), set(free.values())
        key: list[object] = [*free]
        forms = (args[n] for n, own in self._varying.items() if not own <= symbols)
        key += [(x.shape, x.stride()) for x in forms]
        key += [args[n].storage_offset() for n in self._tensors] if self._reads_storage else ()
        fixed = {n: args[n] for n, own in self._integers.items() if not own <= symbols}
        fixed |= {n: args[n].item() for n in self._wrapped}
        inputs = {n: args[n] for n in self._tensors}
        for n, number in fixed.items():
            text = repr(number)  # which tells -0.0 from 0.0, and is equal for two NaNs
            if (seen := self._seen.get(n)) is not None:
                if len(seen) < _MOST_NUMBERS:
                    seen.add(text)
                if text not in seen:
                    inputs[n] = torch.as_tensor(args[n], device="cpu")
            key.append(None if n in inputs else text)
        make = partial(self._trace, args, list(free), fixed, inputs)
        traced, _ = self._traces.get(key, make, lambda found: found.serves(values))
        if isinstance(traced, str) and free:  # at fixed sizes, PyTorch can trace more
            _log.info("A graph is traced for each of its sizes. %s.", traced)
            self._symbols = {}
            return self._specialised(args)
        return traced, [*inputs.values(), *values]

    def _trace(
        self,
        args: Sequence[Any],
        free: Sequence[int],
        fixed: Mapping[int, float],
        inputs: Mapping[int, torch.Tensor],
    ) -> _Guarded:
        values, nbytes = tuple(args[n] for n in free), sum(x.nbytes for x in inputs.values())
        symbols = Symbols([self._examples[n] for n in free], values, nbytes)

        def argument(n: int, tensor: torch.Tensor | None) -> Any:
            if tensor is not None:
                return tensor.item() if n in self._integers else tensor
            if n in self._wrapped:
                return torch.tensor(fixed[n], dtype=args[n].dtype)
            return symbols.example(self._examples[n], args[n])

        def function(*given: Any) -> Any:
            tensors = dict(zip(inputs, given, strict=False))
            every = [argument(n, tensors.get(n)) for n in range(len(args))]
            with torch.fx.traceback.preserve_node_meta():
                return tuple(torch.fx.Interpreter(self._graph).run(*every))

        pairs = [(x, x if n in fixed else self._examples[n]) for n, x in inputs.items()]
        traced = trace(function, pairs, symbols, self._builder, self._reads_storage)
        return _Guarded(traced, symbols.guard())


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def _is_wrapped_number(node: torch.fx.Node) -> bool:
    argument = node.meta.get("grapharg")
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


def _is_plain(x: Any) -> bool:
    if not isinstance(x, torch._subclasses.FakeTensor):
        return isinstance(x, torch.SymInt)
    is_special = x.is_nested or x.is_quantized or torch._C._functorch.is_functorch_wrapped_tensor(x)
    is_reached = x.device.type == "cpu" or (x.device == GPU and gpu_target() is not None)
    return x.layout == torch.strided and is_reached and not is_special


def _overlap(args: Sequence[Any], traced: Trace) -> bool:
    """Return whether a tensor that the trace writes to may share bytes with another argument."""
    spans = ((x.data_ptr(), extent(x)) for x in args if isinstance(x, torch.Tensor))
    return not traced.changed.isdisjoint(overlapping(spans))  # the tensors come first
