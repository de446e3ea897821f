"""Turns a module or a `.pt2` file into an `ExportedProgram`, and that into an `IRModule`."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tilewright.errors import TilewrightError, TilewrightWarning, listed
from tilewright.frontend import custom
from tilewright.frontend.dimensions import read_dims, require_known
from tilewright.frontend.emitter import LARGEST_FOUND, Emitter
from tilewright.frontend.torch import recurrent, resampling
from tilewright.frontend.torch.assumptions import assert_guards
from tilewright.frontend.torch.decompositions import DECOMPOSITIONS
from tilewright.frontend.torch.node import array_of, dtype_name
from tilewright.frontend.torch.sizes import Sizes, dim_of
from tilewright.frontend.torch.translator import as_tensors, survey, translate
from tilewright.ir import BlockBuilder, Constant, IRModule, Symbol, TensorType, Var
from tilewright.ir import index as ix
from tilewright.ir.graph import Source, Value
from tilewright.ir.index import Dim

Dims = Mapping[str, int | Sequence[int] | str]

# These are not decomposed: translated whole, they come to the same kernels as from ONNX.
_WHOLE = (
    "scaled_dot_product_attention linear matmul layer_norm rms_norm silu hardswish logsumexp "
    "grid_sampler_2d grid_sampler_3d col2im stft istft"
)


def import_model(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, dims: Dims
) -> IRModule:
    source = None
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser().absolute()
        model, source = _load(path), Source(str(path), _digest(path), {}, dict(dims))
    elif isinstance(model, torch.nn.Module):
        with _for_inference(model):
            model = _export(model, args, kwargs, dynamic_shapes)
    elif not isinstance(model, ExportedProgram):
        raise TilewrightError(
            f"A model is an nn.Module, an ExportedProgram or a .pt2 file, not {model!r:.40}."
        )
    program = _decomposed(model)
    specs = program.graph_signature.output_specs
    if changed := [
        spec.target or spec.arg.name for spec in specs if spec.kind != OutputKind.USER_OUTPUT
    ]:
        raise TilewrightError(
            f"The model changes {listed(changed)} in place, and a build has no state. Return the "
            "new value instead, or use torch.compile(model, backend='tilewright')."
        )
    assert_guards(program, model)
    return replace(_import_program(program, dims), source=source)


def _export(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    given = tuple(args) if isinstance(args, tuple | list) else (args,)
    remedy = "Pass example inputs that it runs on, and see torch.export for the rest"
    with _tracing(remedy), recurrent.WholeLayers():
        return torch.export.export(module, given, dict(kwargs or {}), dynamic_shapes=dynamic_shapes)


def whole_operators() -> list[torch._ops.OpOverload]:
    """Return the operators that are translated without being decomposed, users' own included."""
    aten = torch.ops.aten
    whole = [getattr(aten, name).default for name in _WHOLE.split()]
    whole += [getattr(aten, name).vec for name in resampling.OPERATORS]
    for namespace, _, name in (full.partition("::") for full in custom.TORCH):
        if packet := getattr(getattr(torch.ops, namespace), name, None):
            whole += [getattr(packet, overload) for overload in packet.overloads()]
    return whole


def decompositions() -> dict[torch._ops.OpOverload, Callable[..., Any]]:
    """Return the decompositions that take an already functional graph to Core ATen.

    A random operator stays whole, so that PyTorch draws the same numbers as in eager mode.
    """
    whole = set(whole_operators())
    return {
        op: decomposition
        for op, decomposition in _core_aten_decompositions_post_autograd().items()
        if op not in whole and torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ())
    } | DECOMPOSITIONS


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """Return the program in functional Core ATen, except for the operators that are kept whole."""
    table = torch.export.default_decompositions()
    for op in whole_operators():
        table.pop(op, None)
    table.update(DECOMPOSITIONS | recurrent.DECOMPOSITIONS)
    with _tracing("Export it again with this version of PyTorch"):
        return program.run_decompositions(table)


def import_graph(
    graph: torch.fx.GraphModule, params: Sequence[Var], args: Sequence[Value | Dim | None]
) -> IRModule:
    """Import a decomposed graph, given its arguments and the parameters among them."""
    builder = BlockBuilder()
    with builder.function("main", params):
        emit = Emitter(builder)
        results = as_tensors(emit, translate(emit, graph, args))
        builder.output(results, [f"output.{n}" for n in range(len(results))])
    return builder.module()


