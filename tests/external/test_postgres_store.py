"""The store, batches and teams on a real PostgreSQL."""

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event

from tests.external.postgres import PASSWORD, cluster, database_url  # noqa: F401
from tests.queue import test_background, test_batches
from tests.store import test_store, test_upgrade
from tests.store.test_search import check_search
from tests.support import configure
from veil.app import open_runtime
from veil.core.errors import CommitInDoubt
from veil.store import tables
from veil.testing import Call, Fail, ScriptedModel, script


@pytest.fixture(autouse=True)
def on_postgresql(database_url, monkeypatch):  # noqa: F811
    monkeypatch.setenv("VEIL_DATABASE_URL", database_url)


test_first_moment = test_store.test_processes_can_share_a_database_from_its_first_moment
old_database = test_upgrade.old_database
test_upgrade_together = test_upgrade.test_processes_that_start_together_upgrade_it_once
test_upgrade_killed = test_upgrade.test_a_kill_in_the_middle_loses_nothing
test_fence = test_store.test_a_write_without_the_lease_is_refused
test_batch_reruns = test_batches.test_only_what_is_new_or_asked_for_is_paid_for_again
test_batch_budget = test_batches.test_a_budget_covers_the_batch_and_raising_it_goes_on
test_background_tasks = test_background.test_answering_cancelling_and_queueing_again


async def test_the_migrations_give_the_declared_schema():
    def differences(connection):
        options = {"include_name": lambda name, kind, parents: name != "message_search"}
        return compare_metadata(MigrationContext.configure(connection, opts=options), tables.metadata)

    async with open_runtime() as runtime:
        assert runtime.host.database.networked
        assert await runtime.host.database.run(differences) == []


async def test_search_finds_parts_of_words_in_any_script():
    await check_search()


async def test_sessions_are_stored_searched_and_reshaped():
    odd = "Look at src/Über.py: a\0b \ud83d 100% 'x' & !y"
    replies = script(Fail(429), Call("agent_spawn", prompt="help"), "helped", "an answer", "another")
    with ScriptedModel(replies) as model:
        configure(providers={"a": model.provider(), "b": model.provider(model="other")})
        async with open_runtime() as runtime, runtime.session() as session:
            task = await session.run(odd)
        async with open_runtime() as runtime:
            archive = runtime.sessions
            assert (await archive.messages(task.session_id[:6]))[0].text == odd
            for words in "über", "src py", "'x' & !y", "answer an":
                assert [match.session_id for match in await archive.search(words)] == [task.session_id]
            assert await archive.search("absent") == await archive.search("&|!") == []
            async with runtime.session(task.session_id) as session:
                assert [attempt.provider for attempt in (await session.run("again")).attempts] == ["b"]
            assert [branch.spend.steps for branch in (await archive.tree(task.session_id)).children] == [1]
            fork = await archive.fork(task.session_id)
            await archive.rewind(task.session_id)
            assert (await archive.messages(task.session_id))[-1].text == "an answer"
            await archive.delete(task.session_id)
            assert [match.session_id for match in await archive.search("another")] == [fork.session_id]
            assert sum(spend.steps for spend in await runtime.usage()) == 4


def terminate(database_url):  # noqa: F811
    with psycopg.connect(database_url, autocommit=True) as connection:
        connection.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
            " WHERE datname = current_database() AND pid != pg_backend_pid()"
        )


async def test_a_lost_connection_is_made_again_unless_a_write_is_in_doubt(database_url):  # noqa: F811
    def broken_at_its_commit(connection, statement, tries):
        connection.execute(statement)
        if not tries:
            terminate(database_url)
        tries.append(1)
        return len(tries)

    async with open_runtime() as runtime:
        await runtime.sessions.list()
        terminate(database_url)
        assert await runtime.sessions.list() == []
        run = runtime.host.database.run
        assert await run(broken_at_its_commit, tables.cooldowns.select(), []) == 2
        with pytest.raises(CommitInDoubt, match="cannot be used") as raised:
            await run(broken_at_its_commit, tables.cooldowns.delete(), [])
        assert PASSWORD[:4] + "%20" not in str(raised.value)


async def test_a_result_whose_commit_is_in_doubt_is_not_stored_twice(chain, database_url):  # noqa: F811
    """The server commits the result, and the connection breaks before Veil hears of that."""
    chain([Call("bash", command="echo once >> ran"), lambda seen: f"{seen.results}"])
    broken = []

    def note(connection, cursor, statement, parameters, *_):
        connection.info["result"] = connection.info.get("result") or "tool_result" in str(parameters)

    def commit_unheard(connection):
        if connection.info.pop("result", False) and not broken:
            broken.append(connection.connection.commit())
            connection.connection.driver_connection.execute("SELECT 1")
            terminate(database_url)

    async with open_runtime() as runtime:
        for name, listener in {"before_cursor_execute": note, "commit": commit_unheard}.items():
            await runtime.host.database.run(event.listen, name, listener)
        async with runtime.session() as session:
            task = await session.run("Go")
        assert (task.status, task.error.kind) == ("failed", "store")
        assert (await runtime.resume(task.task_id)).status == "completed"
        roles = [message.role for message in await runtime.sessions.messages(task.session_id)]
        assert roles == ["user", "assistant", "tool", "assistant"]
