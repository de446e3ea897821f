"""The whole jobs that `python -m benchmarks.jobs` times. They use the examples' own code."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "examples"))  # The examples are scripts, which import their neighbours.
