"""Runs a part of a graph as one build, and builds it again when its packed weights change."""

import logging
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from tilewright.errors import TilewrightError
from tilewright.frontend.torch.importer import decompositions
from tilewright.runtime.builds import Builds
from tilewright.torch_backend.builds import Build, Builder, Request
from tilewright.torch_backend.devices import gpu_target, run_in_stream, run_on_cpu
from tilewright.torch_backend.instances import Instance
from tilewright.torch_backend.packing import is_reused, is_small, separate_tables
from tilewright.torch_backend.results import finisher
from tilewright.torch_backend.snapshots import GpuSnapshot, Snapshot, Versions
from tilewright.torch_backend.symbols import Symbols, Values

_STEADY_CALLS = 100  # weights that change sooner than this do not repay a build
_MOST_BUILDS = 64  # of one graph, which every layer of one class may share
_MOST_UNSHARED = 96 << 20  # bytes; a build with fewer packed weights keeps its faster layouts
_segments = weakref.WeakSet["Segment"]()
_log = logging.getLogger(__name__)


@dataclass
class _Loaded:
    build: Build
    instance: Instance
    packed: dict[int, weakref.ref[Any]]  # the arguments that are in the build, by position
    record: Snapshot | GpuSnapshot | Versions
    is_first: bool
    could_share: bool  # it has layouts of its own, and could do without
    calls: int = 0

    def changed(self, args: Sequence[Any]) -> list[int]:
        found = self.record.changed([args[n] for n in self.packed], self.build.model.threads)
        return [list(self.packed)[n] for n in found]

    @property
    def is_orphaned(self) -> bool:
        return any(x() is None for x in self.packed.values())

    def worth_sharing(self) -> dict[int, Any]:
        """Return the packed arguments if sharing them would save much memory, and else none."""
        is_large = sum(weight.size for weight in self.build.weights) > _MOST_UNSHARED
        weights = {n: x() for n, x in self.packed.items()}
        return weights if is_large and self.could_share and not self.is_orphaned else {}


