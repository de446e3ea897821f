"""Has the server run this process's arguments, and ends with the same status or signal."""

import marshal
import os
import signal
import socket
import sys

address, *arguments = sys.argv[1:]
listed = os.listdir("/proc/self/fd")  # noqa: PTH208, since pathlib is slow to import
files = [int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")]
with socket.socket(socket.AF_UNIX) as server:
    server.connect(address)
    socket.send_fds(server, [b"."], files)
    server.sendall(marshal.dumps((arguments, os.getcwd(), dict(os.environ), files)))  # noqa: PTH109
    status = int(server.recv(16))
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
os._exit(status)
