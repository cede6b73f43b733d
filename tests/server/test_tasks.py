"""Tasks and batches through the API, and the `veil serve` command."""

import json
import re
import signal
import socket
import threading

from tests.server.running import AUTHORIZED, TOKEN, Api, command, served, state
from tests.support import veil
from veil.app import open_runtime
from veil.testing import Call, Pause


async def test_tasks_and_batches_run_in_the_server(chain, project):
    hold = threading.Event()

    def reply(seen):
        if seen.prompt == "Touch" and not seen.results:
            return Call("bash", command="touch marker")
        return [Pause(hold), "Late."] if seen.prompt == "Hold" else f"Did {seen.prompt}."

    chain(reply, mode="default")
    async with served(queue=True) as api:
        task = await api.ok("POST", "/tasks", {"prompt": "Touch"})
        assert (task["status"], task["output"]) == ("queued", None)
        assert (await api.ended(task))["status"] == "waiting" and not (project / "marker").exists()
        (pending,) = await api.ok("GET", "/approvals")
        await api.ok("POST", f"/approvals/{pending['approval_id']}", {"answer": "once"})
        assert (await api.ended(task))["output"] == "Did Touch." and (project / "marker").exists()

        batch = await api.ok("POST", "/batches", {"prompts": ["A", "B", "Hold"], "concurrency": 3})
        path = f"/batches/{batch['batch_id']}"
        await api.until(path, lambda batch: batch["counts"] == {"completed": 2, "running": 1})
        assert [task["status"] for task in await api.ok("GET", f"{path}/tasks?offset=2")] == ["running"]
        assert (await api.ok("POST", f"{path}/cancel"))["counts"] == {"completed": 2, "cancelled": 1}
        second, held = await api.ok("GET", f"{path}/tasks?offset=1")
        assert (second["input"], second["output"]) == ("B", "Did B.")
        hold.set()
        await api.ok("POST", f"/tasks/{held['task_id']}/resume")
        assert (await api.ended(held))["output"] == "Late."
        assert [batch["done"] for batch in await api.ok("GET", "/batches")] == [3]
        assert len(await api.ok("GET", "/tasks")) == 4
        assert await api.refusal("POST", f"/tasks/{held['task_id']}/cancel") == (400, "usage")


async def test_sigterm_leaves_the_turn_resumable_and_the_token_goes_nowhere(chain, monkeypatch):
    chain([Call("bash", command="echo $VEIL_TOKEN. >> count"), ["Half", Pause(threading.Event())], "Whole."])
    monkeypatch.setenv("VEIL_TOKEN", TOKEN)
    with command() as server:
        url = re.match(r"Open (http://127\.0\.0\.1:\d+)/ ", server.greeting)[1]
        async with (
            Api(base_url=url, headers=AUTHORIZED, timeout=60, verify=False) as api,
            api.events(session := await api.new_session()) as events,
        ):
            await events.until(state(None))
            task = await api.ok("POST", f"{session}/messages", {"prompt": "Go"})
            await events.until(lambda event: event.get("text") == "Half")
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 130
    assert TOKEN not in server.greeting + server.output
    async with open_runtime() as runtime:
        assert (await runtime.tasks.get(task["task_id"])).status == "interrupted"
        assert (await runtime.resume(task["task_id"])).output == "Whole."
        assert (runtime.config.cwd / "count").read_text() == ".\n"


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = veil("serve", "--port", port, "--json")
    assert done.returncode == 1 and f"Port {port} is taken" in json.loads(done.stdout)["error"]["message"]
