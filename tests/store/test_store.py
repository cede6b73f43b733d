import asyncio
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import anyio
import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from veil.app import open_runtime
from veil.core.errors import LeaseLost, SettingsError, StoreError
from veil.core.messages import user_message
from veil.core.sessions import SessionInfo
from veil.store import leases, messages, sessions, tables, upgrade
from veil.store.database import locate

FIRST_USE = """
import anyio, sys
from veil.app import open_runtime
from veil.core.sessions import SessionInfo
async def main():
    async with open_runtime() as runtime:
        print(flush=True)
        sys.stdin.readline()
        await runtime.sessions.add(SessionInfo(session_id="", cwd="/"), [])
anyio.run(main)
"""


async def test_the_migrations_give_the_declared_schema(home):
    def differences(connection):
        options = {"include_name": lambda name, kind, parents: not (name or "").startswith("message_search")}
        return compare_metadata(MigrationContext.configure(connection, opts=options), tables.metadata)

    config = Config()
    config.set_main_option("script_location", "veil_migrations:.")
    assert ScriptDirectory.from_config(config).get_current_head() == upgrade.HEAD
    async with open_runtime() as runtime:
        assert await runtime.host.database.run(differences) == []
    assert (home / ".veil" / "veil.db").stat().st_mode & 0o077 == 0


async def test_processes_can_share_a_database_from_its_first_moment():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", FIRST_USE], **pipes) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 4
    async with open_runtime() as runtime:
        assert len(await runtime.sessions.list()) == 4


async def test_a_write_without_the_lease_is_refused():
    async with open_runtime() as one, open_runtime() as two:
        database, me = one.host.database, one.host.holder
        await database.run(sessions.create, SessionInfo(session_id="s", cwd="/"))
        async with one.host.leases.hold("s"):
            await database.run(messages.append, "s", me.id, [user_message("kept")])
            assert not await database.run(leases.acquire, "s", two.host.holder)
            await database.run(leases.leave, me)  # as when it is taken for dead
            async with two.host.leases.hold("s"):
                with pytest.raises(LeaseLost):
                    await database.run(messages.append, "s", me.id, [user_message("refused")])
        assert [message.text for message in await two.sessions.messages("s")] == ["kept"]


async def test_a_database_that_cannot_be_used_is_named_and_left_alone(home):
    path = home / ".veil" / "veil.db"
    async with open_runtime() as runtime:
        await runtime.sessions.list()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="newer Veil"):
        async with open_runtime() as runtime:
            await runtime.sessions.list()

    path.write_text("my notes " * 1000)
    with pytest.raises(StoreError, match=r"veil\.db cannot be used"):
        async with open_runtime() as runtime:
            await runtime.sessions.list()
    assert path.read_text() == "my notes " * 1000


@pytest.mark.parametrize("url", ["mysql://u:secret@h/d", "nonsense", "sqlite://"])
def test_a_wrong_url_is_explained_and_not_echoed(url, home):
    with pytest.raises(SettingsError, match="must look like") as caught:
        locate(url, home)
    assert "secret" not in str(caught.value)


async def test_after_a_whole_wait_for_a_lock_the_next_writes_wait_briefly(home, monkeypatch):
    def patience(connection):
        return connection.exec_driver_sql("PRAGMA busy_timeout").scalar()

    monkeypatch.setattr("veil.store.database.BUSY_SECONDS", 0.01)
    async with open_runtime() as runtime:
        database = runtime.host.database
        await runtime.sessions.list()
        with closing(sqlite3.connect(home / ".veil" / "veil.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="locked"):
                await database.run(sessions.create, SessionInfo(session_id="s", cwd="/"))
        monkeypatch.setattr("veil.store.database.BUSY_SECONDS", 600)
        assert await database.run(patience) == 1000
        monkeypatch.setattr("veil.store.database.BUSY_SECONDS", 0)  # the moment has passed
        assert await database.run(patience) == 0


async def test_a_quick_write_that_meets_a_lock_waits_off_the_loop_and_keeps_its_place(home):
    def add(connection, name):
        sessions.create(connection, SessionInfo(session_id=name, cwd="/"))
        done.append((name, threading.current_thread() is threading.main_thread()))

    done = []
    async with open_runtime() as runtime:
        database = runtime.host.database
        await runtime.sessions.list()
        with closing(sqlite3.connect(home / ".veil" / "veil.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            async with anyio.create_task_group() as group:
                group.start_soon(database.quick, add, "first")
                group.start_soon(database.quick, add, "second")
                await anyio.wait_all_tasks_blocked()
                assert done == []
                other.rollback()
        assert done == [("first", False), ("second", True)]
        assert len(await runtime.sessions.list()) == 2


async def test_a_quick_query_never_shares_the_connection_with_one_whose_caller_is_gone(home):
    def slow(connection):
        began.set()
        may_end.wait(30)
        done.append("slow")

    began, may_end, done = threading.Event(), threading.Event(), []
    async with open_runtime() as runtime:
        database = runtime.host.database
        caller = asyncio.create_task(database.run(slow))
        await anyio.to_thread.run_sync(began.wait)
        caller.cancel()
        await asyncio.wait([caller])
        asyncio.get_running_loop().call_soon(may_end.set)
        await database.quick(lambda connection: done.append("quick"))
    assert done == ["slow", "quick"]
