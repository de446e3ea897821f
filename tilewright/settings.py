"""What a build or a tuning run is for: the machine, its threads and the arithmetic allowed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.errors import TilewrightError
from tilewright.target import GPUS, Gpu, Target, resolve_target, resolve_threads

EVERYTHING_ELSE = "*"


@dataclass(frozen=True)
class Settings:
    target: Target
    threads: int
    math: str
    gpu: Gpu | None = None  # beside the CPU that is the `target`
    place: tuple[tuple[str, str], ...] = ()  # node names or operator types, with "cpu" or "cuda"

    @staticmethod
    def of(
        target: str = "host",
        threads: int | None = None,
        math: str = "fast",
        place: Mapping[str, str] | None = None,
    ) -> "Settings":
        if math not in ("fast", "strict"):
            raise TilewrightError(f"math is {math!r}. Use 'fast' or 'strict'.")
        gpu = GPUS.get(target)
        cpu = resolve_target("host" if gpu else target)
        return Settings(cpu, resolve_threads(threads), math, gpu, _pins(place or {}, gpu))

    @property
    def strict(self) -> bool:
        return self.math == "strict"

    @property
    def target_name(self) -> str:
        """As `--target` takes it, and the same on any machine."""
        return f"cuda:{self.gpu.cpu}" if self.gpu else self.target.cpu

    @property
    def options(self) -> dict[str, object]:
        """As a config would say them."""
        said = {"threads": self.threads, "target": self.target_name, "math": self.math}
        return said | ({"place": dict(self.place)} if self.place else {})

    def with_gpu_named(self, label: str) -> "Settings":
        """Records are kept for each model of GPU, not only for its architecture."""
        return replace(self, gpu=self.gpu and replace(self.gpu, features=(label,)))

    def of_device(self, is_gpu: bool) -> "Settings":
        """For the kernels of one device, which is then the `target`."""
        if not is_gpu:
            return replace(self, gpu=None, place=())
        if self.gpu is None:
            raise TilewrightError(
                "A value is placed on a GPU, but the target is a CPU. Add --target cuda:sm_90."
            )
        return Settings(self.gpu, 1, self.math, self.gpu)


def parse_device(name: str) -> str:
    if name not in ("cpu", "cuda"):
        raise TilewrightError(f"There is no device {name!r}. Use 'cpu' or 'cuda'.")
    return name


def _pins(place: Mapping[str, str], gpu: Gpu | None) -> tuple[tuple[str, str], ...]:
    if not isinstance(place, Mapping):
        raise TilewrightError(f"place is {place!r}. Give a mapping like {{'Softmax': 'cpu'}}.")
    for key, device in place.items():
        if parse_device(device) == "cuda" and gpu is None:
            raise TilewrightError(
                f"{key!r} is placed on a GPU, but the target is a CPU. Add --target cuda:sm_90."
            )
    return tuple((str(key), device) for key, device in place.items())
