"""Runs a part of a graph as one build. Sizes stay free, unless an operator needs them fixed."""

import logging
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.frontend.torch.importer import decompositions
from tilewright.torch_backend.builds import Builder, Request
from tilewright.torch_backend.devices import gpu_target, run_in_stream, run_on_cpu
from tilewright.torch_backend.instances import Instance
from tilewright.torch_backend.packing import is_reused, is_small, separate_tables
from tilewright.torch_backend.repacking import Packed, Packing, Repacker
from tilewright.torch_backend.results import finisher
from tilewright.torch_backend.snapshots import GpuSnapshot, Snapshot, Versions
from tilewright.torch_backend.symbols import Fixed, Symbols, Values

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Segment:
    def __init__(
        self,
        symbols: Symbols,
        builder: Builder,
        module: GraphModule,
        weights: Mapping[int, bool],
        updates: Mapping[int, int],
    ) -> None:
        """Prepare a module. Raise a `TilewrightError` if any of it cannot be imported.

        `weights` says which arguments are weights, and whether each may be packed. `updates` has
        the argument that each of some results replaces, and so may overwrite.
        """
        self._eager, self._symbols, self._builder = module, symbols, builder
        self._weights, self._updates = list(weights), updates
        (results,) = module.graph.output_node().args
        self._finishers = [finisher(node.meta.get("val"), symbols) for node in results]
        self._graph = _decomposed(module)
        # With records, all weights are packed, so that they serve `freeze` and `from_torch` too.
        self._tables = [] if builder.db else separate_tables(self._graph.graph, weights)
        nodes = self._graph.graph.find_nodes(op="placeholder")
        examples = [node.meta["val"] for node in nodes]
        shaped = symbols.positions_in([x for x in examples if isinstance(x, torch.Tensor)])
        # The symbols to fix, from none to all. The first choice that compiles is used.
        self._choices = list(dict.fromkeys([(), shaped, symbols.positions_in(examples)]))
        self._with_fewest_fixed(symbols.first, self._check)
        self._is_on_gpu = any(getattr(x, "is_cuda", False) for x in examples)
        used = {n for n in weights if weights[n] and nodes[n].users}
        small = {n for n in used if is_small(nodes[n].meta["val"])}
        reused = {n for n in used - small if is_reused(nodes[n], symbols)}
        # Only with many rows does a layout of its own make a product faster.
        self._prefers_sharing = used != small and not reused
        packed = used if builder.freeze or builder.db else small | reused
        self._repacker = Repacker(sorted(packed), self._packed)

    def run(self, values: Values, *given: Any) -> list[Any]:
        args = *given, *[given[n] for n in self._tables]
        packed = self._with_fewest_fixed(values, partial(self._repacker.current, args=args))
        build = packed.build
        inputs = packed.instance.inputs(values, args) + build.weights
        try:
            if self._is_on_gpu:
                results = run_in_stream(build.model, inputs)
            else:
                results = run_on_cpu(build.model, inputs, build.in_place)
        except TilewrightError as error:  # such as a bad index, for which PyTorch has its own
            results = self._eager(*given)
            if build.in_place:  # PyTorch may have been given what the run had half updated
                raise
            warnings.warn(f"A call runs eagerly. {error}", TilewrightWarning, stacklevel=1)
            return list(results)
        return [finish(x, values) for finish, x in zip(self._finishers, results, strict=True)]

    def _with_fewest_fixed(self, values: Values, attempt: Callable[[Fixed], T]) -> T:
        """Make an attempt. If it succeeds only with more symbols fixed, they stay fixed."""
        choices, errors = self._choices, list[TilewrightError]()
        for tried, choice in enumerate(choices):
            try:
                result = attempt(tuple([(n, values[n]) for n in choice]))
            except TilewrightError as error:
                errors.append(error)
                continue
            if errors:
                self._choices = choices[tried:]
                _log.info("A graph is built for each of its sizes. %s", errors[-1])
            return result
        raise errors[-1]

    def _check(self, fixed: Fixed) -> None:
        """Import the graph, only to find out now what is refused."""
        Instance(self._graph, self._symbols.sizes(fixed), (), ()).module({})

    def _packed(self, packing: Packing) -> Packed:
        weights, snapshot = packing.weights, GpuSnapshot if self._is_on_gpu else Snapshot
        record = (Versions if self._builder.freeze else snapshot)(tensors := [*weights.values()])
        sizes = self._symbols.sizes(packing.fixed)
        instance = Instance(self._graph, sizes, self._weights, weights)
        inputs = {position: n for n, position in enumerate(instance.tensors)}
        request = Request(
            module=partial(instance.module, weights),
            # Weights that have changed once will change again, so their builds are not stored.
            key=instance.key(weights) if packing.is_first else None,
            is_current=lambda: not record.changed(tensors, 1),
            target=(self._is_on_gpu and gpu_target()) or "host",
            updates={n: inputs[old] for n, old in self._updates.items() if old in inputs},
            shares=packing.shares or self._prefers_sharing,
        )
        return Packed.of(self._builder.build(request), instance, record, packing)


def _decomposed(module: GraphModule) -> GraphModule:
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    try:
        with torch.fx.traceback.preserve_node_meta():
            run = torch.fx.Interpreter(module).run
            return make_fx(lambda *args: run(*args), decompositions(), "fake")(*examples)
    except Exception as error:  # a decomposition may refuse in any way what its operator accepts
        raise TilewrightError("PyTorch cannot decompose it.") from error
