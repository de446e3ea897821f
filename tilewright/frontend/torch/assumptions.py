"""Makes every run check the assumptions that PyTorch made while it traced the graph.

Assumptions on data are assertions in the graph already. Those on the inputs' sizes are guards,
which PyTorch keeps beside the graph as Python text. This module makes them assertions too.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import bound_sympy

from tilewright.errors import TilewrightError
from tilewright.frontend.torch.node import Node, Scalar, translates
from tilewright.ir.expr import apply

_aten = torch.ops.aten
_SIZE = re.compile(r"\bL(\[.*?)\.size\(\)\[(\d+)\]")
# PyTorch traces as if no size were 1. A run may have such sizes, so these guards are skipped.
_NOT_ONE = re.compile(r"(?!.* (and|or) ).* (!= 1|> 1|>= 2)")
_FUNCTIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: torch.sym_not,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "torch.sym_float": torch.sym_float,
    "torch._sym_sqrt": torch._sym_sqrt,
    "math.sqrt": torch._sym_sqrt,
    "math.trunc": math.trunc,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
}


def is_assertion(node: torch.fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in (
        _aten._assert_async,
        _aten._assert_scalar,
    )


@translates("_assert_async _assert_scalar")
def _assert(emit: Node, holds: Scalar, message: str = "") -> None:
    fails = emit.map(lambda x: apply("xor", x, True), emit.tensor(holds, "bool"))
    emit.check(fails, f"An assertion of the model fails: {message or emit.fx.name}".rstrip("."))


def assert_guards(program: ExportedProgram, original: ExportedProgram) -> None:
    """Add to a decomposed program an assertion for each guard that its ranges do not imply.

    Decomposing may add guards, and loses those of an `original` that was loaded from a file.
    """
    texts = (text for each in (original, program) for text in getattr(each, "_guards_code", ()))
    if not (guards := dict.fromkeys(filter(_SIZE.search, texts))):
        return
    graph, inputs = program.graph, _inputs_by_path(program)

    def size(found: re.Match[str]) -> str:
        first, *rest = re.findall(r"\w+", found[1])
        # `first` may be only the name of the model's **kwargs.
        node = inputs.get("_".join([first, *rest])) or inputs["_".join(rest)]
        return f"{node.name}.shape[{found[2]}]"

    for guard in guards:
        if _NOT_ONE.fullmatch(guard) or re.search(r"\.(stride|storage_offset)\(", guard):
            continue
        try:
            tree = ast.parse(_SIZE.sub(size, guard), mode="eval").body
            with graph.inserting_before(graph.output_node()):
                holds = _traced(graph, tree)
                if not _is_implied(_example(holds), program):
                    message = f"It was exported only for {ast.unparse(tree)}"
                    graph.call_function(_aten._assert_scalar.default, (holds, message))
        except (KeyError, SyntaxError) as error:
            raise TilewrightError(
                f"The model was exported only for {guard}, which a build cannot check. "
                "Export it with those sizes fixed, or with a torch.export.Dim for each."
            ) from error


def _inputs_by_path(program: ExportedProgram) -> dict[str, torch.fx.Node]:
    """Return the input nodes, keyed by their paths in the arguments: `past[0]` gives `past_0`."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    given = [nodes[spec.arg.name] for spec in specs if spec.kind == InputKind.USER_INPUT]
    args, kwargs = pytree.tree_unflatten(map(_example, given), program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    paths = pytree.tree_leaves_with_path({**dict(zip(names, args, strict=False)), **kwargs})
    words = ("_".join(re.findall(r"\w+", pytree.keystr(path))) for path, _ in paths)
    by_number = {f"flat_args_{n}": node for n, node in enumerate(given)}
    return by_number | dict(zip(words, given, strict=False))


def _traced(graph: torch.fx.Graph, tree: ast.expr) -> Any:
    """Add the nodes that compute a guard, or a part of one. Raise a `KeyError` for other text."""

    def call(function: Callable[..., Any], *args: Any) -> Any:
        value = function(*map(_example, args))
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        (node := graph.call_function(function, args)).meta["val"] = value
        return node

    match tree:
        case ast.Constant(value):
            return value
        case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(axis)):
            tensor = next(x for x in graph.find_nodes(op="placeholder") if x.name == name)
            return call(_aten.sym_size.int, tensor, axis)
        case ast.UnaryOp(op, operand):
            function, parts = _FUNCTIONS[type(op)], [operand]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            function, parts = _FUNCTIONS[type(op)], [left, right]
        case ast.BoolOp(op, parts):
            function = _FUNCTIONS[type(op)]
        case ast.Call(name, parts):
            function = _FUNCTIONS[ast.unparse(name)]
        case _:
            raise KeyError(tree)
    first, *rest = (_traced(graph, part) for part in parts)
    if not rest:
        return call(function, first)
    return functools.reduce(functools.partial(call, function), rest, first)


def _example(x: Any) -> Any:
    return x.meta.get("val") if isinstance(x, torch.fx.Node) else x


def _is_implied(holds: Any, program: ExportedProgram) -> bool:
    if not isinstance(holds, torch.SymBool):
        return bool(holds)
    return bool(bound_sympy(holds.node.expr, program.range_constraints).lower)
