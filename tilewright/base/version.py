"""Holds the version, and tells apart installations that could compile a kernel differently."""

import functools
import hashlib
import platform
from pathlib import Path

import llvmlite

VERSION = "0.1.0"  # both `pyproject.toml` files read it here


@functools.cache
def release() -> str:
    """Identify this installation by a hash of its source, since a version misses some edits."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.ll")]):
        digest.update(path.read_bytes())
    python = ".".join(platform.python_version_tuple()[:2])
    tools = f"llvmlite {llvmlite.__version__}, Python {python}"
    return f"Tilewright {digest.hexdigest()[:16]} ({tools})"
