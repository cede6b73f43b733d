"""A server to test: in this process on a real socket, or as the `veil serve` command."""

import json
import signal
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import anyio
import httpx2

from tests.support import VEIL
from veil.app import open_runtime
from veil.server.listening import listen, serving

TOKEN = "dummy-token-for-tests"
AUTHORIZED = {"authorization": f"Bearer {TOKEN}"}


class Api(httpx2.AsyncClient):
    async def ok(self, method, path, body=None):
        response = await self.request(method, f"/v1{path}", json=body)
        assert response.is_success, response.text
        return response.json()

    async def refusal(self, method, path, body=None):
        response = await self.request(method, f"/v1{path}", json=body)
        return response.status_code, response.json()["error"]["kind"]

    async def until(self, path, condition):
        with anyio.fail_after(60):
            while not condition(value := await self.ok("GET", path)):
                await anyio.sleep(0.02)
        return value

    async def ended(self, task):
        return await self.until(
            f"/tasks/{task['task_id']}", lambda t: t["status"] not in ("queued", "running")
        )

    async def new_session(self):
        return "/sessions/" + (await self.ok("POST", "/sessions"))["session_id"]

    async def say(self, session, prompt, **options):
        return await self.ended(await self.ok("POST", f"{session}/messages", {"prompt": prompt} | options))

    @asynccontextmanager
    async def events(self, session, last_id=None):
        headers = {} if last_id is None else {"last-event-id": str(last_id)}
        async with self.stream("GET", f"/v1{session}/events", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield Events(response.aiter_lines())


class Events:
    def __init__(self, lines):
        self._lines = lines

    async def until(self, condition):
        """The events up to the first that fits, each with its SSE id as `id`."""
        found, fields = [], {}
        with anyio.fail_after(60):
            async for line in self._lines:
                if line:
                    fields.update([line.split(": ", 1)])
                elif "data" in fields:
                    found.append(json.loads(fields["data"]) | {"id": fields.get("id")})
                    assert found[-1]["type"] == fields["event"]
                    if condition(found[-1]):
                        return found
                    fields = {}
        raise AssertionError(f"The stream ended after {found}")


def state(status):
    return lambda event: event["type"] == "state" and (event["task"] or {}).get("status") == status


@asynccontextmanager
async def served(queue=False, idle_seconds=600):
    """Gives a client, with the server's runtime as `.runtime`."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(0))
        runtime = await stack.enter_async_context(open_runtime())
        if queue:
            await stack.enter_async_context(runtime.queue.serving())
        runtime.pool.idle_seconds = idle_seconds
        await stack.enter_async_context(serving(runtime, listener, TOKEN))
        url = "http://{}:{}".format(*listener.getsockname())
        api = await stack.enter_async_context(Api(base_url=url, headers=AUTHORIZED, timeout=60, verify=False))
        api.runtime = runtime
        yield api


@contextmanager
def command(*arguments):
    """Gives the process, with its first line as `.greeting`, and stops it with SIGTERM."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*VEIL, "serve", "--port", "0", *arguments], text=True, **pipes) as process:
        try:
            process.greeting = process.stdout.readline()
            assert process.greeting, process.stderr.read()
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.output = "".join(process.communicate(timeout=60))
            finally:
                process.kill()
            assert "Traceback" not in process.output, process.output