class Segment:
    def __init__(
        self,
        module: GraphModule,
        symbols: Symbols,
        builder: Builder,
        weights: Collection[int] = (),
        updates: Mapping[int, int] | None = None,
    ) -> None:
        """Prepare a module. Raise a `TilewrightError` if any of it cannot be imported.

        `updates` has the argument that each of some results replaces, and so may overwrite.
        """
        self._eager, self._symbols, self._builder = module, symbols, builder
        self._weights, self._updates = weights, updates or {}
        (results,) = module.graph.output_node().args
        self._finishers = [finisher(node.meta.get("val"), symbols) for node in results]
        self._graph = _decomposed(module)
        # With records, all weights are packed, so that they serve `freeze` and `from_torch` too.
        self._tables = [] if builder.db else separate_tables(self._graph.graph, weights)
        nodes = self._graph.graph.find_nodes(op="placeholder")
        self._is_free = bool(free_symbols([node.meta["val"] for node in nodes])) and self._imports()
        if not self._is_free:  # only to find out now what it refuses
            Instance(self._graph, symbols.fixed(symbols.first), (), ()).module({})
        is_on_gpu = any(getattr(node.meta["val"], "is_cuda", False) for node in nodes)
        self._target = (is_on_gpu and gpu_target()) or "host"
        self._snapshot = GpuSnapshot if is_on_gpu else Snapshot
        used = {n: nodes[n] for n in weights if nodes[n].users}
        small = {n for n, node in used.items() if is_small(node.meta["val"])}
        reused = {n for n, node in used.items() if is_reused(node, self._count)}
        packs_all = builder.freeze or builder.db
        self._packed = [n for n in used if packs_all or n in small | reused]
        # Only with many rows does a layout of its own make a product faster.
        self._prefers_sharing = used.keys() > small and reused <= small
        self._builds = Builds[_Loaded](_MOST_BUILDS, compile_lock)
        _segments.add(self)

    def run(self, values: Values, *given: Any) -> list[Any]:
        args = *given, *[given[n] for n in self._tables]
        loaded = self._builds.find(self._key(values, args))
        if loaded is None or loaded.changed(args):
            with compile_lock:
                loaded = self._current(values, args)
        loaded.calls += 1
        model, weights, in_place = loaded.build
        inputs = loaded.instance.inputs(values, args) + weights
        try:
            if self._target == "host":
                results = run_on_cpu(model, inputs, in_place)
            else:
                results = run_in_stream(model, inputs)
        except TilewrightError:  # such as a bad index, for which PyTorch has an error of its own
            results = self._eager(*given)
            if in_place:  # PyTorch may have been given what the run had half overwritten
                raise
            return list(results)
        return [finish(x, values) for finish, x in zip(self._finishers, results, strict=True)]

    def _imports(self) -> bool:
        """Return whether the graph can be imported with its sizes left free."""
        try:
            Instance(self._graph, self._symbols.free(), (), ()).module({})
        except TilewrightError as error:
            _log.info("A graph is built for each of its sizes. %s", error)
            return False
        return True

    def _count(self, size: Any) -> int:
        is_known = not has_free_unbacked_symbols(size)
        return self._symbols.value_of(size, self._symbols.first) if is_known else 1 << 62

    def _key(self, values: Values, args: Sequence[Any]) -> tuple[Values, tuple[int, ...]]:
        return () if self._is_free else values, tuple([id(args[n]) for n in self._packed])

    def _current(self, values: Values, args: Sequence[Any]) -> _Loaded:
        is_first = not self._drop_outdated(values, args)

        def make() -> _Loaded:
            weights = {n: args[n] for n in self._packed}
            large = {id(x) for x in weights.values() if not is_small(x)}
            sharers = [segment for segment in list(_segments) if segment._share(large)]
            return self._loaded(values, weights, is_first, self._prefers_sharing or bool(sharers))

        return self._builds.get(self._key(values, args), make)

    def _share(self, wanted: set[int]) -> bool:
        """Return whether a build has packed any weights with these ids, which another now wants.

        A build that has much memory in layouts of its own is made again, in the shared one.
        """
        keys = [key for key, _ in self._builds.items() if wanted.intersection(key[1])]
        for key in keys:
            if weights := dict(self._builds.items())[key].worth_sharing():
                self._builds.drop(key)
                self._builds.get(key, partial(self._loaded, key[0], weights, True, True))
        return bool(keys)

    def _drop_outdated(self, values: Values, args: Sequence[Any]) -> bool:
        """Drop any build that these weights replace, and return whether there was one.

        Weights that keep changing are no longer packed, and nor are any if there are too many sets.
        """
        key, builds = self._key(values, args), dict(self._builds.items())
        gone = (k for k, loaded in builds.items() if loaded.is_orphaned)
        old_key = key if key in builds else next(gone, key)
        if (old := builds.get(old_key)) is None:
            if len({weights for _, weights in builds}) >= _MOST_BUILDS:
                self._pack_only([])
            return False
        replaced = [n for n, a, b in zip(old.packed, old_key[1], key[1], strict=False) if a != b]
        if changed := {*old.changed(args), *replaced}:
            self._builds.drop(old_key)
            if not old.is_first and old.calls < _STEADY_CALLS:
                self._pack_only([n for n in self._packed if n not in changed])
        return bool(changed)

    def _loaded(
        self, values: Values, weights: Mapping[int, torch.Tensor], is_first: bool, shares: bool
    ) -> _Loaded:
        record = (Versions if self._builder.freeze else self._snapshot)(list(weights.values()))
        sizes = self._symbols.free() if self._is_free else self._symbols.fixed(values)
        instance = Instance(self._graph, sizes, self._weights, weights)
        inputs = {position: n for n, position in enumerate(instance.tensors)}
        updates = {n: inputs[old] for n, old in self._updates.items() if old in inputs}
        # Weights that have changed once will change again, so their builds are not kept on disk.
        key = instance.key(weights) if is_first else None
        can_share = self._target == "host" and not self._builder.db  # records choose the layouts
        module, shares = partial(instance.module, weights), shares and can_share
        build = self._builder.build(Request(module, key, self._target, updates, shares))
        held = {n: weakref.ref(x) for n, x in weights.items()}
        return _Loaded(build, instance, held, record, is_first, can_share and not shares)

    def _pack_only(self, packed: list[int]) -> None:
        self._packed, self._builds = packed, Builds(_MOST_BUILDS, compile_lock)


def _decomposed(module: GraphModule) -> GraphModule:
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    try:
        with torch.fx.traceback.preserve_node_meta():
            run = torch.fx.Interpreter(module).run
            return make_fx(lambda *args: run(*args), decompositions(), "fake")(*examples)
    except Exception as error:  # a decomposition may refuse in any way what its operator accepts
        raise TilewrightError("PyTorch cannot decompose it.") from error
