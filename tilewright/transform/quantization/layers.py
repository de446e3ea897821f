"""A layer is a part of a model whose precision can be chosen. Most have constant weights."""

import abc
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilewright.ir import Constant, IRModule
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Call, Value, Var, tensor_type
from tilewright.ir.index import Dim
from tilewright.ir.sizes import typical
from tilewright.ir.traverse import arguments, bindings
from tilewright.ops import elementwise as ew
from tilewright.ops import linear, movement
from tilewright.transform.quantization.exact_halves import as_half
from tilewright.transform.quantization.product import Quantized

# A layer with fewer weights, or shorter sums, takes less time than converting its input would.
_FEWEST_WEIGHTS, _SHORTEST_SUM = 1024, 16
DISTURBANCE = 0.03  # of each element, which is about the error of the coarser variants


class Use:
    """A use is a part of a layer that can be disturbed alone, to see whether that has an effect."""


@dataclass(eq=False)
class Layer(abc.ABC):
    name: str  # the model's first node for it
    position: int  # among the model's layers of its kind

    @property
    @abc.abstractmethod
    def key(self) -> str:
        """Return the layer's name in plans."""

    @property
    @abc.abstractmethod
    def uses(self) -> Sequence[Use]: ...

    @property
    @abc.abstractmethod
    def shape(self) -> str:
        """Return the layer's sizes, as users are shown them."""

    @property
    @abc.abstractmethod
    def workload(self) -> object:
        """Return a value that is equal for layers that should take equally long."""


@dataclass(frozen=True)
class Columns(Use):
    """One call of a layer, or a slice of that call's columns, such as Q of a merged QKV."""

    result: Var
    columns: range


@dataclass(eq=False)
class WeightLayer(Layer):
    """All the calls of `matmul` or `conv` that share one tensor of weights."""

    source: Constant
    half: Constant | None  # the same weights in a half type, as a decoder's may be stored
    rows: Dim = 0  # of all its calls
    parts: list[Columns] = field(default_factory=list)
    prepared: dict[str, Quantized] = field(default_factory=dict)  # the weights, by variant

    @cached_property
    def key(self) -> str:
        """Return the layer's name in plans. Its position tells layers of equal weights apart."""
        data = np.ascontiguousarray(self.source.data)
        return f"{hashlib.sha256(data.view(np.uint8).data).hexdigest()[:16]}.{self.position}"

    @property
    def uses(self) -> Sequence[Use]:
        return self.parts

    @property
    def shape(self) -> str:
        return "×".join(map(str, self.source.data.shape))

    @property
    def workload(self) -> object:
        return typical(self.rows), self.source.data.shape

    @property
    def weights(self) -> np.ndarray:
        return self.source.data.astype("float32", copy=False)

    @property
    def window(self) -> tuple[int, ...]:
        """Return the window of a convolution. A product has none."""
        return tuple(self.source.data.shape[2:])

    @property
    def summed(self) -> tuple[int, ...]:
        """Return the axes of the weights that each sum runs over."""
        return tuple(range(1, self.source.data.ndim)) if self.window else (0,)

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def depth(self) -> int:
        return math.prod(self.source.data.shape[d] for d in self.summed)

    @property
    def columns(self) -> int:
        return int(self.source.data.size) // self.depth


def find_weight_layers(module: IRModule) -> list[WeightLayer]:
    layers, readers = dict[Constant, WeightLayer](), defaultdict[Value, list[Binding]](list)
    has_cache = any(tie.axis is not None for tie in module.state)
    for binding in bindings(module.main.body):
        for value in arguments(binding.node):
            readers[value].append(binding)
    for binding in bindings(module.main.body):
        match call := binding.node:
            case Call(linear.matmul | linear.conv, (_, Constant(data) as weights)):
                result, is_conv = tensor_type(binding.var), call.op is linear.conv
                is_dense = call.attrs["groups"] == 1 if is_conv else data.ndim == 2
                is_float = result.dtype == "float32" and "float" in data.dtype.name
                if is_dense and is_float and data.size >= _FEWEST_WEIGHTS:
                    name = next(iter(binding.origin), f"layer {len(layers) + 1}")
                    half = as_half(weights) if has_cache else None
                    layer = layers.setdefault(
                        weights, WeightLayer(name, len(layers), weights, half)
                    )
                    layer.rows += ix.product(result.shape) // layer.columns
                    cuts = [0, *([] if is_conv else _cuts(binding.var, readers)), layer.columns]
                    parts = itertools.starmap(range, itertools.pairwise(cuts))
                    layer.parts += [Columns(binding.var, part) for part in parts if part]
    deep = (layer for layer in layers.values() if layer.depth >= _SHORTEST_SUM)
    return [layer for layer in deep if np.isfinite(layer.weights).all()]


def _cuts(result: Var, readers: Mapping[Value, Sequence[Binding]]) -> list[int]:
    """Return the columns at which the slices that read a product divide it."""
    match readers[result]:
        case [Binding(biased, Call(ew.add, (_, Constant())))] if biased.type == result.type:
            result = biased
    starts, last = set[int](), len(tensor_type(result).shape) - 1
    for reader in readers[result]:
        match reader.node:
            case Call(movement.slice_, _, {"axis": axis, "start": int(start)}) if axis == last:
                starts.add(start)
    return sorted(starts)[1:]
