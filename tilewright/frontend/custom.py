"""Imports users' own operators, and tensor expressions that stand alone."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.errors import TilewrightError
from tilewright.frontend.emitter import Emitter
from tilewright.ir import BlockBuilder, Constant, IRModule, TensorType, Var, structural_hash
from tilewright.ir.graph import Value, tensor_type
from tilewright.ir.infer import instantiate
from tilewright.ir.te import Definition
from tilewright.ir.verifier import verify_prim_func

D = TypeVar("D", bound=Definition)

ONNX: dict[str, Definition] = {}
TORCH: dict[str, Definition] = {}


@dataclass(frozen=True)
class Trace:
    """Records the kernel that a registered ONNX operator gave for some arguments.

    A cached build is checked against this, since the function may read globals or call others.
    """

    name: str
    types: Sequence[TensorType]
    attrs: Mapping[str, Any]
    kernel: str  # its structural hash

    def is_current(self) -> bool:
        """Return whether the operator, as it is registered now, gives the same kernel."""
        args = [Var("x", kind) for kind in self.types]
        try:
            return structural_hash(instantiate(ONNX[self.name], args, self.attrs)) == self.kernel
        except Exception:  # it is the user's code, and an import will report what is wrong with it
            return False


_traces: ContextVar[list[Trace] | None] = ContextVar("traces", default=None)


@contextlib.contextmanager
def tracing() -> Iterator[list[Trace]]:
    """Collect a trace of each use of a registered ONNX operator within the block."""
    token = _traces.set(traces := list[Trace]())
    try:
        yield traces
    finally:
        _traces.reset(token)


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
    name = getattr(define, "__name__", "").strip("_<>") or "kernel"
    try:
        func = instantiate(define, args, attrs)
    except TilewrightError:
        raise
    except Exception as error:  # it is the user's code
        raise TilewrightError(
            f"The definition {name!r} raised {type(error).__name__}: {error}. Mend it."
        ) from error
    verify_prim_func(func)
    if (traces := _traces.get()) is not None:
        call = list(map(tensor_type, args)), attrs, structural_hash(func)
        traces += [Trace(op, *call) for op, own in ONNX.items() if own is define]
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
