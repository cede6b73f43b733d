"""Sessions and their turns, through the API."""

import threading

import psutil
import pytest

from tests.core.histories import PIXEL
from tests.server.running import served, state
from veil.app import open_runtime
from veil.runtime import pool
from veil.testing import Call, End, Fail, Pause


async def test_a_session_is_sent_to_searched_paged_and_reshaped(chain):
    a, _ = chain([["A walrus.", End(cost_usd=0.5)], Fail.usage_limit()], ["A seal."])
    async with served() as api:
        session = await api.new_session()
        assert (await api.say(session, "Name an animal", images=[PIXEL.data]))["output"] == "A walrus."
        assert len(a.requests[0].images) == 1
        second = await api.say(session, "Another")
        assert [attempt["provider"] for attempt in second["attempts"]] == ["a", "b"]

        response = await api.get(f"/v1{session}/messages?limit=3")
        rest = await api.get(response.links["next"]["url"])
        assert [m["seq"] for m in response.json() + rest.json()] == [1, 2, 3, 4, 5] and not rest.links
        assert (await api.ok("GET", session))["messages"] == response.json() + rest.json()
        assert [t["title"] for t in await api.ok("GET", f"/tasks?session_id={second['session_id'][:8]}")] == [
            "Another",
            "Name an animal",
        ]

        assert [p["cooldown"] and p["cooldown"]["kind"] for p in await api.ok("GET", "/providers")] == [
            "quota",
            None,
        ]
        assert (await api.ok("DELETE", "/providers/a/cooldown"))["cooldown"] is None
        assert [(s["provider"], s["usage"]["cost_usd"]) for s in await api.ok("GET", "/usage")] == [
            ("a", 0.5),
            ("b", None),
        ]
        assert [(a["name"], a["chain"]) for a in await api.ok("GET", "/agents")] == [("default", ["a", "b"])]
        assert (await api.ok("GET", f"{session}/tree"))["spend"]["steps"] == 2

        fork = await api.ok("POST", f"{session}/fork", {"at": 2.0})
        assert (await api.ok("PATCH", session, {"title": "Zoo"}))["title"] == "Zoo"
        assert len(await api.ok("GET", "/search?q=walrus")) == 2
        assert [match["title"] for match in await api.ok("GET", "/search?q=seal")] == ["Zoo"]
        first = await api.get("/v1/sessions?limit=1")
        last = await api.get(first.links["next"]["url"])
        assert [s["status"] for s in first.json() + last.json()] == [None, "completed"] and not last.links

        await api.ok("POST", f"{session}/rewind")
        assert len(await api.ok("GET", f"{session}/messages")) == 2
        await api.ok("DELETE", session)
        assert [s["session_id"] for s in await api.ok("GET", "/sessions")] == [fork["session_id"]]
        assert await api.refusal("GET", session) == (404, "not_found")
        assert api.runtime.pool.open_sessions == []


async def test_a_turn_is_steered_stopped_and_resumed(chain):
    first, never = threading.Event(), threading.Event()
    (a,) = chain([["One", Pause(first)], ["Two", Pause(never)], "Three."])
    async with served() as api:
        session = await api.new_session()
        assert await api.refusal("POST", f"{session}/steer", {"text": "x"}) == (409, "idle")
        assert await api.refusal("POST", f"{session}/stop") == (409, "idle")
        async with api.events(session) as events:
            await events.until(state(None))
            task = await api.ok("POST", f"{session}/messages", {"prompt": "Count"})
            assert task["status"] == "running"
            await events.until(lambda event: event.get("text") == "One")
            assert await api.refusal("POST", f"{session}/messages", {"prompt": "x"}) == (409, "busy")
            assert await api.refusal("DELETE", session) == (409, "busy")
            await api.ok("POST", f"{session}/steer", {"text": "Faster"})
            first.set()
            await events.until(lambda event: event.get("text") == "Two")
        assert a.requests[1].prompt == "Faster"
        assert (await api.ok("POST", f"{session}/stop"))["status"] == "interrupted"
        await api.ok("POST", f"/tasks/{task['task_id']}/resume")
        assert (await api.ended(task))["output"] == "Three."


