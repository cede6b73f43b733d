"""Upgrading a database of 0.1.0. tests/external runs the same on PostgreSQL."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tests.store.test_released import holds
from tests.support import VEIL
from veil.app import open_runtime
from veil.core.encoding import dumps
from veil.core.messages import Summary
from veil.store.database import locate

RELEASE = Path(__file__).with_name("released") / "0.1.0"
KILLED = """
import os, sys, sqlalchemy
from veil.cli.main import execute

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def kill(connection, cursor, statement, *_):
    if statement.strip().startswith(sys.argv[1]):
        os.kill(os.getpid(), 9)

execute(["sessions", "list"])
"""


@pytest.fixture
def old_database(home):
    """The released database, or its rows in the PostgreSQL that the environment names."""
    (home / ".veil").mkdir(exist_ok=True)
    shutil.copy(RELEASE / "veil.db", home / ".veil")
    if url := os.environ.get("VEIL_DATABASE_URL"):
        source, target = (
            sa.create_engine(locate(u, home / ".veil"), poolclass=sa.NullPool) for u in (None, url)
        )
        with source.connect() as old, target.begin() as new:
            config = Config(attributes={"connection": new})
            config.set_main_option("script_location", "veil_migrations:.")
            command.upgrade(config, "0001")
            (schema := sa.MetaData()).reflect(new, only=lambda name, _: "search" not in name)
            for table in schema.sorted_tables:
                rows = old.execute(sa.select(table)).mappings().all()
                if rows and table.name != "alembic_version":
                    new.execute(table.insert(), rows)


async def check_whole():
    then = json.loads((RELEASE / "contents.json").read_text())
    async with open_runtime() as runtime:
        records = [await runtime.sessions.record(s.session_id) for s in await runtime.sessions.list()]
        assert holds(json.loads(dumps(records)), then["sessions"])
        for record in records:
            tasks = (await runtime.tasks.list(session_id=record.session_id))[::-1]
            turn = -1
            for message in record.messages:
                turn += message.role == "user"
                compacted_by_hand = isinstance(message.parts[0], Summary)
                assert message.task_id == (None if compacted_by_hand else tasks[turn].task_id)


async def test_processes_that_start_together_upgrade_it_once(old_database):
    starting = [
        subprocess.Popen([*VEIL, "sessions", "list", "--json"], stdout=subprocess.PIPE) for _ in range(3)
    ]
    assert [len(json.loads(process.communicate()[0])) for process in starting] == [6, 6, 6]
    await check_whole()


async def test_a_kill_in_the_middle_loses_nothing(old_database):
    for statement in "ALTER TABLE messages", "UPDATE messages", "UPDATE alembic_version":
        assert subprocess.run([sys.executable, "-c", KILLED, statement]).returncode == -signal.SIGKILL
    await check_whole()
