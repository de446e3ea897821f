"""Runs the installed commands, as a user would."""

import json
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent


def command(line):
    name, *args = line.split()
    return [BIN / name, *args]


def run(line, status=0, **options):
    done = subprocess.run(command(line), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def result(line):
    return json.loads(run(f"{line} --json").stdout)
