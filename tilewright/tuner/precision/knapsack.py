"""Orders the changes of variant by the time that they save for the error that they add.

Small independent errors add in squares, so choosing is a knapsack. Its greedy solution is one
list of moves, and each prefix of that list is the best plan for its own error.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.transform.quantization.layers import Layer


@dataclass(frozen=True)
class Option:
    variant: str
    saving: float
    error: float


@dataclass(frozen=True)
class Move:
    layer: Layer
    variant: str
    saving: float  # beyond that of the layer's last move
    squared_error: float  # beyond that of the layer's last move


class Moves:
    def __init__(self, options: Mapping[Layer, Sequence[Option]]) -> None:
        self._options = options
        every = (move for layer, own in options.items() for move in _hull(layer, own))
        self._moves = sorted(every, key=lambda move: move.squared_error / move.saving)
        # Entry n of `errors` and `savings` is the estimate for the plan of the first n moves.
        squares = itertools.accumulate((move.squared_error for move in self._moves), initial=0.0)
        self.errors = list(map(math.sqrt, squares))
        self.savings = [0.0, *itertools.accumulate(move.saving for move in self._moves)]

    def __len__(self) -> int:
        return len(self._moves)

    def plan(self, count: int) -> dict[Layer, str]:
        return {move.layer: move.variant for move in self._moves[:count]}

    def error_of(self, plan: Mapping[Layer, str]) -> float | None:
        """Return the estimate for any plan, or None if one of its variants is no option."""
        options = ((self._options.get(layer, ()), name) for layer, name in plan.items())
        errors = [option.error for own, name in options for option in own if option.variant == name]
        return math.hypot(*errors) if len(errors) == len(plan) else None

    def within(self, error: float) -> int:
        """Return the most moves that are estimated to stay within an error."""
        return sum(estimate <= error for estimate in self.errors) - 1


def _hull(layer: Layer, options: Sequence[Option]) -> Iterator[Move]:
    """Yield a layer's moves from float32 on, each to the option with the least error per saving."""
    here = Option("float32", 0, 0)
    while faster := [option for option in options if option.saving > here.saving]:
        moves = {
            o: Move(layer, o.variant, o.saving - here.saving, max(o.error**2 - here.error**2, 0))
            for o in faster
        }
        here = min(faster, key=lambda o: (moves[o].squared_error / moves[o].saving, -o.saving))
        yield moves[here]
