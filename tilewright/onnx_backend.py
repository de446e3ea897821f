"""Implements ONNX's backend protocol: `prepare`, `run_model`, `run_node` and `supports_device`.

A model is compiled at its first run, with default schedules, for those shapes. Where a small input
decides a shape, it is compiled for that value too. It is never specialised on other data.
"""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tilewright.compiler.building import build
from tilewright.errors import TilewrightError, listed
from tilewright.frontend.onnx.importer import import_file, surveyed
from tilewright.frontend.onnx.reader import ModelFile
from tilewright.ir import BlockBuilder, Var
from tilewright.ir.graph import Value
from tilewright.ir.traverse import arguments
from tilewright.runtime.builds import Builds
from tilewright.runtime.feeds import by_position
from tilewright.runtime.model import Model

__all__ = ["prepare", "run_model", "run_node", "supports_device"]

_LONGEST_SHAPE = 32  # an input with more elements is data
_BUILDS_KEPT = 16  # each has its own copy of the weights


class _NewlyFixed(Exception):
    """The inputs named in `args` decide a shape, so the import starts again with their values."""


class _Prepared(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        # A copy, since the caller may edit its own before a later run builds from it.
        model = deepcopy(ModelFile(model).proto)
        self._proto, self._options = model, options
        weights = {tensor.name for tensor in model.graph.initializer}
        self._names = [value.name for value in model.graph.input if value.name not in weights]
        self._defaults = [value.name for value in model.graph.input if value.name in weights]
        self._fixed = frozenset[str]()  # the inputs that are known to decide a shape
        self._builds = Builds[Model](_BUILDS_KEPT)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        names = self._names
        if isinstance(inputs, Mapping):
            names = names + [name for name in self._defaults if name in inputs]
            inputs = by_position(names, inputs)
        inputs = inputs if isinstance(inputs, Sequence) else [inputs]
        if len(inputs) != len(names):
            raise TilewrightError(f"The model takes, in order: {listed(self._names)}.")
        feeds = dict(zip(names, map(_array, inputs), strict=True))
        model = self._model_for(feeds)
        outputs = model.run({info.name: feeds[info.name] for info in model.inputs})
        return base.namedtupledict("Outputs", [info.name for info in model.outputs])(*outputs)

    def _model_for(self, feeds: Mapping[str, np.ndarray]) -> Model:
        while True:
            fixed = self._fixed & feeds.keys()
            key = [(n, x.shape, n in fixed and x.tobytes()) for n, x in feeds.items()]
            try:
                return self._builds.get(key, partial(self._build, feeds, fixed))
            except _NewlyFixed as found:
                self._fixed = self._fixed.union(found.args)

    def _build(self, feeds: Mapping[str, np.ndarray], fixed: Collection[str]) -> Model:
        def fix_sources(builder: BlockBuilder, value: Value) -> None:
            names = _sources(builder, value)
            if names and all(n in feeds and feeds[n].size <= _LONGEST_SHAPE for n in names):
                raise _NewlyFixed(*names)

        proto = deepcopy(self._proto) if fixed else self._proto
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(feeds[n], n) for n in fixed)
        shapes = {name: x.shape for name, x in feeds.items() if name not in fixed}
        surveyed(file := ModelFile(proto))
        return build(import_file(file, shapes, {}, fix_sources), **self._options)


def _array(value: Any) -> np.ndarray:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if (isinstance(value, list) and value and isinstance(value[0], np.ndarray)) or value is None:
        raise TilewrightError(
            "An input is not a tensor. Sequences and optionals are not supported."
        )
    try:
        return np.asarray(value)
    except ValueError as error:
        raise TilewrightError("An input has rows of different lengths. Give an array.") from error


def _sources(builder: BlockBuilder, value: Value) -> set[str]:
    """Return the names of the parameters that a value is computed from."""
    seen, waiting = {value}, [value]
    while waiting:
        if node := builder.node_of(waiting.pop()):
            waiting += set(arguments(node)) - seen
            seen.update(arguments(node))
    return {v.name for v in seen if isinstance(v, Var) and not builder.node_of(v)}


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """Return a runnable model. The options `db`, `threads` and `math` are passed to `build`."""
    if not supports_device(device):
        raise TilewrightError(f"The device {device!r} is not supported. Use 'CPU'.")
    return _Prepared(model, {k: v for k, v in options.items() if k in ("db", "threads", "math")})


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> Any:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", **options: Any
) -> Any:
    if len(inputs) != len(names := list(filter(None, node.input))):
        raise TilewrightError(f"The node takes, in order: {listed(names)}.")
    feeds = dict(zip(names, map(_array, inputs), strict=True))
    kinds = {name: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
    graph = onnx.helper.make_graph(
        [node],
        "node",
        [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    version = options.get("opset_version", onnx.defs.onnx_opset_version())
    opset = onnx.helper.make_opsetid("", version)
    return run_model(onnx.helper.make_model(graph, opset_imports=[opset]), feeds, device, **options)
