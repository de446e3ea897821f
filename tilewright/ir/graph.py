"""The graph level of the IR has functions over whole tensors.

A body is a flat list of bindings whose arguments are variables or constants; only control flow
nests. Nodes compare by identity, so nothing recurses along the graph.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.ir import te
from tilewright.ir.index import Dim, Shape, Symbol
from tilewright.ir.prim import PrimFunc
from tilewright.ir.streams import Stream
from tilewright.ir.text import as_text
from tilewright.ir.types import ANY_DEVICE, TensorType, Type, VirtualDevice
from tilewright.options.cuts import Cut


@dataclass(frozen=True, eq=False)
class Var:
    name: str
    type: Type


class WeightInput(Var):
    """A weight input is a layer's weight that each run is given, and reads where it lies."""


@dataclass(frozen=True, eq=False)
class Constant:
    """A constant is a tensor known at build time. An array of objects holds int64 dimensions."""

    data: np.ndarray

    @property
    def is_symbolic(self) -> bool:
        return bool(self.data.dtype == object)

    @cached_property
    def type(self) -> TensorType:
        return TensorType(self.data.shape, "int64" if self.is_symbolic else self.data.dtype.name)


class Parameter(Constant):
    """A parameter is a constant that kernels read from memory, even if it is a single number."""


@dataclass(frozen=True)
class GlobalVar:
    name: str


Value: TypeAlias = Var | Constant


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator is a named function from tensors and keyword attributes to tensor expressions."""

    name: str
    define: te.Definition

    def __call__(self, *args: Value, **attrs: Any) -> Call:
        return Call(self, args, attrs)


class Intrinsic(enum.Enum):
    CALL_TIR = "call_tir"
    ON_DEVICE = "on_device"
    DEVICE_COPY = "device_copy"
    BIND_DIM = "bind_dim"
    APPEND = "append"
    FILL = "fill"
    DRAW_KEY = "draw_key"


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
    """A loop runs `body`, which gives (next state, rows), while `condition` gives true.

    `state` starts as `initial`. The result is the last state, and each row stacked over all the
    iterations. `trips` is their number: a size that is certain, or a symbol that the loop binds.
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
    """A source is the file that a module came from, and the choices that it was imported with."""

    path: str
    digest: str
    shapes: Mapping[str, Sequence[int]]
    dims: Mapping[str, int | Sequence[int] | str]
    state: Mapping[str, str] = field(default_factory=dict)
    read: Sequence[str] = ()
    padding: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Return the choices as a config file would give them."""
        more = {"state": self.state, "read": list(self.read), "padding": self.padding}
        return {"shapes": self.shapes, "dims": self.dims} | {k: v for k, v in more.items() if v}


@dataclass(frozen=True)
class Flag:
    """A flag is the input by which a merged decoder's caller says whether a run is the first."""

    input: str
    is_later: bool  # its value in every run but the first


@dataclass(frozen=True)
class Tie:
    """A tie says that an output of one run is an input of the next. That tensor is a state."""

    input: str
    output: str
    # A cache grows in place along this axis, by `new_rows`, and is no longer among the outputs.
    axis: int | None = None
    new_rows: Dim = 0
    is_set_once: bool = False  # an output with no elements leaves the state unchanged
    is_scattered: bool = False  # each item of the cache gets its new rows after its own last one
    first_shape: Shape | None = None  # of a shared cache, which only the first run writes
    batch_axis: int | None = None
    role: str = ""  # "lengths" or "sources" for a tensor that the compiler has added
    flag: Flag | None = None  # of the merged decoder whose state this is


@dataclass(frozen=True)
class Defaults:
    """Defaults are the inputs that were imported as constants, since the file has their values."""

    names: tuple[str, ...]
    # Imports the model again, with some of them as parameters of these shapes.
    reimport: Callable[[Mapping[str, Sequence[int]]], IRModule]


def _nowhere(feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    return {}


@dataclass(frozen=True)
class Reading:
    """A reading says how an import has changed the outputs, so that others can be compared."""

    cuts: Mapping[str, Cut] = field(default_factory=dict)
    # For a feed, this marks the positions that are read in each output that is zeroed elsewhere.
    positions: Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]] = _nowhere


