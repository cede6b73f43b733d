"""A request that is sent twice acts once, and a message never falls between two turns."""

import asyncio
import threading
from base64 import b64encode

import anyio

from tests.cli.samples import PNG
from tests.server.running import served
from veil.app import open_runtime
from veil.testing import Pause


async def test_a_key_makes_a_request_act_once(chain):
    chain(lambda seen: "Done.")
    async with served(queue=True) as api:

        async def post(key, **body):
            return await api.post("/v1/tasks", json=body, headers={"idempotency-key": key})

        assert (await post("one", prompt="Go", agent="nobody")).status_code == 404  # and is not kept
        replies = await asyncio.gather(*(post("one", prompt="Go") for _ in range(3)))
        assert {(reply.status_code, reply.text) for reply in replies} == {(202, replies[0].text)}
        assert (await post("one", prompt="Another")).status_code == 422
        assert (await post("x" * 201, prompt="Go")).status_code == 400
        assert (await post("two", prompt="Go")).status_code == 202
        assert len(await api.ok("GET", "/tasks")) == 2


async def test_a_message_steers_the_turn_of_another_process_with_its_image(chain):
    asked, go_on = threading.Event(), threading.Event()
    (model,) = chain(lambda seen: asked.set() or [Pause(go_on), "Seen."])
    async with served() as api, open_runtime() as terminal, terminal.session() as theirs:
        turn = theirs.start("Go")
        await anyio.to_thread.run_sync(asked.wait)
        body = {"prompt": "", "images": [b64encode(PNG).decode()], "steer": True}
        steered = await api.ok("POST", f"/sessions/{theirs.id}/messages", body)
        go_on.set()
        assert (await turn.result()).task_id == steered["task_id"]
        assert len(model.requests[-1].images) == 1
        again = await api.ended(await api.ok("POST", f"/sessions/{theirs.id}/messages", body))
    assert again["task_id"] != steered["task_id"] and len(model.requests[-1].images) == 2
