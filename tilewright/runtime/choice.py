"""Chooses among the targets of a build, by one rule for Python and for the C library.

`choices` settles an order without looking at any machine. A loader takes the first choice whose
conditions its CPU meets: here by `chosen`, and in C from a table of the same choices.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from tilewright.base.target import Target, host, missing_on_host
from tilewright.runtime.artifact import Manifest

T = TypeVar("T", Manifest, Target)

# The CPUs that a loader knows by name. C has no LLVM to ask, so it looks for these first hex digits
# in the CPU's own number: EAX of CPUID leaf 1 on x86, and MIDR_EL1 without its variant on Arm.
CPU_NUMBERS = {
    "haswell": "0306c 0306f 04065 04066", "broadwell": "0306d 04067 0406f 05066",
    "skylake": "0406e 0506e 0806e 0906e 0a065 0a066", "skylake-avx512": "050653 050654",
    "cascadelake": "050655 050656 050657", "cooperlake": "05065a 05065b",
    "tigerlake": "0806c 0806d", "icelake-client": "0706d 0706e", "icelake-server": "0606a 0606c",
    "rocketlake": "0a067", "sapphirerapids": "0806f", "emeraldrapids": "0c06f",
    "graniterapids": "0a06d", "alderlake": "09067 0906a", "raptorlake": "0b067 0b06a 0b06f",
    "meteorlake": "0a06a 0a06c", "arrowlake": "0b065 0c065", "arrowlake-s": "0c066",
    "lunarlake": "0b06d", "pantherlake": "0c06c", "gracemont": "0b06e", "sierraforest": "0a06f",
    "clearwaterforest": "0d06d",
    "znver1": "80 81 82", "znver2": "83 840f7 86 87 89 8a", "znver3": "a0 a2 a3 a4 a5",
    "znver4": "a1 a6 a7 aa", "znver5": "b0 b1 b2 b4 b6 b7",
    "neoverse-n1": "410fd0c", "neoverse-n2": "410fd49", "neoverse-n3": "410fd8e",
    "neoverse-v1": "410fd40", "neoverse-v2": "410fd4f", "neoverse-v3": "410fd84",
    "cortex-a53": "410fd03", "cortex-a72": "410fd08", "cortex-a76": "410fd0b", "ampere1": "c00fac3",
    "ampere1a": "c00fac4", "a64fx": "460f001",
}  # fmt: skip


class Choice(NamedTuple):
    """Offers the target at `position` to a CPU that has its level and meets these conditions."""

    position: int
    needs_extensions: bool  # it has all that the target uses, so no kernel runs in portable form
    needs_name: bool  # it is the very CPU that the target was built for


def choices(targets: Sequence[T]) -> list[Choice]:
    """Return the choices, best first. Of targets that rank alike, the one listed first wins."""
    ranked = sorted(enumerate(targets), key=lambda t: (-len(t[1].features), -len(t[1].extensions)))
    return [
        Choice(position, needs_extensions, needs_name)
        for needs_extensions, needs_name in itertools.product((True, False), repeat=2)
        for position, target in ranked
        if target.cpu in CPU_NUMBERS or not needs_name
    ]


def chosen(targets: Sequence[T]) -> int:
    """Return the position of the target for this machine. If none runs here, it is the nearest."""
    own, lacking = host(), [missing_on_host(t.arch, tuple(t.features)) for t in targets]
    for n, needs_extensions, needs_name in choices(targets):
        has_extensions = not needs_extensions or set(targets[n].extensions) <= set(own.extensions)
        if not lacking[n] and has_extensions and (not needs_name or targets[n].cpu == own.cpu):
            return n
    return min(range(len(targets)), key=lambda n: (targets[n].arch != own.arch, len(lacking[n])))
