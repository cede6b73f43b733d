"""Agents that start agents."""

import re
import threading
from pathlib import Path

import anyio
import pytest

from tests.queue.support import arrives, define
from tests.support import configure, wait_for
from veil.app import open_runtime
from veil.core.asking import Decision
from veil.core.tasks import TurnOptions
from veil.runtime.turn.tool_calls import NOT_RUN
from veil.testing import Call, Fail, ScriptedModel

TOUCH = Call("bash", command="echo x >> marker")


def cast(**roles):
    """Each role is a session's first prompt, and has a reply for each step. The last result is the answer."""

    def reply(seen):
        steps, done = roles[seen.texts("user")[0]], len(seen.results) + len(seen.texts("assistant"))
        step = steps[done] if done < len(steps) else (seen.results or ["nothing"])[-1]
        return step(seen) if callable(step) else step

    return reply


def named(kind, text):
    return re.search(rf"{kind} (\w{{16}})", text)[1]


@pytest.fixture
async def team():
    """`await team(roles, ...)` runs the role `boss`, with a provider that takes one turn at a time."""
    with ScriptedModel(str) as model:
        configure(providers={"api": model.provider(max_concurrency=1)})
        async with open_runtime() as runtime:

            async def run(roles, options=None, agent=None, asker=None):
                model.reply = cast(**roles)
                async with runtime.session(agent=agent) as session:
                    return await session.run("boss", options, asker=asker)

            run.runtime, run.model = runtime, model
            yield run


async def test_a_parent_lends_its_slot_and_can_ask_the_same_child_again(team):
    def follow_up(seen):
        return Call("agent_message", session_id=named("session_id", seen.results[0]), message="and?")

    define("helper", description="Helps out.")
    task = await team(
        {
            "boss": [
                [Call("agent_spawn", prompt="one", agent="helper"), Call("agent_spawn", prompt="two")],
                None,
                follow_up,
            ],
            "one": ["first", lambda seen: f"remembers {seen.texts('assistant')} {seen.prompt}"],
            "two": ["second"],
        }
    )
    assert task.output.startswith("remembers ['first'] and?")
    assert "- helper: Helps out." in team.model.requests[0].system
    tree = await team.runtime.sessions.tree(task.session_id)
    assert sorted((child.session.agent, child.spend.steps) for child in tree.children) == [
        ("default", 1),
        ("helper", 2),
    ]


@pytest.mark.parametrize("tool", ["agent_spawn", "task_spawn"])
@pytest.mark.parametrize(
    "bound",
    [
        {"permission_mode": "plan"},
        {"permission_mode": "default"},
        {"permissions": {"deny": ["bash(echo *)"]}},
        {"tools": ["agent_*", "task_*"]},
        {"hooks": {"PreToolUse": [{"matcher": "bash", "hooks": [{"command": "exit 2"}]}]}},
    ],
    ids=str,
)
async def test_no_descendant_may_do_what_the_parent_may_not(team, tool, bound):
    define("strict", **bound)
    define("loose", permission_mode="bypassPermissions")
    roles = {
        "boss": [Call(tool, prompt="middle", agent="loose")],
        "middle": [Call(tool, prompt="hand", agent="loose")],
        "hand": [TOUCH],
    }
    assert (await team(roles, agent="strict")).status == "completed"
    assert len(team.model.requests) == 6
    assert not Path("marker").exists()


async def test_depth_and_budget_are_the_parents(team):
    define("shallow", limits={"max_depth": 2})
    task = await team({"boss": [Call("agent_spawn", prompt="boss")]}, agent="shallow")
    assert "nested only 2 deep" in task.output
    assert len(await team.runtime.tasks.list()) == 3
    team.model.requests.clear()
    roles = {
        "boss": [Call("agent_spawn", prompt="loop")],
        "loop": [Call("list_dir", path="." + "/." * n) for n in range(9)],
    }
    assert (await team(roles, TurnOptions(max_steps=4))).status == "limit"
    assert len(team.model.requests) == 4


async def test_a_circle_of_waits_and_a_stranger_are_refused(team):
    stranger = await team({"boss": ["private"]})

    def ask_the_parent(seen):
        parent = next(s.id for s in team.runtime.pool.open_sessions if s.info.title == "middle")
        return [
            Call("agent_message", session_id=parent, message="Well?"),
            Call("agent_message", session_id=stranger.session_id, message="Well?"),
            Call("task_status", task_id=stranger.task_id),
            Call("agent_send", session_id=parent, message="By the way"),
        ]

    task = await team(
        {
            "boss": [Call("agent_spawn", prompt="middle")],
            "middle": [Call("agent_spawn", prompt="hand"), lambda seen: f"{seen.results[0]} {seen.prompt}"],
            "hand": [ask_the_parent, None, None, None, lambda seen: " ".join(seen.results)],
        }
    )
    for words in "is waiting for you", "has no session", "has no task", "not from the user:\n\nBy the way":
        assert words in task.output
    assert "private" not in task.output


async def test_cancelling_a_parent_cancels_the_children_that_it_waits_for(team):
    asked, hold = threading.Event(), threading.Event()

    def hang(seen):
        asked.set()
        hold.wait(60)
        return "too late"

    roles = {
        "boss": [Call("agent_spawn", prompt="middle")],
        "middle": [Call("task_spawn", prompt="hand")],
        "hand": [hang],
    }
    async with anyio.create_task_group() as group:
        group.start_soon(team, roles)
        await arrives(asked)
        await team.runtime.tasks.stop((await team.runtime.tasks.list())[-1].task_id)
    hold.set()
    assert [task.status for task in await team.runtime.tasks.list()] == ["cancelled"] * 3


