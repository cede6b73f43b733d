"""`veil sessions`, but for export and import."""

from dataclasses import replace

import anyio
import pytest

from veil.app import open_runtime
from veil.core.sessions import SessionInfo
from veil.store import sessions
from veil.testing import Call, script


@pytest.fixture
def session(model, cli):
    """Messages: 1 prompt, 2 call, 3 result, 4 answer, 5 prompt, 6 answer."""
    model.reply = script(Call("bash", command="echo walrus"), "First answer", "Second answer", "Third answer")
    cli("task", "First prompt")
    return cli("task", "Second prompt", "--continue", "--json").json["session_id"]


def texts(cli, session):
    messages = cli("sessions", "show", session, "--json").json["messages"]
    return [part["text"].strip() for message in messages for part in message["parts"] if "text" in part]


def test_show_numbers_the_messages_and_search_finds_them(session, cli):
    shown = cli("sessions", "show", session[:4]).out
    assert "  2 a (scripted)\n    → bash(echo walrus)\n  3 bash returned\n    walrus\n" in shown
    (match,) = cli("sessions", "search", "walrus", "--json").json
    assert (match["session_id"], match["seq"]) == (session, 3)
    assert cli("sessions", "search", 'narwhal OR "*', "--json").json == []
    assert "words" in cli("sessions", "search", " ", status=2).err


def test_a_fork_keeps_a_call_with_its_result_and_goes_its_own_way(session, model, cli):
    fork = cli("sessions", "fork", session, "--at", 2).out.strip()
    cli("task", "Third prompt", "--session", fork)
    assert texts(cli, fork) == ["First prompt", "walrus", "Third prompt", "Third answer"]
    assert "Second prompt" not in model.requests[-1]
    assert texts(cli, session)[-1] == "Second answer"
    assert "the last is 6" in cli("sessions", "fork", session, "--at", 10**30, status=2).err


def test_rewind_reset_rename_and_delete(session, cli):
    assert "to 4 messages" in cli("sessions", "rewind", session).out
    cli("sessions", "rewind", session, "--to", 1)
    assert texts(cli, session) == ["First prompt"]
    assert cli("sessions", "rename", session, "A", "better name", "--json").json["title"] == "A better name"
    cli("sessions", "reset", session)
    assert texts(cli, session) == []
    assert "A better name" in cli("sessions", "list", "--here").out
    cli("sessions", "delete", session)
    assert cli("sessions", "show", session, "--json", status=2).json["error"]["kind"] == "not_found"
    assert cli("sessions", "list", "--json").json == cli("tasks", "list", "--json").json == []


def store(*infos):
    async def write():
        async with open_runtime() as runtime:
            for info in infos:
                await runtime.host.database.run(sessions.create, info)

    anyio.run(write)


def test_a_list_is_whole_unless_a_page_is_asked_for(cli):
    store(*(SessionInfo(session_id=f"{number:016}", cwd="/elsewhere") for number in range(120)))
    everything = cli("sessions", "list", "--json").json
    assert len(everything) == 120
    assert cli("sessions", "--json", "list", "--limit", 5, "--offset", 110).json == everything[110:115]
    assert cli("sessions", "list", "--here", "--json").json == []
    cli("sessions", "list", "--offset", -1, status=2)


def test_the_tree_shows_each_session_under_its_parent(session, cli):
    child = SessionInfo(session_id="c" * 16, cwd="/", parent_id=session, agent="scout", title="Look")
    store(child, replace(child, session_id="d" * 16, parent_id="c" * 16), replace(child, session_id="e" * 16))
    root, *branches, total = cli("sessions", "tree", session).out.splitlines()
    assert [line.partition(" scout")[0] for line in branches] == [
        "├─ " + "c" * 16,
        "│  └─ " + "d" * 16,
        "└─ " + "e" * 16,
    ]
    assert "$" in total
    assert total.removeprefix("In all: ") in root
    assert len(cli("sessions", "tree", session, "--json").json["children"]) == 2
