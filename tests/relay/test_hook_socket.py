"""The hook that Veil gives a CLI blocks a call unless Veil has let it through."""

import json
import signal
import subprocess

import anyio
import psutil
import pytest

from veil.process.children import exited
from veil.process.hooks import NO_ANSWER, HookSocket, socket_folder

pytestmark = pytest.mark.anyio


@pytest.fixture
def folder(children):
    with socket_folder(children) as folder:
        yield folder


async def run(hooks, question):
    done = await anyio.run_process(hooks.guarding, input=question.encode(), check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode().splitlines()[-1:]


async def test_it_passes_each_answer_on_and_blocks_without_one(folder):
    async def answer(question):
        if question == "hangs":
            await anyio.sleep_forever()
        return {"allow": {}, "deny": "Nö.", "x" * 500_000: {"big": True}}[question]

    hooks, blocked = HookSocket(folder), (2, "", [NO_ANSWER])
    assert await run(hooks, '"allow"') == blocked  # nobody listens
    async with hooks.serving(answer):
        assert await run(hooks, '"allow"') == (0, "{}", [])
        assert await run(hooks, '"deny"') == (2, "", ["Nö."])
        assert await run(hooks, json.dumps("x" * 500_000)) == (0, '{"big": true}', [])
        assert await run(hooks, '"raises"') == await run(hooks, "no JSON") == blocked
        async with await anyio.open_process(HookSocket(folder, patience=1).guarding) as hook:
            await hook.stdin.send(b'"hangs"')
            await hook.stdin.aclose()
            assert await exited(hook) == 2


@pytest.mark.parametrize("victims", ["the shell", "both"])
async def test_the_output_of_a_killed_hook_stays_open(folder, victims):
    hooks = HookSocket(folder)

    async def answer(question):
        shell = psutil.Process(hook.pid)
        for process in [shell, *(shell.children() if victims == "both" else ())]:
            process.send_signal(signal.SIGKILL)
        while hook.poll() is None:
            await anyio.sleep(0.01)
        return "No."

    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(hooks.guarding, shell=True, **streams) as hook:
        async with hooks.serving(answer):
            hook.stdin.write(b"{}")
            hook.stdin.close()
            await hooks.lost.wait()
            with anyio.move_on_after(0.1) as still_open:
                await anyio.wait_readable(hook.stdout)
        assert still_open.cancelled_caught and hook.stdout.read() == b""