def type_of(example: torch.Tensor, sizes: Sizes) -> TensorType:
    parts = (2,) if example.is_complex() else ()
    shape = *(ix.maximum(dim_of(size, sizes), 0) for size in example.shape), *parts
    return TensorType(shape, dtype_name(example.dtype))


def _import_program(program: ExportedProgram, dims: Dims) -> IRModule:
    survey(program.graph_module)
    stored = {**program.state_dict, **program.constants}
    nodes = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
    specs = program.graph_signature.input_specs
    weights = {s.arg.name: stored[s.target] for s in specs if s.kind != InputKind.USER_INPUT}
    examples = {name: node.meta.get("val") for name, node in nodes.items() if name not in weights}
    params = _parameters(
        program, {n: x for n, x in examples.items() if isinstance(x, torch.Tensor)}, dims
    )
    for name in (name for name, x in examples.items() if isinstance(x, torch.SymInt)):
        raise TilewrightError(f"The input {name!r} is a free integer. Make it a tensor, or fix it.")
    # Copies, since the module may change before the build.
    constants = {n: Constant(array_of(w).copy()) for n, w in weights.items() if nodes[n].users}
    builder, given = BlockBuilder(), examples | params | constants
    with builder.function("main", list(params.values())):
        emit = Emitter(builder)
        results = translate(emit, program.graph_module, [given.get(name) for name in nodes])
        named = zip(_output_names(program), results, strict=True)
        outputs = {n: emit.number(r) if isinstance(r, ix.Index) else r for n, r in named}
        outputs = {name: value for name, value in outputs.items() if isinstance(value, Value)}
        if not outputs:
            raise TilewrightError("The model returns no tensor. Return what it computes.")
        builder.output(list(outputs.values()), list(outputs))
    return builder.module()


def _parameters(
    program: ExportedProgram, examples: Mapping[str, Any], dims: Dims
) -> dict[str, Var]:
    """Return the inputs. A free dimension is named for its first input and axis, as in `x.1`."""
    symbols: dict[Any, str] = {}
    for name, example in examples.items():
        for axis, size in enumerate(example.shape):
            for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
                symbols.setdefault(symbol, f"{name}.{axis}")
    require_known(dims, list(symbols.values()), "open dimension")
    said, formulas = read_dims(dims)

    def free(symbol: Any, name: str) -> Dim:
        limits = program.range_constraints[symbol]
        # PyTorch traces as if a size were 2 at least, and lets the program run on less.
        low, high = int(limits.lower), int(min(limits.upper, LARGEST_FOUND))
        size = said.get(name, Symbol(name, low if low > 2 else 1, high))
        if name in formulas or (low > 2 and ix.lower(size) < low) or ix.upper(size) > limits.upper:
            raise TilewrightError(
                f"{name!r} was exported for {low}:{high}. Give sizes within that."
            )
        return size

    sizes = {symbol: free(symbol, name) for symbol, name in symbols.items()}
    return {name: Var(name, type_of(x, sizes)) for name, x in examples.items()}


def _output_names(program: ExportedProgram) -> list[str]:
    """Name each result by its place in what the model returns, as in `logits` or `output.1`."""
    shape = program.call_spec.out_spec
    places, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten(range(shape.num_leaves), shape))
    paths = ([str(key).strip(".[]'") for key in path] for path, _ in places)
    names = [
        ".".join(path if path and not path[0].isdigit() else ["output", *path]) for path in paths
    ]
    count = len(names)
    return names if len(set(names)) == count else [f"output.{n}" for n in range(count)]


@contextlib.contextmanager
def _for_inference(module: torch.nn.Module) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    if training and not isinstance(module, torch.fx.GraphModule):
        warnings.warn(
            "The module is in training mode, and is imported as if you had called eval(). Call it.",
            TilewrightWarning,
            stacklevel=5,
        )
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


@contextlib.contextmanager
def _tracing(remedy: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            # PyTorch warns of what its own recurrent layers do.
            warnings.filterwarnings("ignore", r"The tensor attributes [^ ]*\._flat_weights")
            yield
    except Exception as error:  # the user's own code runs here, and may raise anything
        raise TilewrightError(f"PyTorch cannot export the model: {error}\n{remedy}.") from error


def _load(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise TilewrightError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise TilewrightError(
            f"{path} cannot be loaded: {error}. Save it with torch.export.save, and name any file "
            "that defines its own operators with --plugin."
        ) from error


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
