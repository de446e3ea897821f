"""A real PostgreSQL server of our own, on loopback."""

import os
import subprocess
import uuid
from pathlib import Path

import psycopg

from tests.programs import free_port, program

PASSWORD = "hunter2secret"


class Server:
    def __init__(self, folder):
        self.bin = Path(program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).parent
        self.folder, self.port = Path(folder), free_port()
        self.user = 65534 if os.geteuid() == 0 else None  # the server refuses to run as root
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            os.chown(folder, self.user, self.user)
        self._run("initdb", "-U", "team", "-A", "scram-sha-256", "--pwfile=password", "--no-sync")

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-m", "fast")

    def new_database(self, options=""):
        base, name = f"postgresql://team:{PASSWORD}@127.0.0.1:{self.port}", f"d{uuid.uuid4().hex}"
        with psycopg.connect(f"{base}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return f"{base}/{name}"

    def _run(self, name, *words):
        command = [self.bin / name, "-D", "data", *words]
        quiet = {"stdout": subprocess.DEVNULL, "check": True}
        subprocess.run(command, cwd=self.folder, user=self.user, **quiet)
