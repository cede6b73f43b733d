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


@pytest.fixture(scope="session")
def cluster():
    """The server's URL, without a database."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "These tests need PostgreSQL's server programs: apt-get install postgresql"
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:

        def run(program, *args):
            command = [Path(initdb).with_name(program), "-D", "data", *args]
            subprocess.run(command, cwd=folder, user=user, env={}, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        run(
            "initdb",
            "-U",
            "veil",
            "--pwfile=password",
            "-A",
            "password",
            "-E",
            "UTF8",
            "--locale=C.UTF-8",
            "-N",
        )
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start")
        try:
            yield f"postgresql://veil:{_SPELLED}@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture
def database_url(cluster):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{cluster}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{cluster}/{name}"
