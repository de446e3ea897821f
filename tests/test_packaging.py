"""The package as users get it: built from a git URL, installed elsewhere, with no compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.programs import program

ROOT = Path(__file__).parents[1]


def test_it_installs_from_a_git_url_and_works_outside_the_checkout(mlp_file, tmp_path):
    program("git")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "tilewright", source / "tilewright")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *step], cwd=source, check=True)
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    install = "-m", "pip", "install", "-q", *offline, "--target", site, f"git+{source.as_uri()}"
    subprocess.run([sys.executable, *install], check=True)
    shutil.rmtree(source)

    def run(*words):
        # -S keeps the checkout's own editable install out of sight.
        env = {"PATH": "", "PYTHONPATH": f"{site}{os.pathsep}{sysconfig.get_path('purelib')}"}
        return subprocess.check_output([sys.executable, "-S", *words], env=env, text=True)

    assert run("-c", "import tilewright; print(tilewright.__file__)").startswith(str(site))
    run(site / "bin/tune", "mlp.onnx", "--trials", "3")
    assert "3 kernels (3 tuned)" in run(site / "bin/build", "--from-db")
