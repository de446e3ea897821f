"""A real Dask scheduler and workers, bound to loopback."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import distributed

from tests.programs import free_port
from tests.waiting import wait_until

_LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


class Cluster(contextlib.ExitStack):
    def __init__(self, scheme="tcp"):
        super().__init__()
        port, self.scheme = free_port(), scheme
        self.address, self.workers = f"{scheme}://127.0.0.1:{port}", []
        self._start(["scheduler", "--port", str(port)])

    def add_workers(self, *machines, cores=(), **env):
        """Each is declared to be on the machine named, and may be pinned to a core."""
        for number, machine in enumerate(machines):
            words = ["worker", self.address, "--no-nanny", "--nthreads", "1"]
            self.workers.append(self._start(words, TILEWRIGHT_MACHINE=machine, **env))
            if cores:
                os.sched_setaffinity(self.workers[-1].pid, [cores[number]])
        with distributed.Client(self.address, timeout=120, set_as_default=False) as client:
            wait_until(lambda: len(client.nthreads()) == len(self.workers))

    def _start(self, words, **env):
        dask = Path(sys.executable).with_name("dask")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [dask, *words, "--protocol", self.scheme, *_LOOPBACK]
        process = self.enter_context(subprocess.Popen(command, env=os.environ | env, **quiet))
        self.callback(process.kill)
        return process