@dataclass(frozen=True, eq=False, repr=False)
class IRModule:
    """A module holds graph functions and `PrimFunc`s by name. A model starts at `main`."""

    functions: Mapping[str, Function | PrimFunc]
    source: Source | None = None
    operators: Mapping[str, str] = field(default_factory=dict)  # each imported node's type, by name
    defaults: Defaults | None = None
    state: tuple[Tie, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)  # from the model's file
    padding: str | None = None  # the input whose zeros mark positions that the caller does not read
    reading: Reading = field(default_factory=Reading)  # passes need not keep it
    padding_note: str | None = None  # says why the fused kernels still compute padding
    shares_weights: bool = False  # other builds read its packed weights, so their layout is fixed
    new_tokens: tuple[Dim, ...] = ()  # of each run of a decoder whose caller holds the cache

    @property
    def new_rows(self) -> set[Dim]:
        """Return the sizes by which a run extends a cache. Any other state counts as 0."""
        return {*self.new_tokens, *(tie.new_rows for tie in self.state)}

    @property
    def main(self) -> Function:
        function = self.functions.get("main")
        if not isinstance(function, Function):
            raise TilewrightError("The module has no graph function called 'main'. Add one.")
        return function

    def kernel(self, node: Node) -> PrimFunc | None:
        """Return the `PrimFunc` that a node calls, if it is a `call_tir`."""
        if not (isinstance(node, Call) and node.op is Intrinsic.CALL_TIR):
            return None
        func = self.functions[node.attrs["func"].name]
        assert isinstance(func, PrimFunc)
        return func

    def __repr__(self) -> str:
        return as_text(self)


def call_tir(func: GlobalVar, args: Sequence[Value], out_type: Type) -> Call:
    """Call a `PrimFunc`. The call is pure, since the kernel writes only to buffers made for it."""
    return Call(Intrinsic.CALL_TIR, tuple(args), {"func": func, "out_type": out_type})


def on_device(value: Value, device: VirtualDevice) -> Call:
    """Pin a value to a device. Computations on it go there too, as far as other pins allow."""
    return Call(Intrinsic.ON_DEVICE, (value,), {"device": device})


def device_copy(value: Value, device: VirtualDevice) -> Call:
    """Move a value to a device. No pin reaches across a copy. A needless copy is dropped."""
    return Call(Intrinsic.DEVICE_COPY, (value,), {"device": device})


def bind_dim(symbol: Symbol, scalar: Value, problem: str = "", sizes: Sequence[Dim] = ()) -> Call:
    """Give a dimension the value of an integer that is known only at run time.

    Outside the symbol's range the run fails, and `problem` says what that means. The error
    adds the values that `sizes` have in that run.
    """
    quoted = {"sizes": tuple(sizes)} if sizes else {}
    return Call(Intrinsic.BIND_DIM, (scalar,), {"symbol": symbol, "problem": problem, **quoted})


def append(cache: Value, rows: Value, *starts: Value) -> Call:
    """Append rows in place to a cache, which must be a parameter, and give the longer tensor.

    With `starts`, which has a row's number for each item of the second axis, that item's rows
    are also written there. A start must be from 0 to the cache's length.
    """
    return Call(Intrinsic.APPEND, (cache, rows, *starts))


def fill(cache: Value, value: Value) -> Call:
    """Write a value over a shared cache, which must be a parameter, and give that value."""
    return Call(Intrinsic.FILL, (cache, value))


def draw_key(stream: Stream) -> Call:
    """Give a stream's next key, which is a uint64. Kernels that read it stay pure."""
    return Call(Intrinsic.DRAW_KEY, (), {"stream": stream})


def tensor_type(value: Value) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise TilewrightError("A tensor is needed here, not a tuple. Pick one of its fields.")
    return value.type


def device_of(value: Value) -> str:
    """Return the kind of device that holds a value, once devices are planned."""
    return value.type.device.kind or "cpu"
