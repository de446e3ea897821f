"""The first part of `make gpu-check`: describes the machine, and names all that it lacks."""

import platform
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement

from tests.gpu.check import ROOT

_TOOLS = "hypothesis", "onnxruntime", "pytest", "pytest-xdist"


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    return [*project["dependencies"], *extras["cuda"], *extras["torch"], *_TOOLS]


def unmet(lines):
    """Yield a sentence for each requirement that is not met, or that one which is met has."""
    waiting, seen = list(lines), set()
    while waiting:
        need = Requirement(waiting.pop(0))
        if need in seen or (need.marker and not need.marker.evaluate({"extra": ""})):
            continue
        seen.add(need)
        try:
            version = metadata.version(need.name)
        except metadata.PackageNotFoundError:
            yield f"{need.name}{need.specifier} is missing."
            continue
        if not need.specifier.contains(version, prereleases=True):
            yield f"{need.name} is {version}, and {need.name}{need.specifier} is needed."
        elif need.name != "torch":  # its CUDA libraries may have come with the system
            waiting += metadata.requires(need.name) or ()


def main():
    print(f"Python {platform.python_version()}.")
    if problems := list(unmet(requirements())):
        sys.exit("\n".join(problems))
    names = (Requirement(line).name for line in requirements())
    print(", ".join(f"{name} {metadata.version(name)}" for name in names) + ".")

    import torch

    from tilewright.errors import TilewrightError
    from tilewright.runtime.cuda import open_device

    try:
        device = open_device("sm_80")
    except TilewrightError as error:
        sys.exit(str(error))
    print(f"{device.name}, sm_{device.capability}.")
    if not torch.cuda.is_available():
        sys.exit("This PyTorch cannot use the GPU. Install one that is built for CUDA.")


if __name__ == "__main__":
    main()
