"""Runs each example of docs/libraries.md as it is written, in a process of its own."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.clients.packages import let_rembg_find_its_stand_in, photograph
from benchmarks.clients.stand_ins import stand_ins
from benchmarks.clients.work import Mismatch, expecting_builds

_ROOT = Path(__file__).parents[2]


def _check(code: str) -> str:
    let_rembg_find_its_stand_in()
    with tempfile.TemporaryDirectory() as folder:
        for each in stand_ins().iterdir():
            Path(folder, each.name).symlink_to(each)
        shutil.copy(photograph("astronaut.png"), Path(folder, "photo.png"))
        Path(folder, "example.py").write_text(code)
        command, env = [sys.executable, "-m", __name__], os.environ | {"PYTHONPATH": str(_ROOT)}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise Mismatch(done.stderr[-2000:])
    return " ".join(done.stdout.split())[-100:]


def checks() -> dict[str, Callable[[], str]]:
    """Return a check for each section that has an example, by its heading."""
    sections = re.split(r"(?m)^#+ ", (_ROOT / "docs" / "libraries.md").read_text())
    examples = ((each.split("\n")[0], re.search(r"(?s)```py\n(.*?)```", each)) for each in sections)
    return {title: partial(_check, found[1]) for title, found in examples if found}


if __name__ == "__main__":
    with expecting_builds():
        runpy.run_path("example.py")
