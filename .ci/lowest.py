"""Prints the requirements of `make test-lowest`: each declared floor, and the tests' own tools."""

import re
import tomllib
from itertools import chain
from pathlib import Path

_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)(?P<extras>\[.*\])?(>=(?P<floor>[\w.]+))?")


def lowest_requirements(project: dict) -> list[str]:
    """A floor overrules the `test` extra, which may ask for a later release of the same package."""
    extras = project["optional-dependencies"]
    chosen = {_REQUIREMENT.match(line)["name"]: line for line in extras["test"]}
    del chosen[project["name"]]
    for line in chain(project["dependencies"], *extras.values()):
        if (found := _REQUIREMENT.match(line))["floor"]:
            chosen[found["name"]] = f"{found['name']}{found['extras'] or ''}=={found['floor']}"
    chosen["cuda-bindings"] = "cuda-bindings"  # the lowest torch asks for a later one on Linux
    return sorted(chosen.values())


if __name__ == "__main__":
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    print(*lowest_requirements(settings["project"]), sep="\n")
