"""Describes a model as `InferenceSession` shows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat

from tilewright.options.cuts import Cut, parse_cuts, require_mask, require_mask_shape
from tilewright.runtime.artifact import Manifest

_SPELLINGS = {"float32": "float", "float64": "double"}
_HUGE = 1 << 62  # larger than any size


@dataclass(frozen=True)
class NodeArg:
    """Describes an input or output. A dimension is a size, a name, or None."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]

    @staticmethod
    def of(name: str, dtype: str, shape: Sequence[int | str | None]) -> "NodeArg":
        return NodeArg(name, f"tensor({_SPELLINGS.get(dtype, dtype)})", list(shape))

    @property
    def _dtype(self) -> str:
        own = self.type.removeprefix("tensor(").removesuffix(")")
        return next((name for name, theirs in _SPELLINGS.items() if theirs == own), own)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Reads:
    """Holds a session's `read` and `padding`."""

    cuts: Sequence[str] = ()
    padding: str | None = None
    is_optional: bool = False  # the padding is only for a model that has such a mask

    def for_inputs(self, inputs: Sequence[NodeArg]) -> "Reads":
        has_mask = any(x.name == self.padding and len(x.shape) == 2 for x in inputs)
        return Reads(self.cuts, self.padding if has_mask or not self.is_optional else None)


@dataclass(frozen=True)
class Description:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata
    defaults: list[NodeArg] = field(default_factory=list)  # inputs that need not be fed
    weights: list[str] = field(default_factory=list)  # the names that options may replace
    external: list[tuple[str, str]] = field(default_factory=list)  # such weights, and their files
    operators: frozenset[str] = frozenset()
    denotations: dict[str, list[str]] = field(default_factory=dict)  # of the inputs' axes

    @staticmethod
    def of(manifest: Manifest) -> "Description":
        inputs, outputs = (
            [NodeArg.of(info.name, info.dtype, info.shape) for info in infos]
            for infos in ([*manifest.fed, *manifest.state], manifest.returned)
        )
        return Description(inputs, outputs, ModelMetadata(**manifest.metadata))

    def open_dims(self) -> tuple[list[str], list[str]]:
        """Return the names and the denotations by which options may fix the inputs' sizes."""
        names = {dim for arg in self.inputs for dim in arg.shape if isinstance(dim, str)}
        return sorted(names), sorted({d for each in self.denotations.values() for d in each if d})

    def with_sizes(self, size_of: Callable[[str | None, str], int | None]) -> "Description":
        """Fix the open dimensions that `size_of` has a size for, by their name and denotation."""
        named: dict[int | str | None, int] = {}  # so that the outputs follow

        def sized(dim: int | str | None, denotation: str) -> int | str | None:
            if isinstance(dim, int) or (size := size_of(dim, denotation)) is None:
                return dim
            return named.setdefault(dim, size) if dim else size

        inputs = [
            replace(x, shape=list(map(sized, x.shape, self.denotations.get(x.name, repeat("")))))
            for x in self.inputs
        ]
        outputs = [replace(y, shape=[named.get(d, d) for d in y.shape]) for y in self.outputs]
        return replace(self, inputs=inputs, outputs=outputs)

    def as_read(self, reads: Reads) -> "Description":
        """Describe only the outputs that are read, as they are cut. Refuse a wrong mask."""
        if (padding := reads.padding) is not None:
            require_mask(padding, shapes := {x.name: x.shape for x in self.inputs})
            if shapes[padding]:  # a model may declare no shape
                require_mask_shape(padding, shapes[padding])
        if not (cuts := parse_cuts(reads.cuts, [y.name for y in self.outputs])):
            return self
        return replace(
            self, outputs=[_cut(y, cuts[y.name]) for y in self.outputs if y.name in cuts]
        )


def _cut(output: NodeArg, cut: Cut) -> NodeArg:
    def length(dim: int | str | None, item: slice) -> int | str | None:
        if isinstance(dim, int):
            return len(range(dim)[item])
        # An open dimension is taken not to be empty.
        least, most = (len(range(n)[item]) for n in (1, _HUGE))
        return dim if most == _HUGE else least if least == most and least else None

    pairs = zip(output.shape, cut.by_axis(output.shape), strict=True) if output.shape else ()
    return replace(output, shape=[length(n, item) for n, item in pairs if isinstance(item, slice)])
