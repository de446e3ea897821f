"""This module infers the type of a graph node. An operator's type comes from its definition."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import TilewrightError
from tilewright.ir import graph, te
from tilewright.ir.expr import Buffer
from tilewright.ir.graph import Function, GlobalVar, Node, Operator, Value, tensor_type
from tilewright.ir.prim import PrimFunc
from tilewright.ir.te import Definition
from tilewright.ir.types import TensorType, TupleType, Type

Functions = Mapping[str, Function | PrimFunc]


def _trace(
    define: Definition, args: Sequence[Value], attrs: Mapping[str, Any]
) -> tuple[list[te.Tensor], list[te.Tensor]]:
    inputs = [te.placeholder(t.shape, t.dtype) for t in map(tensor_type, args)]
    result = define(*inputs, **attrs)
    return inputs, [result] if isinstance(result, te.Tensor) else list(result)


def instantiate(define: Definition, args: Sequence[Value], attrs: Mapping[str, Any]) -> PrimFunc:
    """Return the kernel that a definition gives for the types of these arguments."""
    return te.prim_func(*_trace(define, args, attrs))


def result_type(outputs: Sequence[Buffer]) -> Type:
    types = tuple(TensorType(buffer.shape, buffer.dtype) for buffer in outputs)
    return types[0] if len(types) == 1 else TupleType(types)


def infer_type(node: Node, functions: Functions) -> Type:
    match node:
        case graph.Tuple(fields):
            return TupleType(tuple(field.type for field in fields))
        case graph.TupleGetItem(value, index):
            if not (isinstance(value.type, TupleType) and 0 <= index < len(value.type.fields)):
                raise TilewrightError(f"{value.type} has no field {index}.")
            return value.type.fields[index]
        case graph.If(condition, then, otherwise):
            _expect(condition.type, TensorType((), "bool"), "The condition of If")
            _expect(otherwise.result.type, then.result.type, "The second branch of If")
            return _unplaced(then.result.type)
        case graph.While(state, initial, condition, body, trips):
            _expect(condition.result.type, TensorType((), "bool"), "The condition of While")
            _expect(initial.type, state.type, "The first state of While")
            match body.result.type:
                case TupleType((following, TupleType(rows))):
                    _expect(following, state.type, "The next state of While")
                    each = (row for row in rows if isinstance(row, TensorType))
                    stacks = tuple(replace(row, shape=(trips, *row.shape)) for row in each)
                    return _unplaced(TupleType((state.type, TupleType(stacks))))
            raise TilewrightError("The body of While must give (next state, tuple of rows).")
    return _call_type(node, functions)


def _call_type(call: graph.Call, functions: Functions) -> Type:
    args, attrs = call.args, call.attrs
    match call.op:
        case Operator(_, define):
            return result_type(_trace(define, args, attrs)[1])
        case GlobalVar(name):
            function = functions.get(name)
            if not isinstance(function, Function):
                raise TilewrightError(f"There is no graph function {name!r}. Define it first.")
            _expect_arguments(args, [param.type for param in function.params], name)
            return _unplaced(function.body.result.type)
        case graph.Intrinsic.CALL_TIR:
            name = attrs["func"].name
            func = functions.get(name)
            if not isinstance(func, PrimFunc):
                raise TilewrightError(f"There is no PrimFunc {name!r}. Add it with add_func.")
            _expect_arguments(args, [TensorType(b.shape, b.dtype) for b in func.inputs], name)
            _expect(attrs["out_type"], result_type(func.outputs), f"The result of {name}")
            return result_type(func.outputs)
        case graph.Intrinsic.ON_DEVICE:
            pinned = tensor_type(args[0])
            return replace(pinned, device=pinned.device.unify(attrs["device"]))
        case graph.Intrinsic.DEVICE_COPY:
            return replace(tensor_type(args[0]), device=attrs["device"])
        case graph.Intrinsic.DRAW_KEY:
            return TensorType((), "uint64")
        case graph.Intrinsic.FILL:
            return args[1].type
        case graph.Intrinsic.APPEND:
            cache, rows, *_ = map(tensor_type, args)
            _expect(
                rows, replace(cache, shape=(rows.shape[0], *cache.shape[1:])), "What is appended"
            )
            return replace(cache, shape=(cache.shape[0] + rows.shape[0], *cache.shape[1:]))
    _expect(args[0].type, TensorType((), "int64"), "The argument of bind_dim")
    return _unplaced(args[0].type)


def _unplaced(kind: Type) -> Type:
    """Return the type without devices. Only the device planner may propagate them."""
    if isinstance(kind, TupleType):
        return TupleType(tuple(map(_unplaced, kind.fields)))
    return TensorType(kind.shape, kind.dtype)


def same_type(a: Type, b: Type) -> bool:
    """Return whether two types are equal, leaving devices aside."""
    return _unplaced(a) == _unplaced(b)


def _expect(found: Type, wanted: Type, what: str) -> None:
    if not same_type(found, wanted):
        raise TilewrightError(f"{what} must be {wanted}, but is {found}.")


def _expect_arguments(args: Sequence[Value], wanted: Sequence[Type], name: str) -> None:
    if len(args) != len(wanted):
        raise TilewrightError(f"{name} takes {len(wanted)} arguments, but got {len(args)}.")
    for position, (arg, expected) in enumerate(zip(args, wanted, strict=True)):
        _expect(arg.type, expected, f"Argument {position} of {name}")