async def test_a_childs_approval_goes_to_the_parents_asker(team):
    class Asker:
        async def approve(self, approval):
            asked.append(approval.call.arguments["command"])
            return Decision("once")

    asked = []
    roles = {"boss": [Call("agent_spawn", prompt="hand")], "hand": [TOUCH]}
    await team(roles, TurnOptions(permission_mode="default"), asker=Asker())
    assert (asked, Path("marker").read_text()) == (["echo x >> marker"], "x\n")


async def test_a_background_parent_waits_with_its_child_for_each_approval(team):
    team.model.reply = cast(boss=[Call("agent_spawn", prompt="hand")], hand=[TOUCH, TOUCH, "touched"])
    queue, roster = team.runtime.queue, team.runtime.tasks
    async with queue.serving():
        id = (await queue.submit("boss", TurnOptions(permission_mode="default"))).task_id
        assert (await roster.wait(id)).pending.call.name == "bash"
        await queue.respond(id, "yes")
        assert (await roster.wait(id)).status == "waiting"
        [child] = await roster.list(parent_id=id)
        assert (await queue.respond(child.task_id, "no")).task_id == id
        assert (await roster.wait(id)).output.startswith("touched")
    assert Path("marker").read_text() == "x\n"
    assert len(await roster.list()) == 2


async def test_two_children_that_need_approvals_both_get_them(team):
    spawns = [Call("agent_spawn", prompt="hand"), Call("agent_spawn", prompt="hand")]

    def touch(seen):  # one child's question stops the other, perhaps before its call has started
        return "touched" if seen.results and seen.results[-1] != NOT_RUN else TOUCH

    team.model.reply = cast(boss=[spawns, None, lambda seen: " ".join(seen.results)], hand=[touch] * 5)
    queue, roster = team.runtime.queue, team.runtime.tasks
    async with queue.serving():
        id = (await queue.submit("boss", TurnOptions(permission_mode="default"))).task_id
        for _ in spawns:
            assert (await roster.wait(id)).status == "waiting"
            await queue.respond(id, "yes")
        assert (await roster.wait(id)).output.count("touched") == 2
    assert Path("marker").read_text() == "x\nx\n"


async def test_an_agent_answers_questions_but_approves_nothing(team):
    def answer(seen):
        return Call("task_respond", task_id=named("task_id", seen.results[0]), answer="yes")

    roles = {
        "boss": [Call("task_spawn", prompt="hand"), answer, answer, lambda seen: " ".join(seen.results)],
        "hand": [Call("ask_user", question="Shall I?"), TOUCH],
    }
    task = await team(roles, TurnOptions(permission_mode="default"))
    assert "It asks: Shall I?" in task.output
    assert task.output.count("only the user can give") == 2
    assert team.model.requests[3].results == ["yes"]
    assert not Path("marker").exists()


async def test_a_parent_that_waits_does_not_block_a_queue_of_one(team):
    def subscribe(seen):
        return Call("task_subscribe", task_ids=[named("task_id", result) for result in seen.results])

    def send(seen):
        return Call("agent_send", session_id=named("session_id", seen.results[0]), message="more")

    creations = [Call("task_create", prompt="one"), Call("task_create", prompt="two")]
    team.model.reply = cast(
        boss=[creations, None, subscribe, send, Call("task_status")], one=["first", "again"], two=["second"]
    )
    roster = team.runtime.tasks
    async with team.runtime.queue.serving(concurrency=1):
        task = await roster.wait((await team.runtime.queue.submit("boss")).task_id)
        assert re.findall(r"first|second|queued", task.output) == ["first", "second", "queued"]
        assert (await roster.wait((await roster.list())[0].task_id)).output == "again"
    assert len(team.model.requests) == 8


@pytest.mark.parametrize("ending", ["kill", "terminate"])
async def test_a_parent_that_was_stopped_finds_its_child_again(team, start, ending):
    asked, hold = threading.Event(), threading.Event()

    def hang_once(seen):
        if not asked.is_set():
            asked.set()
            hold.wait(60)
        return "touched"

    team.model.reply = cast(boss=[Call("agent_spawn", prompt="hand")], hand=[TOUCH, hang_once])
    process = start("task", "boss")
    wait_for(asked.is_set)
    getattr(process, ending)()
    process.wait()
    hold.set()
    task = await team.runtime.resume((await team.runtime.tasks.list())[-1].task_id)
    assert task.output.startswith("touched")
    assert Path("marker").read_text() == "x\n"


async def test_a_child_that_began_in_an_earlier_run_is_never_said_not_to_have_run(team):
    asked, runtime = threading.Semaphore(0), team.runtime
    hand = [TOUCH, lambda seen: asked.release() or Fail.stall()]
    spawns = [Call("agent_spawn", prompt=name) for name in ("left", "right")]
    team.model.reply = cast(boss=[spawns], left=hand, right=hand)

    async def interrupt(turn):
        await anyio.to_thread.run_sync(asked.acquire)
        turn.stop()
        return await turn.result()

    async with runtime.session() as session:
        task = await interrupt(session.start("boss"))
    async with runtime.pool.session(task.session_id, mode="chat") as session:
        await interrupt(session.resume(task.task_id))
        results = [result.text for message in session.messages for result in message.results]
    assert ["check before repeating" in text for text in results] == [True, True]
