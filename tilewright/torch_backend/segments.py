"""Runs a part of a graph as one build, and builds it again when its packed weights change."""

import math
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from tilewright.errors import TilewrightError
from tilewright.frontend.torch.importer import decompositions, import_graph
from tilewright.frontend.torch.node import as_real
from tilewright.ir import IRModule
from tilewright.runtime.builds import Builds
from tilewright.runtime.model import Model, loaded
from tilewright.torch_backend.devices import gpu_target, run_in_stream, run_on_cpu
from tilewright.torch_backend.snapshots import GpuSnapshot, Snapshot, Versions

_aten = torch.ops.aten
_LOOKUPS = {_aten.embedding, _aten.index, _aten.index_select, _aten._embedding_bag_forward_only}
_PRODUCTS = {_aten.linear, _aten.matmul, _aten.mm, _aten.addmm, _aten.bmm}
_SMALL_WEIGHT = 1 << 18  # bytes; comparing fewer costs about as much as passing an input
_FEWEST_USES = 24  # of each element in a call, for packing to gain more than comparing costs
_STEADY_CALLS = 100  # weights that change sooner than this do not repay a build
_MOST_INSTANCES = 64  # of one graph, which every layer of one class may share


@dataclass(frozen=True)
class Policy:
    build: Callable[[IRModule, str], Model]  # given a target
    freeze: bool
    has_records: bool  # records serve only if the same weights are packed as when they were tuned


def is_weight(x: torch.Tensor) -> bool:
    """Return whether a tensor may be packed. One made in inference mode counts no writes."""
    is_held = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
    return is_held and not x.is_inference() and not x.is_complex()


@dataclass
class _Build:
    model: Model
    packed: list[int]  # the arguments that are in the model
    inputs: list[int]
    held: list[weakref.ref[Any]]  # the packed arguments, to tell when they are gone
    record: Snapshot | GpuSnapshot | Versions
    is_first: bool
    calls: int = 0

    def changed(self, args: Sequence[torch.Tensor]) -> list[int]:
        found = self.record.changed([args[n] for n in self.packed], self.model.threads)
        return [self.packed[n] for n in found]


class Segment:
    def __init__(self, module: GraphModule, weights: Collection[int], policy: Policy) -> None:
        """Prepare a module. Raise a `TilewrightError` if any of it cannot be imported."""
        self._eager, self._policy = module, policy
        (results,) = module.graph.output_node().args
        self._finishers = [_finisher(node.meta.get("val")) for node in results]
        self._graph = _decomposed(module)
        import_graph(self._graph, {})  # only to find out now what it refuses
        nodes = self._graph.graph.find_nodes(op="placeholder")
        is_on_gpu = any(getattr(node.meta["val"], "is_cuda", False) for node in nodes)
        self._target = (is_on_gpu and gpu_target()) or "host"
        self._run = run_in_stream if is_on_gpu else run_on_cpu
        self._snapshot = GpuSnapshot if is_on_gpu else Snapshot
        packs_all = policy.freeze or policy.has_records
        self._packed = [n for n in weights if packs_all or _repays_packing(nodes[n])]
        self._builds = Builds[_Build](_MOST_INSTANCES, compile_lock)

    def run(self, *args: torch.Tensor) -> list[Any]:
        build = self._builds.find(self._instance(args))
        if build is None or build.changed(args):
            with compile_lock:
                is_first = not self._drop_outdated(args)
                build = self._builds.get(self._instance(args), partial(self._built, args, is_first))
        build.calls += 1
        try:
            results = self._run(build.model, [as_real(args[n]) for n in build.inputs])
        except TilewrightError:  # such as a bad index, for which PyTorch has an error of its own
            return list(self._eager(*args))
        return [finish(x) for finish, x in zip(self._finishers, results, strict=True)]

    def _instance(self, args: Sequence[torch.Tensor]) -> tuple[int, ...]:
        return tuple([id(args[n]) for n in self._packed])

    def _drop_outdated(self, args: Sequence[torch.Tensor]) -> bool:
        """Drop any build that these weights replace, and return whether there was one.

        Weights that keep changing are no longer packed, and nor are any if there are too many sets.
        """
        key, builds = self._instance(args), dict(self._builds.items())
        gone = (k for k, build in builds.items() if any(x() is None for x in build.held))
        old_key = key if key in builds else next(gone, key)
        if (old := builds.get(old_key)) is None:
            if len(builds) >= _MOST_INSTANCES:
                self._pack_only([])
            return False
        replaced = [n for n, a, b in zip(old.packed, old_key, key, strict=False) if a != b]
        if changed := {*old.changed(args), *replaced}:
            self._builds.drop(old_key)
            if not old.is_first and old.calls < _STEADY_CALLS:
                self._pack_only([n for n in self._packed if n not in changed])
        return bool(changed)

    def _built(self, args: Sequence[torch.Tensor], is_first: bool) -> _Build:
        weights = {n: args[n] for n in self._packed}
        record = (Versions if self._policy.freeze else self._snapshot)(list(weights.values()))
        return _Build(
            loaded(self._policy.build(import_graph(self._graph, weights), self._target)),
            self._packed,
            [n for n in range(len(args)) if n not in weights],
            list(map(weakref.ref, weights.values())),
            record,
            is_first,
        )

    def _pack_only(self, packed: list[int]) -> None:
        self._packed, self._builds = packed, Builds(_MOST_INSTANCES, compile_lock)


