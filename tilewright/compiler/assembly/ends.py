"""Describes a model's inputs, outputs and state for its manifest."""

from dataclasses import replace
from typing import Any

from tilewright.compiler.assembly.program import Program
from tilewright.ir import IRModule, Symbol, TensorType, Var
from tilewright.ir import index as ix
from tilewright.ir.graph import Binding, Block, Call, Flag, If, Intrinsic, Tie, tensor_type
from tilewright.ir.index import Dim
from tilewright.ir.traverse import bindings, count_uses
from tilewright.runtime.artifact import CacheInfo, CarriedInfo, MergedInfo, StateInfo, TensorInfo


def tensor_info(name: str, kind: TensorType) -> TensorInfo:
    return TensorInfo(name, kind.dtype, list(map(_size, kind.shape)))


def _size(dim: Dim) -> int | str:
    symbol = ix.symbol_of(dim)
    return dim if isinstance(dim, int) else symbol.dimension if symbol else repr(dim)


def described_state(module: IRModule, run: Program) -> tuple[list[Dim], dict[str, Any]]:
    """Return the caches' lengths after a run, and what the manifest says of the state."""
    kinds = {var.name: tensor_type(var) for var in (*run.inputs, *run.caches)}
    carried, caches, shared, lengths = [], [], [], dict[str, Dim]()
    for tie in module.state:
        info = tensor_info(tie.input, kind := kinds[tie.input])
        own: dict[str, Any] = {**vars(info), "batch_axis": tie.batch_axis, "role": tie.role}
        if tie.axis is not None:
            info.shape.insert(tie.axis, length := info.shape.pop(0))
            caches.append(CacheInfo(**own, axis=tie.axis, is_scattered=tie.is_scattered))
            lengths[str(length)] = kind.shape[0] + tie.new_rows
        elif tie.first_shape is not None:
            shared.append(StateInfo(**own))
        else:
            carried.append(CarriedInfo(**own, is_set_once=tie.is_set_once))
    rooms = {name: ix.upper(length) for name, length in lengths.items()}
    fields: dict[str, Any] = {"carried": carried, "caches": caches, "lengths": rooms}
    if flag := next((tie.flag for tie in module.state), None):
        fields["merged"] = _merged(module, flag, shared, kinds)
    return list(lengths.values()), fields


def _merged(
    module: IRModule, flag: Flag, shared: list[StateInfo], kinds: dict[str, TensorType]
) -> MergedInfo:
    first_sizes: dict[str, int | str] = {}
    for tie in module.state:
        for old, new in zip(kinds[tie.input].shape, tie.first_shape or (), strict=False):
            first_sizes |= {} if isinstance(old, int) else {str(_size(old)): _size(new)}
    first, later = (_unread(module, is_later) for is_later in (False, True))
    caches = [tie for tie in module.state if tie.axis is not None]
    batch = next(filter(None, (_batch_of(tie, kinds[tie.input]) for tie in caches)), None)
    growing = set(ix.leaves(*(kinds[tie.input].shape[0] + tie.new_rows for tie in caches)))
    shapes = {name: kinds[name].shape for name in later if name not in first}
    encoded = [
        n for n, s in shapes.items() if s[:1] == (batch,) and growing.isdisjoint(ix.leaves(*s))
    ]
    return MergedInfo(flag.input, flag.is_later, first, later, encoded, shared, first_sizes)


def _batch_of(tie: Tie, stored: TensorType) -> Dim | None:
    if tie.axis is None or tie.batch_axis is None:
        return None
    return stored.shape[tie.batch_axis + (tie.batch_axis < tie.axis)]


def _unread(module: IRModule, is_later: bool) -> list[str]:
    """Return the inputs of a merged decoder from which a run takes neither data nor a size."""
    body = module.main.body
    taken = Block(tuple(_taken(binding, is_later) for binding in body.bindings), body.result)
    uses, ties = count_uses(taken), {tie.input: tie for tie in module.state}
    funcs = filter(None, (module.kernel(binding.node) for binding in bindings(taken)))
    needed = {symbol for func in funcs for symbol in func.symbols}
    fed = [param for param in module.main.params if param.name not in ties]
    state = [param for param in module.main.params if param.name in ties and is_later]
    needed -= {s for p in (*state, *filter(uses.__contains__, fed)) for s in _sizes_of(p)}
    return [
        param.name for param in fed if param not in uses and needed.isdisjoint(_sizes_of(param))
    ]


def _sizes_of(param: Var) -> tuple[Symbol, ...]:
    return ix.leaves(*tensor_type(param).shape)


def _taken(binding: Binding, is_later: bool) -> Binding:
    """Return a binding, and for a merged decoder's `If` keep only one of its branches."""
    if isinstance(node := binding.node, If):
        calls = (inner.node for inner in bindings(node.then))
        if any(isinstance(call, Call) and call.op is Intrinsic.APPEND for call in calls):
            arm = node.then if is_later else node.otherwise
            return replace(binding, node=If(node.condition, arm, arm))
    return binding
