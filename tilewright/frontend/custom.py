"""Imports users' own operators, and tensor expressions that stand alone."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.errors import TilewrightError
from tilewright.frontend.emitter import Emitter
from tilewright.ir import BlockBuilder, Constant, IRModule, TensorType, Var
from tilewright.ir.graph import Value
from tilewright.ir.infer import Definition, instantiate
from tilewright.ir.verifier import verify_prim_func

D = TypeVar("D", bound=Definition)

ONNX: dict[str, Definition] = {}
TORCH: dict[str, Definition] = {}


def register_op(*, onnx: str | None = None, torch: str | None = None) -> Callable[[D], D]:
    """Return a decorator that registers a tensor expression as "domain.Name" or "library::name".

    The function gets the operator's tensors by position, and its attributes by name.
    """
    if not (onnx or torch) or (torch and "::" not in torch):
        raise TilewrightError(
            'Name the operator: onnx="domain.Name", torch="library::name" or both.'
        )

    def register(define: D) -> D:
        for table, name in ((ONNX, onnx), (TORCH, torch)):
            table.update({name: define} if name else {})
        return define

    return register


def translate(emit: Emitter, define: Definition, *args: Value, **attrs: Any) -> list[Value]:
    func = instantiate(define, args, attrs)
    verify_prim_func(func)
    name = getattr(define, "__name__", "").strip("_<>") or "kernel"
    return emit.builder.fields(emit.builder.emit_kernel(func, args, name))


def from_te(define: Definition, *args: Any, **attrs: Any) -> IRModule:
    """Return a module of one tensor expression.

    Each argument is a `TensorType`, an example array, or a `Constant` for a weight.
    """

    def value(number: int, arg: Any) -> Value:
        if isinstance(arg, Constant):
            return arg
        if not hasattr(arg, "shape"):
            raise TilewrightError(f"Argument {number} is no tensor. Pass attributes by name.")
        kind = TensorType(arg.shape, str(arg.dtype).removeprefix("torch."))
        return Var(names[number] if number < len(names) else f"input{number}", kind)

    names = inspect.getfullargspec(define).args
    values, builder = [value(*each) for each in enumerate(args)], BlockBuilder()
    with builder.function("main", [v for v in values if isinstance(v, Var)]):
        builder.output(translate(Emitter(builder), define, *values, **attrs))
    return builder.module()
