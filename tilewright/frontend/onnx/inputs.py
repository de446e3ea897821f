"""Settles the shapes of a model's inputs, from the file and from `shapes` and `dims`."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx

from tilewright.errors import TilewrightError, listed, nearest
from tilewright.frontend.onnx.reader import dtype_name
from tilewright.ir import Symbol, TensorType, Var
from tilewright.ir.index import Dim

Shapes = Mapping[str, Sequence[int]]
Dims = Mapping[str, int | Sequence[int]]
_Declared = list[int | str]  # a size, a name, or "" for an open dimension that has no name

_log = logging.getLogger(__name__)


def parameters(graph: onnx.GraphProto, shapes: Shapes, dims: Dims) -> list[Var]:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    declared = {value.name: _declared(value, shapes) for value in inputs}
    names = {d: None for shape in declared.values() for d in shape if isinstance(d, str) and d}
    _require_known(shapes, list(declared), "input")
    _require_known(dims, list(names), "open dimension")

    sizes = {name: _dimension(name, size) for name, size in dims.items()}
    for name, shape in shapes.items():
        _apply_shape(name, shape, declared[name], sizes)
    for name, open_shape in declared.items():
        if open_shape and isinstance(first := open_shape[0], str) and first not in sizes:
            remedy = f"--dim {first}=N" if first else f"--shape {name}=..."
            _log.info("The leading dimension of %r is set to 1. To change it: %s", name, remedy)
            open_shape[0] = 1
            sizes.update({first: 1} if first else {})
    _require_settled(declared, sizes)

    def parameter(value: onnx.ValueInfoProto) -> Var:
        shape = tuple(sizes[d] if isinstance(d, str) else d for d in declared[value.name])
        return Var(value.name, TensorType(shape, dtype_name(value.type.tensor_type.elem_type)))

    return list(map(parameter, inputs))


def _declared(value: onnx.ValueInfoProto, shapes: Shapes) -> _Declared:
    if not value.type.HasField("tensor_type"):
        raise TilewrightError(f"The input {value.name!r} is not a tensor. Export it as one.")
    if value.type.tensor_type.HasField("shape"):
        return [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param
            for d in value.type.tensor_type.shape.dim
        ]
    if value.name not in shapes:
        raise TilewrightError(
            f"The input {value.name!r} has no shape. Give it one: --shape {value.name}=1x..."
        )
    return [""] * len(shapes[value.name])


def _require_known(given: Mapping[str, object], known: list[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise TilewrightError(
                f"The model has no {what} {name!r}.{nearest(name, known)} It has: {listed(known)}."
            )


def _sizes(given: object) -> list[int] | None:
    """Some sizes as plain integers, or None if they are anything else."""
    if not isinstance(given, Sequence) or not all(isinstance(n, Integral) for n in given):
        return None
    return list(map(int, given)) if all(n >= 0 for n in given) else None


def _dimension(name: str, size: int | Sequence[int]) -> Dim:
    match _sizes(size if isinstance(size, Sequence) else (size, size)):
        case [low, high] if low <= high:
            return low if low == high else Symbol(name, low, high)
    raise TilewrightError(
        f"The dimension {name!r} cannot be {size!r}. Give a size, or a range from low to high."
    )


def _apply_shape(name: str, shape: object, declared: _Declared, sizes: dict[str, Dim]) -> None:
    given = _sizes(shape)
    settled = [sizes.get(d, d) if isinstance(d, str) else d for d in declared]
    problem = TilewrightError(
        f"The input {name!r} has the shape {settled}, which {shape!r} does not fit. "
        "Give every dimension, and change only the open ones."
    )
    if given is None or len(given) != len(declared):
        raise problem
    for have, size in zip(declared, given, strict=True):
        fixed = have if isinstance(have, int) else sizes.setdefault(have, size) if have else size
        if fixed != size:
            raise problem
    declared[:] = given


def _require_settled(declared: Mapping[str, _Declared], sizes: Mapping[str, Dim]) -> None:
    options: dict[tuple[str, str], None] = {}
    for name, shape in declared.items():
        if "" in shape:
            guess = (sizes.get(d, 128) if isinstance(d, str) else d for d in shape)
            options["--shape", f"{name}={'x'.join(map(str, guess))}"] = None
        else:
            unset = (d for d in shape if isinstance(d, str) and d not in sizes)
            options.update((("--dim", f"{d}=128"), None) for d in unset)
    if options:
        line = shlex.join(word for option in options for word in option)
        raise TilewrightError(
            "The model leaves dimensions open. Add this, with your own sizes in place of 128 "
            f"(in Python: dims= or shapes=):\n  {line}"
        )
