"""Defines `Signature`, which says which shapes a build takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.options.dims import Formula
from tilewright.runtime.artifact import TensorInfo

if TYPE_CHECKING:
    from tilewright.ir import Var

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[TensorInfo]
    dims: Mapping[str, Sequence[int]]
    steps: Mapping[str, int]

    @staticmethod
    def of(params: Sequence["Var"]) -> "Signature":
        from tilewright.compiler.assembly.assemble import free_dims
        from tilewright.compiler.assembly.ends import tensor_info
        from tilewright.ir.graph import tensor_type
        from tilewright.ir.index import leaves

        kinds = {param.name: tensor_type(param) for param in params}
        free = leaves(*(dim for kind in kinds.values() for dim in kind.shape))
        return Signature([tensor_info(*pair) for pair in kinds.items()], **free_dims(free))

    def takes(self, shapes: Shapes) -> bool:
        """Return whether the shapes fit. A formula that does not parse is left to the run."""
        sizes: dict[str, int] = {}

        def fits(dim: int | str, size: int) -> bool:
            if isinstance(dim, int) or dim not in self.dims:
                return dim == size or isinstance(dim, str)
            (low, high), step = self.dims[dim], self.steps.get(dim, 1)
            return low <= size <= high and size % step == 0 and sizes.setdefault(dim, size) == size

        ranks = {info.name: len(info.shape) for info in self.inputs}
        is_alike = ranks == {name: len(shape) for name, shape in shapes.items()}
        if not (is_alike and all(all(map(fits, x.shape, shapes[x.name])) for x in self.inputs)):
            return False
        return not any(
            formula.contradicts(shapes[name][axis], sizes) for name, axis, formula in self._formulas
        )

    @cached_property
    def _formulas(self) -> list[tuple[str, int, Formula]]:
        """Return the input, the axis and the formula of each dimension that follows from others."""
        return [
            (info.name, axis, formula)
            for info in self.inputs
            for axis, dim in enumerate(info.shape)
            if isinstance(dim, str) and dim not in self.dims and (formula := Formula.parse(dim))
        ]