def _decomposed(module: GraphModule) -> GraphModule:
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    try:
        with torch.fx.traceback.preserve_node_meta():
            run = torch.fx.Interpreter(module).run
            return make_fx(lambda *args: run(*args), decompositions(), "fake")(*examples)
    except Exception as error:  # a decomposition may refuse in any way what its operator accepts
        raise TilewrightError("PyTorch cannot decompose it.") from error


def _repays_packing(weight: Node) -> bool:
    """Return whether a call uses a weight so often that comparing its bytes costs little."""
    example = weight.meta["val"]
    return bool(example.nbytes < _SMALL_WEIGHT or _uses(weight) >= _FEWEST_USES * example.numel())


def _uses(weight: Node) -> float:
    """Estimate how many operations read a weight. A reader of no known kind counts as endless."""
    total = 0.0
    for user in weight.users:
        packet = getattr(user.target, "overloadpacket", None)
        if packet in _PRODUCTS:
            left = user.args[packet is _aten.addmm].meta["val"]
            total += user.meta["val"].numel() * left.shape[-1]
        elif packet is _aten.convolution:
            image = user.args[0] if user.args[6] else user  # a transposed one works per input pixel
            total += image.meta["val"].numel() * math.prod(weight.meta["val"].shape[1:])
        elif getattr(user.target, "is_view", False) or user.target is operator.getitem:
            total += _uses(user)
        elif packet not in _LOOKUPS:
            return math.inf
    return total


def _finisher(traced: Any) -> Callable[[torch.Tensor], Any]:
    """Return a function that gives a dense result PyTorch's strides, or makes it a number."""
    if isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool):
        return lambda result: result.item()
    if not isinstance(traced, torch.Tensor) or traced.layout != torch.strided:
        raise TilewrightError("Tilewright has no kernel for it.")
    finish = _in_layout(traced)
    return (lambda x: finish(torch.view_as_complex(x))) if traced.is_complex() else finish


def _in_layout(traced: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    if not free_symbols(traced):
        return partial(_strided, strides=tuple(map(int, traced.stride())), device=traced.device)
    # Of sizes that depend on data, only the order of the axes in memory is known.
    order = list(traced.dim_order())
    if order == sorted(order):
        return lambda result: result.to(traced.device)
    return lambda x: torch.empty_permuted(
        x.shape, order, dtype=x.dtype, device=traced.device
    ).copy_(x)


def _strided(result: torch.Tensor, strides: tuple[int, ...], device: torch.device) -> torch.Tensor:
    result = result if result.device == device else result.to(device)
    if result.stride() == strides:
        return result
    if all(
        a == b or n == 1 for a, b, n in zip(result.stride(), strides, result.shape, strict=True)
    ):
        return result.as_strided_(result.shape, strides)
    strided = torch.empty_strided(result.shape, strides, dtype=result.dtype, device=device)
    once = tuple(slice(None if stride else 1) for stride in strides)
    strided[once] = result[once]
    return strided
