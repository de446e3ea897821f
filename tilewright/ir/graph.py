"""The graph level: functions over whole tensors.

A body is a flat list of bindings whose arguments are variables or constants; only control flow
nests. Nodes compare by identity, so nothing recurses along the graph.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.ir import te
from tilewright.ir.index import Dim, Symbol
from tilewright.ir.prim import PrimFunc
from tilewright.ir.types import ANY_DEVICE, TensorType, Type, VirtualDevice


@dataclass(frozen=True, eq=False)
class Var:
    name: str
    type: Type


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor known at build time. An array of objects holds dimensions, and counts as int64."""

    data: np.ndarray

    @property
    def is_symbolic(self) -> bool:
        return bool(self.data.dtype == object)

    @property
    def type(self) -> TensorType:
        return TensorType(self.data.shape, "int64" if self.is_symbolic else self.data.dtype.name)


@dataclass(frozen=True)
class GlobalVar:
    name: str


Value: TypeAlias = Var | Constant


@dataclass(frozen=True, eq=False)
class Operator:
    """A named function from tensors, and keyword attributes, to tensor expressions."""

    name: str
    define: Callable[..., te.Tensor | Sequence[te.Tensor]]

    def __call__(self, *args: Value, **attrs: Any) -> Call:
        return Call(self, args, attrs)


class Intrinsic(enum.Enum):
    CALL_TIR = "call_tir"
    ON_DEVICE = "on_device"
    DEVICE_COPY = "device_copy"
    BIND_DIM = "bind_dim"


@dataclass(frozen=True, eq=False)
class Call:
    op: Operator | Intrinsic | GlobalVar
    args: tuple[Value, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Tuple:
    fields: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class TupleGetItem:
    value: Value
    index: int


@dataclass(frozen=True, eq=False)
class If:
    condition: Value
    then: Block
    otherwise: Block


@dataclass(frozen=True, eq=False)
class While:
    """`state` starts as `initial`. While `condition` gives true, `body` gives (next state, rows).

    The result is (last state, stacks): each of the tuple of rows, stacked over all the turns.
    `trips` is their number: a size that is certain, or a symbol, which the loop binds.
    """

    state: Var
    initial: Value
    condition: Block
    body: Block
    trips: Dim = 0


Node: TypeAlias = Call | Tuple | TupleGetItem | If | While


@dataclass(frozen=True, eq=False)
class Binding:
    var: Var
    node: Node
    origin: tuple[str, ...] = ()  # the model's own names for the nodes this came from


@dataclass(frozen=True, eq=False)
class Block:
    bindings: tuple[Binding, ...]
    result: Value


@dataclass(frozen=True, eq=False)
class Function:
    params: tuple[Var, ...]
    body: Block
    output_names: tuple[str, ...] = ()
    device: VirtualDevice = ANY_DEVICE


@dataclass(frozen=True)
class Source:
    """The file that a module came from, and the choices that fixed its shapes."""

    path: str
    digest: str
    shapes: Mapping[str, Sequence[int]]
    dims: Mapping[str, int | Sequence[int] | str]


@dataclass(frozen=True, eq=False, repr=False)
class IRModule:
    """Graph functions and `PrimFunc`s under global names. A model starts at `main`."""

    functions: Mapping[str, Function | PrimFunc]
    source: Source | None = None
    operators: Mapping[str, str] = field(default_factory=dict)  # of the imported nodes, by name

    @property
    def main(self) -> Function:
        function = self.functions.get("main")
        if not isinstance(function, Function):
            raise TilewrightError("The module has no graph function called 'main'. Add one.")
        return function

    def kernel(self, node: Node) -> PrimFunc | None:
        """The `PrimFunc` that a node calls, if it is a `call_tir`."""
        if not (isinstance(node, Call) and node.op is Intrinsic.CALL_TIR):
            return None
        func = self.functions[node.attrs["func"].name]
        assert isinstance(func, PrimFunc)
        return func

    def __repr__(self) -> str:
        from tilewright.ir.printer import format_module

        return format_module(self)


def call_tir(func: GlobalVar, args: Sequence[Value], out_type: Type) -> Call:
    """Call a `PrimFunc`: pure in the graph, while the kernel writes to buffers made for it."""
    return Call(Intrinsic.CALL_TIR, tuple(args), {"func": func, "out_type": out_type})


def on_device(value: Value, device: VirtualDevice) -> Call:
    """Pin a value to a device. What is computed with it follows, as far as other pins allow."""
    return Call(Intrinsic.ON_DEVICE, (value,), {"device": device})


def device_copy(value: Value, device: VirtualDevice) -> Call:
    """Move a value to a device. No pin reaches across a copy, and a needless one is dropped."""
    return Call(Intrinsic.DEVICE_COPY, (value,), {"device": device})


def bind_dim(symbol: Symbol, scalar: Value, problem: str = "") -> Call:
    """Give a dimension the value of an integer that is known only at run time.

    Outside the symbol's range the run fails, and `problem` says what that means.
    """
    return Call(Intrinsic.BIND_DIM, (scalar,), {"symbol": symbol, "problem": problem})


def tensor_type(value: Value) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise TilewrightError("A tensor is needed here, not a tuple. Pick one of its fields.")
    return value.type


def is_on_gpu(value: Value) -> bool:
    """Once devices are planned."""
    return value.type.device.kind == "cuda"
