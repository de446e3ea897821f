"""Resolves the shapes of a model's inputs, from the file and from `shapes` and `dims`.

Every open dimension can be addressed by its place, INPUT.AXIS. Dimensions that share a name have
one size, unless the name is a placeholder or they are given different sizes.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

import onnx

from tilewright.errors import TilewrightError, shell_line
from tilewright.frontend.dimensions import derive, implied_formulas, read_dims, require_known
from tilewright.frontend.onnx.reader import dtype_name
from tilewright.ir import TensorType, Var
from tilewright.ir.index import Dim
from tilewright.options.dims import Formula

Shapes = Mapping[str, Sequence[int]]
Dims = Mapping[str, int | Sequence[int] | str]
_Declared = list[int | str]  # a size or a name

# What tools write for a dimension that they know nothing about.
_PLACEHOLDER = re.compile(
    r"[\W_]*|-\d+|none|null|nil|nan|n/?a|<?unk(nown)?>?|undefined|any|dyn(amic)?|var(iable)?",
    re.IGNORECASE,
)


def defaults(graph: onnx.GraphProto, shapes: Shapes) -> list[str]:
    """Return the inputs that have an initializer as their default, and are not in `shapes`."""
    weights = {tensor.name for tensor in graph.initializer}
    return [v.name for v in graph.input if v.name in weights and v.name not in shapes]


def declared_shapes(graph: onnx.GraphProto, shapes: Shapes) -> dict[str, _Declared]:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = (value for value in graph.input if value.name not in weights or value.name in shapes)
    return {
        value.name: declared_shape(value, shapes.get(value.name), value.name in weights)
        for value in inputs
    }


def contradicted(declared: Mapping[str, _Declared], samples: Sequence[Shapes]) -> set[str]:
    """Return the dimensions whose names suggest a formula that a sample does not follow.

    For example, in a static cache the total length is not the past length plus the new tokens.
    """
    formulas, found = implied_formulas(_places_by_name(declared)), set()
    for shapes in samples:
        each = (zip(declared[name], shapes.get(name, ()), strict=False) for name in declared)
        sizes = {d: size for pairs in each for d, size in pairs if isinstance(d, str)}
        found |= {n for n, f in formulas.items() if n in sizes and f.contradicts(sizes[n], sizes)}
    return found


def unset(
    graph: onnx.GraphProto, shapes: Shapes, dims: Dims, loose: Collection[str] = ()
) -> dict[str, list[tuple[str, int]]]:
    """Return the inputs and axes of each dimension that has neither a size nor a formula.

    The formulas that the names in `loose` suggest do not count.
    """
    declared, sizes, formulas = _resolved(graph, shapes, dims)
    formulas = {name: f for name, f in formulas.items() if name in dims or name not in loose}
    each = _places_by_name(declared).items()
    return {name: places for name, places in each if name not in sizes and name not in formulas}


def parameters(graph: onnx.GraphProto, shapes: Shapes, dims: Dims) -> list[Var]:
    """Return the inputs, once every dimension has a size or a formula."""
    declared, sizes, formulas = _resolved(graph, shapes, dims)
    sizes |= derive(formulas, sizes)

    def parameter(value: onnx.ValueInfoProto) -> Var:
        shape = tuple(sizes[d] if isinstance(d, str) else d for d in declared[value.name])
        return Var(value.name, TensorType(shape, dtype_name(value.type.tensor_type.elem_type)))

    return [parameter(value) for value in graph.input if value.name in declared]


def _resolved(
    graph: onnx.GraphProto, shapes: Shapes, dims: Dims
) -> tuple[dict[str, _Declared], dict[str, Dim], dict[str, Formula]]:
    """Return the inputs' declared shapes, and the known sizes and formulas by dimension name."""
    declared = declared_shapes(graph, shapes)
    require_known(shapes, list(declared), "input")
    by_name = dims.keys() - _names_by_place(declared)
    require_known(by_name, list(_places_by_name(declared)), "open dimension")
    given = {name: _sizes(name, shape, declared[name]) for name, shape in shapes.items()}
    followers = _separate(declared, given, dims)

    sizes, formulas = read_dims(dims)
    for name, shape in given.items():
        _apply_shape(name, shape, declared[name], sizes)
    names, places = _places_by_name(declared), _names_by_place(declared)
    aliases = {p: Formula.equal_to(name) for p, name in places.items() if p not in names}
    implied = implied_formulas(names) | aliases | followers
    return declared, sizes, {n: f for n, f in implied.items() if n not in sizes} | formulas


