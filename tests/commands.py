"""Runs Tilewright's commands as a user would type them. They need not be installed.

`run` calls a command in this process, which saves a second or two of imports. `run_alone` and
`command` are for tests that need a process: of its signals, limits, environment or imports.
"""

import contextlib
import io
import json
import logging
import pkgutil
import signal
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
_SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def run(line, status=0):
    words, out, err = line.split(), io.StringIO(), io.StringIO()
    with (
        _settings_restored(),
        mock.patch.object(sys, "argv", words),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            ended = pkgutil.resolve_name(_SCRIPTS[words[0]])()
        except SystemExit as ending:
            ended = ending.code
    done = subprocess.CompletedProcess(words, ended or 0, out.getvalue(), err.getvalue())
    return _checked(done, status)


def result(line):
    return json.loads(run(f"{line} --json").stdout)


def run_alone(line, status=0, **options):
    """Run a command in a new process. The options are those of `subprocess.run`."""
    done = subprocess.run(command(line), capture_output=True, text=True, **options)
    return _checked(done, status)


def command(line):
    """Return the arguments that start a command as its installed script would."""
    name, *args = line.split()
    module, function = _SCRIPTS[name].split(":")
    script = (
        f"import sys; sys.argv[0] = {name!r}; sys.path.insert(0, {str(ROOT)!r}); "
        f"from {module} import {function}; sys.exit({function}())"
    )
    return [sys.executable, "-P", "-c", script, *args]


def _checked(done, status):
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


@contextlib.contextmanager
def _settings_restored():
    """A command sets up logging, warnings and signals for the whole process."""
    log = logging.getLogger("tilewright")
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(mock.patch.multiple(log, handlers=[], propagate=log.propagate))
        stack.callback(log.setLevel, log.level)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        yield
