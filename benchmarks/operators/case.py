"""Describes a case as a tree of nodes, and makes its model in each form.

A shape is written as text. A letter before a size, as in "1 64 h56 w56", names a size that is free
in the form `free`. No tensor is drawn until a model is made, so a table of cases costs nothing.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

Shape = tuple[int, ...]
Draw = Callable[[np.random.Generator, Shape], np.ndarray]
FORMS = "alone", "between", "last", "free"
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Tensor:
    """An input of the model, or a constant, with the distribution of its values."""

    text: str
    draw: Draw
    dtype: str = "float32"
    is_constant: bool = False
    is_image: bool = False  # convolutions may give it, and take the case's first result

    @property
    def sizes(self) -> list[tuple[str, int]]:
        return [(name, int(size)) for name, size in re.findall(r"([a-z]*)(\d+)", self.text)]


def normal(text: str, dtype: str = "float32", scale: float = 1) -> Tensor:
    return Tensor(text, lambda random, shape: scale * random.standard_normal(shape, "f"), dtype)


def uniform(text: str, low: float, high: float, dtype: str = "float32") -> Tensor:
    return Tensor(text, lambda random, shape: random.uniform(low, high, shape), dtype)


def integers(text: str, high: int, dtype: str = "int64", low: int = 0) -> Tensor:
    return Tensor(text, lambda random, shape: random.integers(low, high, shape), dtype)


def flags(text: str) -> Tensor:
    return integers(text, 2, "bool")


def codes(text: str, dtype: str = "uint8") -> Tensor:
    """Return 8-bit values. Signed ones have 7 bits, or ONNX Runtime would saturate on AVX2."""
    return integers(text, 256, dtype) if dtype == "uint8" else integers(text, 64, dtype, -64)


def constant(tensor: Tensor) -> Tensor:
    return replace(tensor, is_constant=True)


def weight(text: str, dtype: str = "float32") -> Tensor:
    """Return a constant that is scaled so that a product by it keeps its input's magnitude."""
    sizes = [int(size) for size in text.split()]
    return constant(normal(text, dtype, math.prod(sizes[1:]) ** -0.5))


def image(x: Tensor | str) -> Tensor:
    return replace(normal(x) if isinstance(x, str) else x, is_image=True)


class Node:
    """An operator with its inputs: tensors, other nodes, literal constants, or None."""

    def __init__(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> None:
        self.domain, _, self.op = op.replace("ms.", f"{MICROSOFT}.").rpartition(".")
        self.inputs, self.outputs, self.attributes = inputs, outputs, attributes

    def walk(self) -> Iterator[Any]:
        yield self
        for x in self.inputs:
            yield from x.walk() if isinstance(x, Node) else [x]


class Case(Node):
    """The last node of a model. Its name is the operator, and any kind after a slash.

    `version` is the model's opset. `tolerance` is relative to the largest result, and is None for
    random results. A case that is marked `last` is also timed as a network's last layer, whose
    input and output differ in layout.
    """

    def __init__(
        self,
        name: str,
        *inputs: Any,
        version: int = 21,
        tolerance: float | None = 1e-4,
        last: bool = False,
        **attributes: Any,
    ) -> None:
        super().__init__(name.partition("/")[0], *inputs, **attributes)
        self.name, self.version, self.tolerance = name, version, tolerance
        tensors = [x for x in self.walk() if isinstance(x, Tensor)]
        self.free = {name: size for x in tensors for name, size in x.sizes if name}
        has_form = True, any(x.is_image for x in tensors), last, self.free
        self.forms = [form for form, has in zip(FORMS, has_form, strict=True) if has]


class Problem(NamedTuple):
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    dims: dict[str, tuple[int, int]]


def problem(case: Case, form: str, result: np.ndarray | None = None) -> Problem:
    """Return a case's model in one form. The form `between` needs the result of the case alone."""
    graph = _Graph(form)
    outputs = graph.add(case)
    if form == "between":
        outputs[0] = graph.convolved(outputs[0], result.shape, result.dtype.name)
    proto = helper.make_graph(
        graph.nodes,
        case.name,
        graph.inputs,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        graph.constants,
        value_info=[
            helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.constants
        ],
    )
    opsets = [helper.make_opsetid("", case.version), helper.make_opsetid(MICROSOFT, 1)]
    dims = {name: (max(size // 4, 1), 16 * size) for name, size in case.free.items()}
    model = helper.make_model(proto, opset_imports=opsets, ir_version=11)
    return Problem(model, graph.feeds, dims if form == "free" else {})


class _Graph:
    def __init__(self, form: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.feeds: dict[str, np.ndarray] = {}
        self._form, self._random = form, np.random.default_rng(0)
        self._names = (f"v{n}" for n in count())

    def add(self, node: Node) -> list[str]:
        inputs = [self._value(x) for x in node.inputs]
        outputs = [next(self._names) for _ in range(node.outputs)]
        made = helper.make_node(node.op, inputs, outputs, domain=node.domain, **node.attributes)
        self.nodes.append(made)
        return outputs

    def convolved(self, x: str, shape: Sequence[int], dtype: str) -> str:
        """Add a 1×1 convolution. It is a weighted mean, so values stay in an operator's domain."""
        channels, taps = shape[1], [1] * (len(shape) - 2)
        others = self._random.dirichlet(np.ones(channels), channels)
        mixer = (0.9 * np.eye(channels)[::-1] + 0.1 * others).reshape(channels, channels, *taps)
        if dtype == "uint8":
            coding, w = (1.0, np.uint8(128)), np.int8(np.round(64 * mixer))
            return self.add(Node("QLinearConv", x, *coding, w, 1 / 64, np.int8(0), *coding))[0]
        floats = x if dtype == "float32" else Node("Cast", x, to=onnx.TensorProto.FLOAT)
        return self.add(Node("Conv", floats, np.float32(mixer)))[0]

    def _value(self, x: Any) -> str:
        if x is None or isinstance(x, str):
            return x or ""
        if isinstance(x, Node):
            return self.add(x)[0]
        if not isinstance(x, Tensor):
            array = np.asarray(x)
            return self._constant(np.float32(array) if array.dtype == np.float64 else array)
        shape = tuple(size for _, size in x.sizes)
        array = np.asarray(x.draw(self._random, shape)).astype(x.dtype, order="C")
        if x.is_constant:
            return self._constant(array)
        name = next(self._names)
        declared = [free if free and self._form == "free" else size for free, size in x.sizes]
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, dtype, declared))
        self.feeds[name] = array
        follows_convolution = x.is_image and self._form in ("between", "last")
        return self.convolved(name, shape, x.dtype) if follows_convolution else name

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array), next(self._names)))
        return self.constants[-1].name