def _places_by_name(declared: Mapping[str, _Declared]) -> dict[str, list[tuple[str, int]]]:
    """Map the name of each open dimension to the inputs and axes that have it."""
    places: dict[str, list[tuple[str, int]]] = {}
    for owner, shape in declared.items():
        for axis, name in enumerate(shape):
            if isinstance(name, str):
                places.setdefault(name, []).append((owner, axis))
    return places


def _names_by_place(declared: Mapping[str, _Declared]) -> dict[str, str]:
    each = _places_by_name(declared).items()
    return {f"{owner}.{axis}": name for name, places in each for owner, axis in places}


def _separate(declared: Mapping[str, _Declared], shapes: Shapes, dims: Dims) -> dict[str, Formula]:
    """Rename to INPUT.AXIS each dimension that need not equal the others that share its name.

    If `dims` sets only one of such a group, the returned formulas make the others equal to it.
    """
    followers = {}
    for name, places in _places_by_name(declared).items():
        group = {f"{owner}.{axis}": (owner, axis) for owner, axis in places}
        in_dims = [place for place in group if place in dims and place != name]
        shaped = {p: shapes[owner][axis] for p, (owner, axis) in group.items() if owner in shapes}
        is_placeholder = bool(_PLACEHOLDER.fullmatch(name))
        repeats = len({owner for owner, _ in group.values()}) < len(group)
        sources = len(set(shaped.values())) + len(in_dims)
        apart = in_dims
        if name in dims:
            apart = [*in_dims, *shaped] if is_placeholder else in_dims
        elif sources > 1 or (is_placeholder and repeats and not shaped):
            apart = list(group)
        elif in_dims:
            followers[name] = Formula.equal_to(in_dims[0])
        for place in apart:
            owner, axis = group[place]
            declared[owner][axis] = place
    return followers


def declared_shape(
    value: onnx.ValueInfoProto, given: Sequence[int] | None = None, has_default: bool = False
) -> _Declared:
    """Return an input's shape. With a default, its dimensions are unnamed, and so independent."""
    if not value.type.HasField("tensor_type"):
        raise TilewrightError(f"The input {value.name!r} is not a tensor. Export it as one.")
    if value.type.tensor_type.HasField("shape"):
        dims = value.type.tensor_type.shape.dim
    elif given is not None:
        dims = [onnx.TensorShapeProto.Dimension()] * len(given)
    else:
        raise TilewrightError(
            f"The input {value.name!r} has no shape. Give it one: "
            + shell_line([("--shape", f"{value.name}=1x...")])
        )
    return [
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= 0
        else ("" if has_default else d.dim_param.strip("?")) or f"{value.name}.{axis}"
        for axis, d in enumerate(dims)
    ]


def _sizes(name: str, shape: object, declared: _Declared) -> list[int]:
    """Return a shape that was given for an input as plain integers."""
    if not isinstance(shape, Sequence) or len(shape) != len(declared):
        raise _shape_error(name, declared, shape)
    if not all(isinstance(n, Integral) and int(n) >= 0 for n in shape):
        raise _shape_error(name, declared, shape)
    return list(map(int, shape))


def _apply_shape(name: str, shape: list[int], declared: _Declared, sizes: dict[str, Dim]) -> None:
    settled = [sizes.get(d, d) if isinstance(d, str) else d for d in declared]
    for have, size in zip(declared, shape, strict=True):
        if size != (have if isinstance(have, int) else sizes.setdefault(have, size)):
            raise _shape_error(name, settled, shape)


def _shape_error(name: str, declared: object, shape: object) -> TilewrightError:
    return TilewrightError(
        f"The input {name!r} has the shape {declared}, which {shape!r} does not fit. "
        "Give every dimension, and change only the open ones."
    )
