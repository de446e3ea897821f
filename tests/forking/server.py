"""Imports Tilewright once, and forks for each client. It ends when its standard input closes."""

import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import sys
import threading

from tests import clock, forking
from tilewright.base import workers
from tilewright.bench import timing

PRELOADED = "tilewright.nightly.night", "tilewright.frontend.onnx", "alembic.command"
MOST_FILES = 64


def next_client(listener):
    """Return a client's connection, in a fork of the server."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client = listener.accept()[0]
        if not os.fork():
            listener.close()
            return client
        client.close()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def supervise(child, client):
    """Tell the client how the child ended, or kill the child if the client ends first."""

    def kill_with_client():
        with contextlib.suppress(OSError):
            select.select([client], [], [])
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=kill_with_client, daemon=True).start()
    with contextlib.suppress(OSError):
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def take_over(client):
    """Fork again, and return the client's arguments in a process that has its surroundings."""
    try:
        received = socket.recv_fds(client, 1, MOST_FILES)[1]
        with client.makefile("rb") as stream:
            arguments, folder, environment, numbers = marshal.load(stream)
    except (EOFError, OSError):  # a worker that was never needed is killed at any moment
        os._exit(0)
    if child := os.fork():
        for file in received:
            os.close(file)
        supervise(child, client)
    client.close()
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(*numbers, *received) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(aside, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    return arguments


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    python = forking.client_of(listener.getsockname())
    workers._python, timing.time = lambda: python, clock.HURRIED
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()

    option, code, *arguments = take_over(next_client(listener))
    sys.argv = [option, *arguments]
    exec(code, {"__name__": "__main__"})


main()
