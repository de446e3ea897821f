"""Describes what a build or a tuning run is for: the machine, its threads and its math."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.base.host import resolve_threads
from tilewright.base.target import GPUS, Target, resolve_target
from tilewright.errors import TilewrightError, listed

EVERYTHING_ELSE = "*"


@dataclass(frozen=True)
class Settings:
    """Holds a compilation's options, checked and resolved. `of` takes them as users give them."""

    target: Target
    threads: int
    math: str
    accelerator: Target | None = None  # a GPU, in which case `target` is its host CPU
    place: tuple[tuple[str, str], ...] = ()  # node names or operator types, with "cpu" or "cuda"
    # Whether the user left `threads` to the default. No kernel depends on this, so keys omit it.
    leaves_threads_open: bool = field(default=False, compare=False, repr=False)
    # Whether kernels check their accesses. It is in the environment so that subprocesses see it.
    is_checked: bool = field(default_factory=lambda: os.environ.get("TILEWRIGHT_CHECKED") == "1")

    @staticmethod
    def of(
        target: str = "host",
        threads: int | None = None,
        math: str = "fast",
        place: Mapping[str, str] | None = None,
    ) -> "Settings":
        if math not in ("fast", "strict"):
            raise TilewrightError(f"math is {math!r}. Use 'fast' or 'strict'.")
        gpu = GPUS.get(target := str(target).strip().lower())
        cpu = resolve_target("host" if gpu else target)
        resolved = cpu, resolve_threads(threads), math, gpu, _pins(place or {}, gpu)
        return Settings(*resolved, leaves_threads_open=threads is None)

    @property
    def is_strict(self) -> bool:
        return self.math == "strict"

    @property
    def target_name(self) -> str:
        """Return the target's name for `--target`, with `host` resolved to an actual CPU."""
        return (self.accelerator or self.target).name

    @property
    def options(self) -> dict[str, object]:
        """Return the settings as a config file would give them."""
        given = {"threads": self.threads, "target": self.target_name, "math": self.math}
        return given | ({"place": dict(self.place)} if self.place else {})

    @property
    def by_device(self) -> list["Settings"]:
        """Return the settings for the kernels of each device, the host's first."""
        own = replace(self, accelerator=None, place=())
        if self.accelerator is None:
            return [own]
        return [own, replace(own, target=self.accelerator, threads=1)]

    def with_targets(self, target: Target, accelerator: Target | None = None) -> "Settings":
        return replace(self, target=target, accelerator=accelerator)


def target_names(given: str | Sequence[str]) -> list[str]:
    """Return the distinct targets that were asked for: either some CPUs, or one GPU."""
    names = [str(name).strip().lower() for name in ([given] if isinstance(given, str) else given)]
    if not names or (len(set(names)) > 1 and not GPUS.keys().isdisjoint(names)):
        raise TilewrightError(f"The targets are {listed(names)}. Give some CPUs, or one GPU.")
    firsts: dict[str, str] = {}
    for name in names:
        firsts.setdefault(Settings.of(name).target_name if len(names) > 1 else name, name)
    return list(firsts.values())


def parse_device(name: str) -> str:
    if name not in ("cpu", "cuda"):
        raise TilewrightError(f"There is no device {name!r}. Use 'cpu' or 'cuda'.")
    return name


def _pins(place: Mapping[str, str], gpu: Target | None) -> tuple[tuple[str, str], ...]:
    if not isinstance(place, Mapping):
        raise TilewrightError(f"place is {place!r}. Give a mapping like {{'Softmax': 'cpu'}}.")
    for key, device in place.items():
        if parse_device(device) == "cuda" and gpu is None:
            raise TilewrightError(
                f"{key!r} is placed on a GPU, but the target is a CPU. Add --target cuda:sm_90."
            )
    return tuple((str(key), device) for key, device in place.items())
