"""A throwaway PostgreSQL cluster on loopback, and a fresh database in it for each test."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

PASSWORD = "test p@ss/word%"
_SPELLED = "test%20p%40ss%2Fword%25"


class Cluster:
    """It runs for the length of a `with` block. `wrapper` is a command that changes the user."""

    def __init__(self, wrapper=()):
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        assert initdb, "These tests need PostgreSQL's server programs: apt-get install postgresql"
        self._programs, self._wrapper = Path(initdb).parent, wrapper
        self._user = "nobody" if os.geteuid() == 0 and not wrapper else None  # it refuses to run as root
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"postgresql://veil:{_SPELLED}@127.0.0.1:{self._port}"
        """Without a database."""

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(dir="/tmp"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-Uveil", "--pwfile=password", "-Apassword", "-EUTF8", "--locale=C.UTF-8", "-N")
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop("immediate")
        shutil.rmtree(self._folder)

    def start(self):
        self._run("pg_ctl", "-t600", "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k '' -F", "start")

    def stop(self, mode):
        self._run("pg_ctl", "-t600", "-m", mode, "stop")

    def _run(self, program, *args):
        command = [*self._wrapper, self._programs / program, "-D", "data", *args]
        subprocess.run(
            command, cwd=self._folder, user=self._user, env={}, check=True, stdout=subprocess.DEVNULL
        )


@pytest.fixture(scope="session")
def cluster():
    """The server's URL, without a database."""
    with Cluster() as running:
        yield running.url


@pytest.fixture
def database_url(cluster):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{cluster}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{cluster}/{name}"
