"""What a build or a tuning run is for: the machine, its threads and the arithmetic allowed."""

from dataclasses import dataclass

from tilewright.errors import TilewrightError
from tilewright.target import Target, resolve_target, resolve_threads


@dataclass(frozen=True)
class Settings:
    target: Target
    threads: int
    math: str

    @staticmethod
    def of(target: str = "host", threads: int | None = None, math: str = "fast") -> "Settings":
        if math not in ("fast", "strict"):
            raise TilewrightError(f"math is {math!r}. Use 'fast' or 'strict'.")
        return Settings(resolve_target(target), resolve_threads(threads), math)

    @property
    def strict(self) -> bool:
        return self.math == "strict"
