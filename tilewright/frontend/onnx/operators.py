"""Lists the operators that can be imported, and refuses other models before any work is done."""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from types import ModuleType

import onnx

from tilewright.errors import TilewrightError, one_line
from tilewright.frontend import custom
from tilewright.frontend.onnx import (
    arithmetic,
    casts,
    control,
    images,
    indexing,
    layers,
    microsoft,
    quantized,
    recurrent,
    reducing,
    signals,
    sorting,
    tensors,
)
from tilewright.frontend.onnx.functions import (
    Opsets,
    body_versions,
    full_name,
    opsets_of,
    schema_of,
)
from tilewright.frontend.onnx.node import Translation
from tilewright.frontend.onnx.reader import ModelFile

MOST_NODES = 1_000_000  # with every call of a function counted in full
DEEPEST_NESTING = 32  # of subgraphs and calls
NEWEST_OPSET = 29


def _translations(*families: ModuleType, domain: str = "") -> dict[str, Translation]:
    """Return the translations in some modules: their functions with capitalised names."""
    return {
        domain + name: translate
        for family in families
        for name, translate in inspect.getmembers(family, inspect.isfunction)
        if name[0].isupper() and translate.__module__ == family.__name__
    }


# These translations take float16 and bfloat16. The others compute in float32, and round once.
TAKE_HALVES = _translations(tensors, casts, indexing, control, quantized, signals)
# These function bodies run in float32, since their scores and squares overflow half floats.
WIDENED_BODIES = ("Attention", "MeanVarianceNormalization", "SoftmaxCrossEntropyLoss")
TAKE_HALVES |= {"NonMaxSuppression": sorting.NonMaxSuppression, "Unique": sorting.Unique}
TRANSLATIONS = TAKE_HALVES | _translations(arithmetic, reducing, layers, images, recurrent, sorting)
TRANSLATIONS |= _translations(*microsoft.FAMILIES, domain="com.microsoft.")
TRANSLATIONS |= {f"com.microsoft.{name}": own for name, own in microsoft.variants.ALIASES.items()}
TAKE_HALVES |= _translations(*microsoft.WITH_HALVES, domain="com.microsoft.")
TRANSLATIONS |= {
    name: casts.on_held_values(TRANSLATIONS[name], keeps_type=name in casts.MOVES)
    for name in (*casts.MOVES, *casts.READS)
}
# These operators take tensors of int4, float8 and the other narrow types.
TAKE_NARROW = {*casts.MOVES, *casts.READS, "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"}
TAKE_NARROW |= {f"com.microsoft.{name}" for name in microsoft.WITH_NARROW}


def translation_of(node: onnx.NodeProto) -> Translation | None:
    if define := custom.ONNX.get(full_name(node)):
        return lambda emit, *args, **attrs: custom.translate(emit, define, *args, **attrs)
    return TRANSLATIONS.get(full_name(node))


def node_name(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def survey(nodes: Iterable[onnx.NodeProto], opsets: Opsets, file: ModelFile) -> None:
    """Name every operator that is not supported, and refuse what is too large or too deep."""
    if unknown := unsupported(nodes, opsets, file):
        lines = (f"  {one_line(op)} ({len(at)}×, first at {at[0]!r})" for op, at in unknown.items())
        raise TilewrightError(
            "\n".join(["It has operators that are not supported:", *lines])
            + "\nExport it without them, or define them with tw.register_op in a --plugin."
        )


def unsupported(
    nodes: Iterable[onnx.NodeProto], opsets: Opsets, file: ModelFile
) -> dict[str, list[str]]:
    """Return the nodes of each operator that has no translation."""
    unknown: defaultdict[str, list[str]] = defaultdict(list)
    sizes: dict[int, int] = {}  # the node count of each function, so that it is walked only once

    def size(nodes: Iterable[onnx.NodeProto], opsets: Opsets, depth: int) -> int:
        if opsets.get("", 1) > NEWEST_OPSET:
            raise TilewrightError(
                f"Opset {opsets['']} is not supported. Export it with {NEWEST_OPSET} or lower."
            )
        count = 0
        for node in nodes:
            if depth > DEEPEST_NESTING:
                raise TilewrightError(
                    f"Subgraphs and calls nest more than {DEEPEST_NESTING} deep at "
                    f"{node_name(node)!r}, or a function calls itself. Export a flatter model."
                )
            count += 1 + sum(size(a.g.node, opsets, depth + 1) for a in node.attribute if a.g.node)
            if (function := file.function(node)) is not None:
                if id(function) not in sizes:
                    inner = opsets | opsets_of(function.opset_import)
                    sizes[id(function)] = size(function.node, inner, depth + 1)
                count += sizes[id(function)]
            elif not (translation_of(node) or body_versions(schema_of(node, opsets))):
                unknown[full_name(node)].append(node_name(node))
        return count

    if (count := size(nodes, opsets, 0)) > MOST_NODES:
        raise TilewrightError(
            f"It has {count:,} nodes, and the limit is {MOST_NODES:,}. Export it in parts."
        )
    return dict(sorted(unknown.items()))
