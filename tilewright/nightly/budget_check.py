"""Holds a nightly build to its error budget, on that night's held-out samples."""

from dataclasses import dataclass

from tilewright.bench.error import error_on
from tilewright.bench.samples import Samples
from tilewright.bench.steps import Feed
from tilewright.errors import TilewrightError
from tilewright.runtime.model import Model
from tilewright.tuner.precision.search import halves


@dataclass(frozen=True)
class BudgetCheck:
    samples: Samples
    budget: float
    source: str = "the strict build, on the held-out samples"

    @property
    def feeds(self) -> Feed:
        return self.samples.typical

    def check(self, model: Model) -> float:
        """Return the model's error, if that is within the budget."""
        error = error_on(model, self.samples, halves(self.samples)[1]).value
        if not error <= self.budget:
            raise TilewrightError(f"The build's error is {error:.2g}, over {self.budget:g}.")
        return error
