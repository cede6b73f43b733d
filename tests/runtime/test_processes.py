"""What a session owns between calls: background processes, what the model has read, and saved rules."""

import json
import signal
import subprocess
from pathlib import Path

import anyio
import psutil
import pytest

from tests.runtime.steps import until
from tests.support import VEIL, wait_for
from veil.app import open_runtime
from veil.core.errors import NotFound
from veil.core.events import ToolOutput
from veil.core.messages import Notice
from veil.core.tasks import TurnOptions
from veil.testing import ENGINES, Call, Fail

SERVER = Call(
    "bash", command="echo $$ > pid; echo ready; while read a; do echo got $a; done", background=True
)
READY = Call("process", id=1, until="ready")


def alive():
    try:
        return psutil.Process(int(Path("pid").read_text())).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def typed(word):
    return Call("process", id=1, input=f"{word}\n", until=f"got {word}")


async def test_a_process_crosses_every_engine_and_its_end_is_told(chain):
    limit = Fail.usage_limit()
    *_, last = chain(
        [SERVER, typed("one"), limit],
        [typed("two"), limit],
        [typed("three"), "Running.", "It has stopped."],
        engines=ENGINES,
    )
    events = []
    async with open_runtime() as runtime, runtime.session() as session:
        session.subscribe(events.append)
        assert (await session.run("go")).output == "Running."
        heard = "\n".join(last.requests[-1].results)
        assert all(f"got {word}" in heard for word in ("one", "two", "three"))
        [listed] = await runtime.processes(session.id[:6])
        assert (listed.id, listed.running, alive()) == (1, True, True)
        assert listed.recent_output.endswith("got three\n")
        with pytest.raises(NotFound, match="no process 7"):
            await runtime.stop_process(session.id, 7)
        await runtime.stop_process(session.id, 1)
        assert not alive() and not session.tools.processes()[0].running
        await session.run("And now?")
    assert "was stopped. process(id=1) shows" in last.requests[-1]
    assert any(isinstance(e, Notice) and e.text.endswith(") was stopped.") for e in events)


async def test_output_shows_while_a_command_runs_and_an_exit_is_told_within_the_turn(chain, project):
    waiting = "until [ -e {} ]; do sleep 0.02; done"
    [model] = chain(
        [
            Call("bash", command=waiting.format("quit") + "; exit 3", background=True),
            Call("bash", command="echo early; " + waiting.format("go")),
            "Done.",
        ]
    )
    events = []
    async with open_runtime() as runtime, runtime.session() as session:
        turn = session.start("go", listener=events.append)
        await until(lambda: any(isinstance(e, ToolOutput) and e.text == "early\n" for e in events))
        (project / "quit").touch()
        await until(lambda: any(isinstance(e, Notice) for e in events))
        (project / "go").touch()
        assert (await turn.result()).output == "Done."
    assert "exited with status 3" in model.requests[-1].prompt


async def test_an_idle_session_is_kept_while_its_process_runs(chain):
    chain([SERVER, READY, "Up."])
    async with open_runtime() as runtime:
        runtime.pool.idle_seconds = 0.01
        async with runtime.session() as first:
            await first.save()
        await runtime.tasks.wait((await runtime.send(first.id, "go", TurnOptions())).task_id)
        await anyio.sleep(0.2)
        assert alive()
        await runtime.stop_process(first.id, 1)
        await until(lambda: not runtime.pool.open_sessions)


@pytest.mark.parametrize("killed", [False, True])
def test_a_process_dies_with_veil(chain, killed):
    [model] = chain([SERVER, READY, Fail.silence() if killed else "Up."])
    with subprocess.Popen([*VEIL, "task", "go", "-q"], stdin=subprocess.DEVNULL) as veil:
        wait_for(lambda: len(model.requests) == 3)
        if killed:
            assert alive()
            veil.send_signal(signal.SIGKILL)
    wait_for(lambda: not alive())


async def test_what_was_read_in_one_turn_guards_a_write_in_the_next(chain, project):
    (project / "a.txt").write_text("one\ntwo\n")
    write = Call("write_file", path="a.txt", content="one\ntwo\nthree\n")
    [model] = chain([Call("read_file", path="a.txt"), "Read.", write, "Refused."])
    async with open_runtime() as runtime, runtime.session() as session:
        await session.run("read")
        (project / "a.txt").write_text("one\n")
        await session.run("write")
    assert "has changed since you read it" in model.requests[-1].results[-1]
    assert (project / "a.txt").read_text() == "one\n"


async def test_always_saves_the_rule_for_later_sessions(chain, project):
    chain([Call("bash", command="mkdir a"), "One.", Call("bash", command="mkdir b"), "Two."], mode="default")
    async with open_runtime() as runtime, runtime.session() as session:
        turn = session.start("go", asker=runtime.approvals.asker(session.id))
        while not (pending := await runtime.approvals.pending()):
            await anyio.sleep(0.01)
        assert pending[0].request.savable
        await runtime.approvals.answer(pending[0].approval_id, "save")
        await turn.result()
    saved = json.loads((project / ".veil" / "settings.local.json").read_text())
    assert saved == {"permissions": {"allow": ["bash(mkdir *)"]}}
    async with open_runtime() as runtime, runtime.session() as session:
        assert not (await session.run("again")).denied
    assert (project / "b").is_dir()