async def test_a_turn_waits_for_approvals_and_answers(chain, project):
    write = Call("write_file", path="a.txt", content="hello\n")
    ask = Call("ask_user", question="Which?", options=["x", "y"])
    (a,) = chain([write, write, ask, Call("bash", command="touch b")], mode="default")
    async with served() as api:
        session = await api.new_session()
        await api.ok("POST", f"{session}/messages", {"prompt": "Write"})
        seen = []
        for answer in ("Not yet", "once", "y"):
            (pending,) = await api.until("/approvals", bool)
            assert (project / "a.txt").exists() == (answer == "y")
            for old in seen:
                assert (await api.refusal("POST", f"/approvals/{old['approval_id']}", {"answer": "once"}))[
                    0
                ] == 404
            task = await api.ok("POST", f"/approvals/{pending['approval_id']}", {"answer": answer})
            assert task["pending"] is None or task["pending"]["call"] != pending["request"]["call"]
            seen.append(pending)
        assert "+hello" in seen[0]["request"]["diff"] and seen[2]["request"]["options"] == ["x", "y"]
        await api.until("/approvals", bool)
        await api.ok("POST", f"{session}/stop")
        assert await api.ok("GET", "/approvals") == [] and not (project / "b").exists()
    assert "Not yet" in a.requests[-1].results[0] and "y" in a.requests[-1].results[2]


async def test_a_turn_of_another_process_is_steered_and_stopped(chain):
    def reply(seen):
        return ["Stopping", Pause(threading.Event())] if "Enough" in seen else Call("sleep", seconds=0.2)

    chain(reply)
    async with served() as api, open_runtime() as terminal, terminal.session() as theirs:
        await theirs.save()
        session = f"/sessions/{theirs.id}"
        terminal.host.group.start_soon(theirs.run, "Go")
        async with api.events(session) as events:
            await events.until(state("running"))
            await api.ok("POST", f"{session}/steer", {"text": "Enough"})
            await events.until(lambda event: "Enough" in str(event.get("message")))
            await api.ok("POST", f"{session}/stop")
            await events.until(state("interrupted"))


async def test_a_warm_engine_serves_the_next_turn_and_ends_when_idle(chain):
    def engines():
        return [child.pid for child in psutil.Process().children(recursive=True) if "codex" in child.name()]

    chain(["One.", "Two."], engines=["codex-cli"])
    async with served(idle_seconds=2) as api:
        session = await api.new_session()
        await api.say(session, "First")
        warm = engines()
        assert (await api.say(session, "Second"))["output"] == "Two." and engines() == warm != []
        await api.until("/sessions", lambda _: not engines())


async def test_only_so_many_sessions_stay_warm(chain):
    chain(lambda seen: "Done.")
    async with served() as api:
        sessions = [await api.new_session() for _ in range(pool.MOST_IDLE + 1)]
        for session in sessions:
            await api.say(session, "Go")
        await api.until("/sessions", lambda _: len(api.runtime.pool.open_sessions) == pool.MOST_IDLE)
        assert [f"/sessions/{kept.id}" for kept in api.runtime.pool.open_sessions] == sessions[1:]


async def test_a_session_may_be_closed_in_the_moment_that_its_turn_ends(chain):
    chain(lambda seen: "Done.")
    async with served() as api:
        path, sessions = await api.new_session(), api.runtime.pool
        async with sessions.warm(path.rpartition("/")[2]) as session:
            await session.start("Go").wait()  # this wakes before the session's timer does
            await sessions.release(session.id)
        assert (await api.say(path, "Again"))["output"] == "Done."


@pytest.mark.parametrize("provider", ["a", "none"])
async def test_a_turn_that_cannot_start_leaves_the_session_usable(chain, provider):
    chain(["Fine."])
    async with served() as api:
        session = await api.new_session()
        body = {"prompt": " " if provider == "a" else "Go", "provider": provider}
        assert (await api.refusal("POST", f"{session}/messages", body))[0] == (
            400 if provider == "a" else 404
        )
        assert (await api.say(session, "Go"))["output"] == "Fine."
