"""Holds a nightly build to its error budget, on that night's held-out samples."""

from dataclasses import dataclass

from tilewright.bench.measures import errors_on, halves
from tilewright.bench.samples import Samples
from tilewright.bench.steps import Feed
from tilewright.errors import TilewrightError
from tilewright.runtime.model import Model


@dataclass(frozen=True)
class BudgetCheck:
    samples: Samples
    budget: float
    measure: str = "l2"
    tolerance: float = 0  # an `l2` error that is mere rounding, and passes any budget
    source: str = "the strict build, on the held-out samples"

    @property
    def feeds(self) -> Feed:
        return self.samples.typical

    def check(self, model: Model) -> float:
        """Return the model's error, if that is within the budget."""
        held_out = halves(len(self.samples))[1]
        errors = errors_on(model, self.samples, {"l2", self.measure}, numbers=held_out)
        if (error := errors[self.measure].value) > self.budget and errors[
            "l2"
        ].value > self.tolerance:
            raise TilewrightError(
                f"The build's {self.measure} error is {error:.2g}, over {self.budget:g}."
            )
        return error
