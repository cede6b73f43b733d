"""Plan, then do."""

import anyio
import pytest

from veil.app import open_runtime
from veil.core.asking import Decision
from veil.core.errors import UsageError
from veil.core.tasks import TurnOptions
from veil.testing import ENGINES, Call

PLAN = Call("present_plan", plan="1. Write a.txt")
WRITE = Call("write_file", path="a.txt", content="a\n")


class User:
    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def approve(self, approval):
        self.asked.append(approval)
        return self.answers.pop(0)


async def planning(runtime):
    session = await runtime.open_session(None, None, "chat", attended=True)
    await session.choose(permission_mode="plan")
    return session


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_plan_is_sent_back_then_edited_and_carried_out(chain, project, engine):
    [model] = chain([PLAN, Call("bash", command="touch early"), PLAN, WRITE, "Done."], engines=[engine])
    user = User(Decision("deny", "Add a test."), Decision("session", plan="1. Write a.txt\n2. Rest"))
    async with open_runtime() as runtime:
        session = await planning(runtime)
        task = await session.run("go", asker=user)
        assert (await runtime.sessions.get(session.id)).choices.permission_mode == "acceptEdits"
    assert (task.output, len(task.attempts)) == ("Done.", 1)
    assert [path.name for path in project.iterdir()] == ["a.txt"]
    assert [approval.plan for approval in user.asked] == ["1. Write a.txt"] * 2
    before, after = model.requests[2:4]
    assert "They say: Add a test." in before.results[0] and "2. Rest" in after.results[-1]
    assert "present_plan" in before.tools and "You are in plan mode" in before
    assert "present_plan" not in after.tools and "You are in plan mode" not in after


async def test_another_provider_carries_it_out(chain, project):
    planner, _, doer = chain(
        [PLAN], [], [WRITE, "Done.", "Still me."], engines=["claude-cli", "openai", "codex-cli"]
    )
    async with open_runtime() as runtime:
        session = await planning(runtime)
        turn = session.start("go", TurnOptions(provider="a"), asker=runtime.approvals.asker(session.id))

        async def asked():
            while not (pending := await runtime.approvals.pending()):
                await anyio.sleep(0.01)
            return pending[0]

        edited = Decision("once", plan="Edited.", provider="d")
        await runtime.approvals.answer((await asked()).approval_id, edited)
        again = await asked()
        assert "no provider 'd'" in again.request.reason and again.request.plan == "Edited."
        assert session.mode() == "plan"
        await runtime.approvals.answer(again.approval_id, Decision("once", provider="c"))
        write = await asked()
        with pytest.raises(UsageError, match="no plan"):
            await runtime.approvals.answer(write.approval_id, Decision("once"))
        await runtime.approvals.answer(write.approval_id, "yes")
        task = await turn.result()
        assert (await session.run("Who?")).output == "Still me."
    assert [(attempt.provider, attempt.error) for attempt in task.attempts] == [("a", None), ("c", None)]
    assert (project / "a.txt").exists() and len(planner.requests) == 1
    assert "Edited." in doer.requests[0].results[-1]


async def test_only_a_person_can_end_plan_mode(chain, project):
    """A program's callback that says yes to everything still gets a run that changes nothing."""
    [model] = chain([PLAN, WRITE, "The plan.", PLAN, "Fine."])
    user = User(Decision("session"))
    async with open_runtime() as runtime, runtime.session() as session:
        task = await session.run("go", TurnOptions(permission_mode="plan"), asker=user)
        await session.run("again", asker=user)
    assert "present_plan" not in model.requests[0].tools and not user.asked
    assert [denial.call.name for denial in task.denied] == ["write_file"]
    assert "not in plan mode" in model.requests[-1].results[-1]


async def test_a_plan_that_was_open_when_veil_stopped_is_asked_again(chain, project):
    chain([PLAN, WRITE, "Done."])
    async with open_runtime() as runtime:
        session = await planning(runtime)
        task = await session.start("go", asker=runtime.approvals.asker(session.id)).started()
        while not await runtime.approvals.pending():
            await anyio.sleep(0.01)
    async with open_runtime() as runtime:
        session = await runtime.open_session(session.id, attended=True)
        done = await session.resume(task.task_id, asker=User(Decision("session"))).result()
    assert done.output == "Done." and (project / "a.txt").exists()
