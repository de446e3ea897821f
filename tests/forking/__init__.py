"""Starts Python processes quickly, by forking a server that has imported Tilewright already.

Importing takes most of the time of a short-lived worker. The command from `python()`
starts a small client instead. The server gives a fork of itself the client's arguments, folder,
environment and open files, and the client ends as that fork does. So callers use `subprocess` as
usual. Limits and privileges are not passed on, and a signal to the client kills the fork.
"""

import atexit
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tilewright.base import workers


def python():
    """Return a command that stands for `python -P`, and is followed by `-c CODE`."""
    return client_of(_server(os.environ.get("LD_LIBRARY_PATH")))


def client_of(address):
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name("client.py")), address]


@functools.cache
def _server(library_path):
    """Return a new server's address. A process reads its library path only once, at its start."""
    folder = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
    with socket.create_server(
        address := f"{folder.name}/socket", family=socket.AF_UNIX
    ) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.forking.server", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            env=os.environ | workers._ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    return address
