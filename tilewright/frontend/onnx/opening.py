"""Imports an ONNX file, and chooses sizes for the dimensions that the user leaves open."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from tilewright.base.files import PathLike
from tilewright.frontend.emitter import blaming
from tilewright.frontend.onnx import inputs
from tilewright.frontend.onnx.functions import opsets_of
from tilewright.frontend.onnx.importer import import_file, surveyed
from tilewright.frontend.onnx.operators import unsupported
from tilewright.frontend.onnx.reader import ModelFile
from tilewright.frontend.ranges import OpenDim, import_with_choices
from tilewright.frontend.reading import Read, as_read
from tilewright.frontend.ties import tied_inputs, usual_patterns
from tilewright.ir import IRModule

# Given each input's declared shape, this yields the inputs' shapes in each sample.
SampleShapes = Callable[[Mapping[str, Sequence[int | str]]], Iterable[inputs.Shapes]]
# Optimum has had two names for the encoded length. In a state they are equal, and a mask that is
# known to fit its cache leaves attention one kernel.
_SOURCE, _CACHED_SOURCE = "encoder_sequence_length", "encoder_sequence_length_out"


def from_onnx(
    model: PathLike | onnx.ModelProto,
    *,
    shapes: inputs.Shapes | None = None,
    dims: inputs.Dims | None = None,
    state: Mapping[str, str] | None = None,
    read: Read = None,
    padding: str | None = None,
) -> IRModule:
    """Import a model. `shapes` fixes inputs by name; `dims` gives sizes or (low, high) ranges.

    An input that has an initializer is a constant, unless `shapes` names it. `state` ties inputs
    to the outputs that feed them in the next run, as in {"past_key_values.*": "present.*"}.
    `read` keeps only some outputs, or parts of them, as in ["logits[:, -1:]"]. `padding` names an
    input of [batch, tokens]; outputs with those axes are zero where it is.
    """
    module = import_open(ModelFile(model), dict(shapes or {}), dict(dims or {}), state)
    return as_read(module, read, padding)


def import_open(
    file: ModelFile,
    shapes: inputs.Shapes,
    dims: inputs.Dims,
    state: Mapping[str, str] | None = None,
    samples: SampleShapes = lambda declared: (),
    widens: bool = False,
    free_ranks: bool = False,
    frees_batch: bool = False,
) -> IRModule:
    surveyed(file)
    with blaming(file.title):
        opens = open_dims(file, shapes, dims, state)
        if state and _CACHED_SOURCE in opens and (_SOURCE in opens or _SOURCE in dims):
            dims = {**dims, _CACHED_SOURCE: _SOURCE}
            del opens[_CACHED_SOURCE]
    if opens:
        seen = list(samples(declared := inputs.declared_shapes(file.proto.graph, shapes)))
        if loose := inputs.contradicted(declared, seen):
            opens = open_dims(file, shapes, dims, state, loose)
        opens = dict(pair for item in opens.items() for pair in _as_seen(*item, seen))
    importer = partial(import_file, file, shapes, state=state, free_ranks=free_ranks)
    return import_with_choices(
        lambda chosen: importer({**dims, **chosen}), opens, widens, frees_batch
    )


def open_dims(
    file: ModelFile,
    shapes: inputs.Shapes,
    dims: inputs.Dims,
    state: Mapping[str, str] | None = None,
    loose: Collection[str] = (),
) -> dict[str, OpenDim]:
    """Return the dimensions that still need a size, by the names that `dims` takes."""
    graph = file.proto.graph
    kinds = {value.name: value.type.tensor_type for value in graph.input}
    patterns = state or usual_patterns(list(kinds), [value.name for value in graph.output])
    tied = tied_inputs(patterns, list(kinds))

    def described(places: Sequence[tuple[str, int]]) -> OpenDim:
        (owner, axis), kind = places[0], kinds[places[0][0]].shape.dim
        is_float = _is_float(kinds[owner])
        is_state, own = all(x in tied for x, _ in places), kind[axis].dim_param
        # A cache of keys or values has the form [batch, heads, tokens, depth].
        is_past = is_state and ("past" in own.lower() or (len(kind), axis) == (4, 2))
        dim = OpenDim(places, len(kind), is_float, is_past, is_state and not (is_past or own))
        return replace(dim, is_in_state=any(x in tied for x, _ in places))

    found = {name: described(at) for name, at in inputs.unset(graph, shapes, dims, loose).items()}
    named = inputs.unset(graph, shapes, {}).values() if state else ()
    if not any(described(at).is_past for at in named):
        return found
    floats = {name for name, kind in kinds.items() if _is_float(kind)}
    counts_tokens = (
        n for n, dim in found.items() if not (dim.is_past or floats >= dict(dim.places).keys())
    )
    varying = *counts_tokens, *(name for name, dim in found.items() if dim.is_leading)
    return found | {name: replace(found[name], varies_by_run=True) for name in varying}


def _is_float(kind: onnx.TypeProto.Tensor) -> bool:
    return "FLOAT" in onnx.TensorProto.DataType.Name(kind.elem_type)


def outline(file: ModelFile) -> dict[str, Any]:
    """Return a model's inputs, outputs, opsets and unsupported operators, without importing it."""
    graph, opsets = file.proto.graph, opsets_of(file.proto.opset_import)
    weights = {tensor.name for tensor in graph.initializer}
    fed = [value for value in graph.input if value.name not in weights]

    def described(value: onnx.ValueInfoProto) -> dict[str, Any]:
        kind, dtype = value.type.tensor_type, str(value.type.WhichOneof("value"))
        if kind.elem_type:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        shape = inputs.declared_shape(value) if kind.HasField("shape") else None
        return {"name": value.name, "dtype": dtype, "shape": shape}

    ends = [list(map(described, values)) for values in (fed, graph.output)]
    sizes = (size for end in ends[0] for size in end["shape"] or ())
    return {
        "inputs": ends[0],
        "outputs": ends[1],
        "opsets": opsets,
        "nodes": len(graph.node),
        "open_dims": list(dict.fromkeys(size for size in sizes if isinstance(size, str))),
        "state_patterns": usual_patterns(*([end["name"] for end in each] for each in ends)),
        "unsupported": unsupported(graph.node, opsets, file),
    }


def _as_seen(name: str, dim: OpenDim, seen: Sequence[inputs.Shapes]) -> list[tuple[str, OpenDim]]:
    """Attach the samples' sizes to a dimension. Split it by place if they differ between places."""
    sizes = {
        (owner, axis): [shapes[owner][axis] for shapes in seen]
        for owner, axis in dim.places
        if all(axis < len(shapes.get(owner, ())) for shapes in seen)
    }
    if len(set(map(tuple, sizes.values()))) < 2:
        return [(name, replace(dim, seen=next(iter(sizes.values()), ())))]
    return [
        ("{}.{}".format(*place), replace(dim, places=[place], seen=sizes.get(place, ())))
        for place in dim.places
    ]
