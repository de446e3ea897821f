"""Runs one of Dynamo's graphs, which is traced anew for each set of shapes and Python numbers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.fx.experimental.symbolic_shapes import free_symbols

from tilewright.runtime.builds import Builds
from tilewright.torch_backend.devices import GPU, gpu_target
from tilewright.torch_backend.gradients import with_gradients
from tilewright.torch_backend.segments import Policy
from tilewright.torch_backend.tracing import Trace, trace

_TRACES_KEPT = 64
# How many values of a number are compiled in before it becomes an input. An integer gets more,
# because it often decides a shape, and kernels of a fixed shape are faster.
_MOST_FLOATS, _MOST_INTEGERS = 2, 8


class CompiledGraph:
    def __init__(
        self, graph: torch.fx.GraphModule, policy: Policy, warn: Callable[[str, str], None]
    ) -> None:
        self._graph, self._policy, self._warn = graph, policy, warn
        # Tracing patches PyTorch for the whole process, so it needs Dynamo's lock.
        self._traces = Builds[Trace | str](_TRACES_KEPT, compile_lock)
        inputs = graph.graph.find_nodes(op="placeholder")
        examples = list(map(_example, inputs))
        tensors = {n: x for n, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        self._is_plain = all(map(_is_plain, examples))
        # Dynamo wraps a float in a tensor, and the graph takes its item.
        self._wrapped = {n for n, node in enumerate(inputs) if _is_wrapped_number(node)}
        self._tensors = [n for n in tensors if n not in self._wrapped]
        sizes = free_symbols([tensors[n] for n in self._tensors]) if self._is_plain else set()
        integers = [n for n, x in enumerate(examples) if isinstance(x, torch.SymInt)]
        self._sizes = [n for n in integers if free_symbols(examples[n]) <= sizes]
        numbers = sorted({*self._wrapped, *integers} - {*self._sizes})
        self._seen: dict[int, set[str]] = {n: set() for n in numbers}
        # Dynamo's guards have checked all that is not symbolic, but for offsets into storage.
        self._reads_storage = any("as_strided" in str(node.target) for node in graph.graph.nodes)
        self._varying = [
            n
            for n in self._tensors
            if self._is_plain and (self._reads_storage or free_symbols(tensors[n]))
        ]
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

    def _specialised(self, args: Sequence[Any]) -> tuple[Trace | str, list[torch.Tensor]]:
        """Return the trace for this call, or why there is none, and the tensors that it takes."""
        numbers = {n: args[n].item() if n in self._wrapped else args[n] for n in self._seen}
        inputs = {n: args[n] for n in self._tensors}
        key: list[object] = [args[n] for n in self._sizes]
        key += [self._form(args[n]) for n in self._varying]
        for n, number in numbers.items():
            text, seen = repr(number), self._seen[n]  # text tells -0.0 from 0.0, and has a NaN
            if len(seen) < (_MOST_FLOATS if isinstance(number, float) else _MOST_INTEGERS):
                seen.add(text)
            if text not in seen:
                inputs[n] = torch.as_tensor(args[n], device="cpu")
            key.append(None if n in inputs else text)
        traced = self._traces.get(key, partial(self._trace, args, numbers, inputs))
        return traced, list(inputs.values())

    def _form(self, x: torch.Tensor) -> object:
        return x.shape, x.stride(), self._reads_storage and x.storage_offset()

    def _trace(
        self, args: Sequence[Any], numbers: dict[int, float], inputs: dict[int, torch.Tensor]
    ) -> Trace | str:
        fixed = {n: numbers.get(n, arg) for n, arg in enumerate(args) if n not in inputs}
        places = list(inputs)

        def function(*tensors: torch.Tensor) -> Any:
            given: dict[int, Any] = fixed | dict(zip(places, tensors, strict=True))
            for n in numbers:
                if n in self._wrapped and n in fixed:
                    given[n] = torch.tensor(fixed[n], dtype=args[n].dtype)
                elif n not in self._wrapped and n not in fixed:
                    given[n] = given[n].item()
            with torch.fx.traceback.preserve_node_meta():
                return tuple(torch.fx.Interpreter(self._graph).run(*map(given.get, sorted(given))))

        return trace(function, list(inputs.values()), self._policy, self._reads_storage)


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


def _overlap(tensors: Sequence[torch.Tensor], traced: Trace) -> bool:
    """Return whether a tensor that the trace writes to may share bytes with another argument."""
    sizes = enumerate(traced.extents)
    spans = ((tensors[n].data_ptr(), size, n in traced.changed) for n, size in sizes if size)
    end_of_any = end_of_changed = 0
    for start, size, is_changed in sorted(spans):
        if start < (end_of_any if is_changed else end_of_changed):
            return True
        end_of_any = max(end_of_any, start + size)
        end_of_changed = start + size if is_changed else end_of_changed
    return False
