"""The event stream: every message once and in order, whatever the client does."""

import threading
from contextlib import aclosing

import anyio

from tests.server.running import TOKEN, served, state
from veil.app import open_runtime
from veil.core.events import Recorded, TextDelta
from veil.runtime.events import BACKLOG, State
from veil.testing import Call, Pause

LOOK = Call("list_dir")


def ids(events):
    return [int(event["id"]) for event in events if event["id"] is not None]


async def test_a_client_that_keeps_dropping_misses_nothing_and_ends_no_turn(chain):
    chain([*[["Step", " by step", LOOK]] * 2, ["Half", Pause(0.1), " and whole."]])
    async with served() as api:
        session = await api.new_session()
        task = await api.ok("POST", f"{session}/messages", {"prompt": "Go"})
        heard = []
        while len(ids(heard)) < 6:
            async with api.events(session, ids(heard)[-1] if heard else None) as events:
                heard += await events.until(lambda event: event["type"] == "message")
        assert (await api.ended(task))["output"] == "Half and whole."
        assert [event["message"] for event in heard if event["id"]] == await api.ok(
            "GET", f"{session}/messages"
        )
        await api.until("/sessions", lambda _: not api.runtime.events.followers)


async def test_deltas_come_before_their_message_and_the_state_after_it(chain):
    chain([["a", "b", LOOK], ["c", "d"]])
    async with served() as api, api.events(session := await api.new_session()) as events:
        await events.until(state(None))
        await api.ok("POST", f"{session}/messages", {"prompt": "Go"})
        heard = await events.until(state("completed"))
    told = [event["id"] or event["text"] for event in heard if event["type"] in ("message", "text_delta")]
    assert told == ["1", "a", "b", "2", "3", "c", "d", "4"]


async def test_a_session_of_another_process_is_followed_through_a_rewind_to_its_deletion(chain):
    go_on = threading.Event()
    chain([LOOK, [Pause(go_on), "One."], "Two.", "Three."])
    async with served() as api, open_runtime() as terminal, terminal.session() as theirs:
        await theirs.save()
        session = f"/sessions/{theirs.id}"
        async with anyio.create_task_group() as group:
            group.start_soon(theirs.run, "Go")
            async with api.events(session) as events:
                assert ids(await events.until(lambda event: event["id"] == "3")) == [1, 2, 3]
            go_on.set()
        async with api.events(session, 3) as events:
            assert ids(await events.until(state("completed"))) == [4]
            await theirs.run("Again")
            assert ids(await events.until(state("completed"))) == [5, 6]
            await terminal.sessions.rewind(theirs.id)
            assert ids(await events.until(state(None))) == [0, 1, 2, 3, 4]
        await theirs.run("Anew")
        async with api.events(session, 6) as events:  # a client that was away during the rewind
            heard = await events.until(state("completed"))
            assert heard[0]["type"] == "reset" and ids(heard) == [0, 1, 2, 3, 4, 7, 8]
            await terminal.sessions.delete(theirs.id)
            await events.until(lambda event: event["type"] == "deleted")


async def test_a_reader_that_stalls_loses_deltas_and_no_message(chain):
    chain([[*["x"] * (BACKLOG + 50), LOOK], ["y", "z"]])
    async with open_runtime() as runtime, runtime.session() as session:
        await session.save()
        async with aclosing(runtime.events.follow(session.id)) as feed:
            assert isinstance(await anext(feed), State)
            assert (await session.run("Go")).status == "completed"
            heard = []
            while not isinstance(news := await anext(feed), State):
                heard.append(news)
        assert [news.message for news in heard if isinstance(news, Recorded)] == list(session.messages)
        assert [news.text for news in heard if isinstance(news, TextDelta)] == ["y", "z"]


async def test_a_client_that_never_reads_holds_up_neither_the_turn_nor_the_server_s_end(chain):
    chain([["x" * 1_000_000] * 6])
    async with served() as api:
        session = await api.new_session()
        stalled = await anyio.connect_tcp("127.0.0.1", api.base_url.port)
        head = f"GET /v1{session}/events HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}"
        await stalled.send(f"{head}\r\n\r\n".encode())
        assert b"200 OK" in await stalled.receive(20)
        assert len((await api.say(session, "Go"))["output"]) == 6_000_000
        assert api.runtime.events.followers == 1
    assert not api.runtime.events.followers
    await stalled.aclose()


async def test_only_so_many_streams_are_open(chain, monkeypatch):
    monkeypatch.setattr("veil.server.routes.messages.MAX_STREAMS", 1)
    chain([])
    async with served() as api, api.events(session := await api.new_session()) as events:
        await events.until(state(None))
        assert await api.refusal("GET", f"{session}/events") == (429, "refused")
