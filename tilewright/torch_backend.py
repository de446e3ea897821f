"""`torch.compile(module, backend="tilewright")`.

A graph is built at its first call with each set of shapes. Parameters and buffers become packed
weights, and a build is made again when one of them has been changed.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cachetools
import torch
from torch.export.graph_signature import OutputKind

from tilewright.compiler.building import build
from tilewright.compiler.choices import NoRecords
from tilewright.errors import TilewrightError, TilewrightWarning, listed
from tilewright.files import default_database
from tilewright.frontend.torch.importer import decomposed, export, import_program
from tilewright.frontend.torch.node import array_of, tensor_of
from tilewright.ir import IRModule
from tilewright.runtime.model import Model
from tilewright.tuner.tuning import tune

_OPTIONS = ("db", "trials", "time", "threads", "math")
_BUILDS_KEPT = 64  # of one graph, which every layer of one class may share


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if unknown := sorted(set(options or {}) - set(_OPTIONS)):
        raise TilewrightError(f"There is no option {listed(unknown)}. Use {listed(_OPTIONS)}.")
    builds = cachetools.LRUCache[object, _Build](_BUILDS_KEPT)

    def call(*args: Any) -> Sequence[Any]:
        key = tuple(map(_form, args))
        if key not in builds or not builds[key].is_current(args):
            builds[key] = _Build(graph, args, dict(options or {}))
        run = builds[key]
        if not (torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in args)):
            return run(*args)
        if run.changed or run.views:
            warnings.warn(
                "This call needs gradients and works in place, so it runs eagerly. "
                "Call the model under torch.no_grad().",
                TilewrightWarning,
                stacklevel=2,
            )
            return list(graph(*args))
        return list(_WithGradients.apply(run, graph, *args))

    return call


def _is_weight(arg: Any) -> bool:
    """A tensor made in inference mode counts no changes, so it stays an input."""
    is_held = isinstance(arg, torch.nn.Parameter) or hasattr(arg, "_dynamo_static_input_type")
    return is_held and not arg.is_inference()


def _form(arg: Any) -> object:
    if not isinstance(arg, torch.Tensor):
        return arg
    return id(arg) if _is_weight(arg) else (arg.shape, arg.stride(), arg.dtype)


class _OnTensors(torch.nn.Module):  # type: ignore[misc]
    """A graph with its other arguments, such as sizes, filled in."""

    def __init__(self, graph: torch.fx.GraphModule, args: Sequence[Any]) -> None:
        super().__init__()
        self.graph = graph
        self.others = {n: arg for n, arg in enumerate(args) if not isinstance(arg, torch.Tensor)}

    def forward(self, *tensors: torch.Tensor) -> Any:
        args = list(tensors)
        for position, other in self.others.items():
            args.insert(position, other)
        return tuple(self.graph(*args))


@dataclass(frozen=True)
class _View:
    """A result that shares the memory of an argument, and must go on doing so."""

    position: int
    shape: Sequence[int]
    strides: Sequence[int]
    shift: int

    def of(self, args: Sequence[Any]) -> torch.Tensor:
        base = args[self.position]
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.shift)


class _Build:
    def __init__(
        self, graph: torch.fx.GraphModule, args: Sequence[Any], options: dict[str, Any]
    ) -> None:
        tensors = {n: arg for n, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        with torch.no_grad():
            traced = export(_OnTensors(graph, args), [x.detach() for x in tensors.values()])
            program = decomposed(traced)
        positions = dict(zip(program.graph_signature.user_inputs, tensors, strict=True))
        specs = program.graph_signature.output_specs
        self.changed = [positions[s.target] for s in specs if s.kind != OutputKind.USER_OUTPUT]
        self.views = _views(traced, list(tensors))
        self._results = _traced_results(traced)

        # The tensors are held too, so that their ids are not given to others.
        self._weights = {
            n: x for n, x in tensors.items() if _is_weight(x) and n not in self.changed
        }
        self._state = self._state_of(args)
        self._inputs = [n for n in tensors if n not in self._weights]
        fixed = {name: args[n] for name, n in positions.items() if n in self._weights}
        has_work = self.changed or any(isinstance(r, torch.Tensor) for r in self._results)
        self._model = _built(import_program(program, {}, fixed), options) if has_work else None

    def is_current(self, args: Sequence[Any]) -> bool:
        return self._state == self._state_of(args)

    def _state_of(self, args: Sequence[Any]) -> list[tuple[int, int]]:
        return [(args[n]._version, args[n].data_ptr()) for n in self._weights]

    def __call__(self, *args: Any) -> list[Any]:
        arrays = self._model(*(array_of(args[n]) for n in self._inputs)) if self._model else []
        outputs = map(tensor_of, arrays)
        for position in self.changed:
            args[position].copy_(next(outputs))
        results = [next(outputs) if isinstance(r, torch.Tensor) else r for r in self._results]
        return [self.views[n].of(args) if n in self.views else r for n, r in enumerate(results)]


def _traced_results(program: Any) -> list[Any]:
    (results,) = program.graph.output_node().args
    return [r.meta["val"] if isinstance(r, torch.fx.Node) else r for r in results]


def _views(program: Any, positions: Sequence[int]) -> dict[int, _View]:
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    return {
        number: _View(position, r.shape, r.stride(), r.storage_offset() - x.storage_offset())
        for number, r in enumerate(_traced_results(program))
        for position, x in zip(positions, inputs, strict=True)
        if isinstance(r, torch.Tensor) and r.dtype == x.dtype and torch._C._is_alias_of(r, x)
    }


def _built(module: IRModule, options: dict[str, Any]) -> Model:
    budget = {key: options.pop(key) for key in ("trials", "time") if options.get(key)}
    options = {"threads": torch.get_num_threads()} | {k: options[k] for k in options if options[k]}
    if budget:
        options.setdefault("db", default_database())
        tune(module, **budget, **options)
    try:
        return build(module, **options)
    except NoRecords as error:  # one piece of a model that graph breaks have cut up
        warnings.warn(
            f"{error} This graph gets default schedules.", TilewrightWarning, stacklevel=2
        )
        del options["db"]
        return build(module, **options)


class _WithGradients(torch.autograd.Function):  # type: ignore[misc]
    """The build runs forward. If a gradient is ever asked for, PyTorch runs the graph again."""

    @staticmethod
    def forward(ctx: Any, run: _Build, graph: torch.fx.GraphModule, *args: Any) -> tuple[Any, ...]:
        ctx.graph = _OnTensors(graph, args)
        ctx.save_for_backward(*(arg for arg in args if isinstance(arg, torch.Tensor)))
        return tuple(run(*args))

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        with torch.enable_grad():
            tensors = [x.detach().requires_grad_(x.requires_grad) for x in ctx.saved_tensors]
            pairs = zip(ctx.graph(*tensors), gradients, strict=True)
            wanted = [(y, g) for y, g in pairs if getattr(y, "requires_grad", False)]
            torch.autograd.backward([y for y, _ in wanted], [g for _, g in wanted])
        found = [x.grad for x in tensors]
        for position in ctx.graph.others:
            found.insert(position, None)
        return None, None, *found
