"""Has AOTAutograd trace a function whose tensors may have symbolic sizes.

AOTAutograd gives us a graph without mutation. It wraps our compiled graph in code that writes
changes back to the arguments and restores their views.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _override_composite_implicit_decomp

from tilewright.base.garbage import collecting_seldom
from tilewright.errors import TilewrightError
from tilewright.frontend.torch.importer import whole_operators
from tilewright.frontend.torch.recurrent import WholeLayers
from tilewright.torch_backend.builds import Builder
from tilewright.torch_backend.packing import is_weight, may_pack
from tilewright.torch_backend.partition import Roles, aliased_results, partitioned
from tilewright.torch_backend.snapshots import extent
from tilewright.torch_backend.symbols import Symbols

_OUR_FAULT = (
    "This is a fault in Tilewright; please report it, with what the logger 'tilewright' says at "
    "the level DEBUG."
)
_log = logging.getLogger(__name__)


@dataclass
class Trace:
    run: Callable[..., Sequence[Any]] = field(init=False)  # given tensors, then symbols' values
    changed: set[int] = field(default_factory=set)  # the arguments that it writes to
    is_pure: bool = False  # it only gives new tensors, and would give the same ones again
    lacking: dict[str, str] = field(default_factory=dict)  # what runs eagerly, and why


class _Module(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


@collecting_seldom()
def trace(
    function: Callable[..., Any],
    tensors: Sequence[tuple[torch.Tensor, torch.Tensor]],
    symbols: Symbols,
    builder: Builder,
    offsets: bool,
) -> Trace | str:
    """Return the compiled function, or else the reason why it cannot be traced.

    The function takes the tensors, each of which comes with Dynamo's example, and then the symbols.
    It is traced as if no two tensors shared memory. With `offsets`, the trace keeps each tensor's
    offset into its storage.
    """
    mode = FakeTensorMode(shape_env=symbols.env, allow_non_fake_inputs=True, static_shapes=True)
    context, traced = TracingContext(mode), Trace()

    programs: list[Callable[..., Any]] = []

    def compile_graph(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        facts = context.fw_metadata
        traced.changed = {n for n, info in enumerate(facts.input_info) if info.mutates_data}
        traced.is_pure = not (
            any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
            or facts.tokens
            or facts.grad_enabled_mutation is not None
            or aliased_results(graph.graph)
            or any(map(_is_random, graph.graph.nodes))
        )
        inputs = graph.graph.find_nodes(op="placeholder")[len(facts.tokens) :]
        steady = ((inputs[n], x) for n, (x, _) in enumerate(tensors) if n not in traced.changed)
        weights = {node: may_pack(x) for node, x in steady if is_weight(x)}
        roles = Roles(inputs[len(tensors) :], weights, _updates(graph.graph, facts))
        try:
            with unset_fake_temporarily():
                program, traced.lacking = partitioned(graph, roles, symbols, builder)
        except TilewrightError:
            raise
        except Exception as error:
            _log.debug("A graph could not be imported.", exc_info=True)
            raise TilewrightError(_OUR_FAULT) from error
        programs.append(program.forward)
        return make_boxed_func(program.forward)

    try:
        with _tracing_state(), tracing(context):
            with mode:
                examples = [_example(*pair, symbols, offsets) for pair in tensors]
            examples += symbols.examples
            traced.run = aot_module_simplified(
                _Module(function), examples, _refuse_training, inference_compiler=compile_graph
            )
    except TilewrightError as error:
        return str(error).rstrip(".")
    except Exception as error:  # the user's own operators run here, and may raise anything
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"Tracing it raised {type(error).__name__}: {cause}"
    if traced.is_pure and not traced.lacking:  # the wrapper would only take time
        (traced.run,) = programs
    return traced


def _updates(graph: torch.fx.Graph, facts: Any) -> dict[torch.fx.Node, torch.fx.Node]:
    """Return the results that are the new contents for an argument, each with that argument."""
    first = len(facts.tokens)
    inputs, results = graph.find_nodes(op="placeholder")[first:], graph.output_node().args[0]
    return {
        result: inputs[n]
        for result, n in zip(results[first:], facts.mutated_inp_runtime_indices, strict=False)
        if not facts.input_info[n].mutates_metadata
    }


def _example(x: torch.Tensor, form: torch.Tensor, symbols: Symbols, offsets: bool) -> torch.Tensor:
    if not (offset := x.storage_offset() * offsets):
        shape = list(map(symbols.example, form.shape, x.shape))
        strides = list(map(symbols.example, form.stride(), x.stride()))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
    storage = torch.empty(offset + extent(x) // x.itemsize, dtype=x.dtype, device=x.device)
    return storage.as_strided(x.shape, x.stride(), offset).detach()


def _refuse_training(*_: object) -> None:
    raise TilewrightError("It makes tensors that require gradients.")


def _is_random(node: torch.fx.Node) -> bool:
    """Tell whether a node draws random numbers. Attention does so only if it has dropout."""
    if node.target == torch.ops.aten.scaled_dot_product_attention.default:
        return any(node.args[4:5])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


@contextlib.contextmanager
def _tracing_state() -> Iterator[None]:
    """Keep operators whole as `torch.export` does, so that both come to the same kernels."""
    composite = {
        op: lambda *_, **__: NotImplemented for op in whole_operators() if op._can_decompose()
    }
    has_gradients = torch.is_grad_enabled()
    with (
        # Without this, other threads' calls would take the trace for a symbolic one, and fail.
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        torch.inference_mode(False),
        torch.set_grad_enabled(has_gradients),
        _override_composite_implicit_decomp(composite),
        _ignore_backend_decomps(),
        WholeLayers(),
        warnings.catch_warnings(action="ignore", category=FutureWarning),
    ):
        yield
