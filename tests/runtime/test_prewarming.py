"""In a chat, the next engine gets ready while a plan is nearly used."""

import shlex
from pathlib import Path

import psutil

from tests.runtime.steps import COUNT, kinds, run, until
from veil.app import open_runtime
from veil.testing import End, Fail, Plan
from veil_engines.codex import binary


class WatchedCodex:
    """A program that notes the process id of each app-server, and then is the real Codex or hangs."""

    def __init__(self, folder, name, hangs=False):
        self.path, self._log = str(folder / name), folder / f"{name}.log"
        self._log.touch()
        note = f"echo $$ >> {shlex.quote(str(self._log))}"
        real = f'[ "$1" = app-server ] && {note}\nexec {shlex.quote(str(binary.find()))} "$@"'
        Path(self.path).write_text("#!/bin/sh\n" + (f"{note}\nexec sleep 600" if hangs else real))
        Path(self.path).chmod(0o700)

    def started(self):
        return [int(line) for line in self._log.read_text().split()]


async def test_the_next_engine_is_started_once_spends_nothing_and_takes_the_turn(chain, tmp_path):
    cooling, following, last = (WatchedCodex(tmp_path, name) for name in "bcd")
    _, _, c, _ = chain(
        [
            [COUNT, End(plan=Plan(50))],
            "Plenty.",
            [COUNT, End(plan=Plan(10, 85))],
            ["Little.", End(plan=Plan(10, 95))],
            Fail.usage_limit(),
        ],
        [Fail.usage_limit()],
        ["Taken over."],
        [],
        engines=["codex-cli"] * 4,
        b={"path": cooling.path},
        c={"path": following.path},
        d={"path": last.path},
    )
    await run(provider="b")
    async with open_runtime() as runtime, runtime.session(mode="chat") as session:
        assert ((await session.run("one")).output, following.started()) == ("Plenty.", [])
        assert (await session.run("two")).output == "Little."
        await until(following.started)
        assert c.requests == []
        task = await session.run("three")
    assert (task.output, kinds(task)) == ("Taken over.", [("a", "quota"), ("c", None)])
    assert c.requests[0].texts("assistant") == ["Plenty.", "Little."]
    assert [len(codex.started()) for codex in (cooling, following, last)] == [1, 1, 0]


async def test_a_task_starts_no_spare_and_one_that_hangs_holds_up_no_chat(chain, tmp_path):
    spare = WatchedCodex(tmp_path, "b", hangs=True)
    replies = [[COUNT, End(plan=Plan(90))], "Done."]
    chain(replies * 2, [], engines=["codex-cli"] * 2, b={"path": spare.path})
    assert ((await run())[0].output, spare.started()) == ("Done.", [])
    async with open_runtime() as runtime:
        async with runtime.session(mode="chat") as session:
            assert (await session.run("go")).output == "Done."
            await until(spare.started)
        assert not psutil.pid_exists(*spare.started())


async def test_a_spare_that_cannot_start_is_reported_only_when_it_is_needed(chain):
    replies = [[COUNT, End(plan=Plan(90))], "Done.", Fail.usage_limit()]
    chain(replies, [], ["Taken over."], engines=["codex-cli", "codex-cli", "openai"], b={"path": "/no/codex"})
    async with open_runtime() as runtime, runtime.session(mode="chat") as session:
        events = []
        session.subscribe(events.append)
        assert kinds(await session.run("one")) == [("a", None)]
        assert "/no/codex" not in str(events)
        assert kinds(await session.run("two")) == [("a", "quota"), ("b", "unavailable"), ("c", None)]
        assert "/no/codex" in str(events)
