"""Settles the shapes of a model's inputs, from the file and from `shapes` and `dims`."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx

from tilewright.errors import TilewrightError
from tilewright.frontend.dimensions import derive, implied_formulas, read_dims, require_known
from tilewright.frontend.onnx.reader import dtype_name
from tilewright.ir import TensorType, Var
from tilewright.ir.index import Dim

Shapes = Mapping[str, Sequence[int]]
Dims = Mapping[str, int | Sequence[int] | str]
_Declared = list[int | str]  # a size or a name

_log = logging.getLogger(__name__)


def parameters(graph: onnx.GraphProto, shapes: Shapes, dims: Dims) -> list[Var]:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    declared = {value.name: _declared(value, shapes) for value in inputs}
    names = {d: None for shape in declared.values() for d in shape if isinstance(d, str)}
    require_known(shapes, list(declared), "input")
    require_known(dims, list(names), "open dimension")

    sizes, formulas = read_dims(dims)
    for name, shape in shapes.items():
        _apply_shape(name, shape, declared[name], sizes)
    formulas = {n: f for n, f in implied_formulas(names).items() if n not in sizes} | formulas
    for name, (first, *_) in ((n, shape) for n, shape in declared.items() if shape):
        if isinstance(first, str) and first not in sizes and first not in formulas:
            note = "The leading dimension of %r is set to 1. To change it: --dim %s=N"
            _log.info(note, name, first)
            sizes[first] = 1
    _require_settled([name for name in names if name not in sizes and name not in formulas])
    sizes |= derive(formulas, sizes)

    def parameter(value: onnx.ValueInfoProto) -> Var:
        shape = tuple(sizes[d] if isinstance(d, str) else d for d in declared[value.name])
        return Var(value.name, TensorType(shape, dtype_name(value.type.tensor_type.elem_type)))

    return list(map(parameter, inputs))


def _declared(value: onnx.ValueInfoProto, shapes: Shapes) -> _Declared:
    if not value.type.HasField("tensor_type"):
        raise TilewrightError(f"The input {value.name!r} is not a tensor. Export it as one.")
    if value.type.tensor_type.HasField("shape"):
        dims = value.type.tensor_type.shape.dim
    elif value.name in shapes:
        dims = [onnx.TensorShapeProto.Dimension()] * len(shapes[value.name])
    else:
        raise TilewrightError(
            f"The input {value.name!r} has no shape. Give it one: --shape {value.name}=1x..."
        )
    return [
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= 0
        else d.dim_param.strip("?") or f"{value.name}.{axis}"
        for axis, d in enumerate(dims)
    ]


def _sizes(given: object) -> list[int] | None:
    """Some sizes as plain integers, or None if they are anything else."""
    if not isinstance(given, Sequence) or not all(isinstance(n, Integral) for n in given):
        return None
    return list(map(int, given)) if all(n >= 0 for n in given) else None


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
        if size != (have if isinstance(have, int) else sizes.setdefault(have, size)):
            raise problem


def _require_settled(unset: Sequence[str]) -> None:
    if unset:
        line = shlex.join(word for name in unset for word in ("--dim", f"{name}=128"))
        raise TilewrightError(
            "The model leaves dimensions open. Add this, with your own sizes in place of 128 "
            f"(in Python: dims= or shapes=):\n  {line}"
        )
