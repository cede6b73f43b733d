"""`python -m tests.store.make_release FOLDER` fills a new folder for `released`.

Run it with an empty environment, in an empty /srv/project and with a new HOME, since paths are stored.
"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from io import BytesIO
from pathlib import Path

import anyio
from PIL import Image

from tests.support import configure, veil
from veil.app import open_runtime
from veil.core import images
from veil.core.encoding import dumps
from veil.core.tasks import TurnOptions
from veil.runtime import asides
from veil.runtime.askers import Postponing
from veil.testing import Call, End, Fail, Plan, ScriptedModel, Think, script

ENGINES = {"claude": "claude-cli", "codex": "codex-cli", "api": "openai"}
API = TurnOptions(provider="api")


async def contents(runtime):
    found = {
        "sessions": [await runtime.sessions.record(s.session_id) for s in await runtime.sessions.list()],
        "tasks": await runtime.tasks.list(),
        "batches": await runtime.batches.list(),
        "usage": await runtime.usage(days=36500),
    }
    return json.loads(dumps(found))


async def work(runtime, model):
    Path("app.py").write_text("two = 1 - 1\n")
    Image.new("RGB", (1, 1)).save(picture := BytesIO(), "PNG")
    model.reply = script(
        [Think("Look first."), Call("read_file", path="app.py")],
        Call("edit_file", path="app.py", old_string="1 - 1", new_string="1 + 1"),
        Fail.usage_limit(),
        [Call("bash", command="echo plum"), End(plan=Plan(96, 12))],
        Fail.usage_limit(),
        "Fixed.",
    )
    async with runtime.session(mode="chat") as conversation:
        await conversation.choose(effort="low")
        fixed = await conversation.run("Fix app.py", images=[images.encode(picture.getvalue())])
        assert [attempt.provider for attempt in fixed.attempts] == list(ENGINES)
        model.reply = lambda seen: "Noted."
        for name in "claude", "codex":
            await conversation.run(f"On {name}", TurnOptions(provider=name))
    async with runtime.session() as session:
        await session.run("Remember this", API)
        await asides.compact(session, API)
        await session.run("Taken back", API)
        await runtime.sessions.rewind(session.id)
    model.reply = script(Call("ask_user", question="Which?"), Call("bash", command="echo one"))
    async with runtime.session() as first, runtime.session() as second:
        waiting = await first.run("Ask me", API, asker=Postponing())
        stopped = await second.run("Count", TurnOptions(provider="api", max_steps=1))
    model.reply = lambda seen: "Done." if seen.prompt == "first" else Fail.usage_limit()
    Path("items.txt").write_text("first\nsecond\nthird\n")
    assert veil("task", "--batch", "items.txt", "--provider", "api", "--concurrency", 1).returncode == 3
    return {"conversation": conversation.id, "waiting": waiting.task_id, "stopped": stopped.task_id}


async def main(folder):
    folder.mkdir()
    with ScriptedModel(script()) as model:
        settings = configure(providers={name: model.provider(engine) for name, engine in ENGINES.items()})
        async with open_runtime() as runtime:
            ids = await work(runtime, model)
            stored = await contents(runtime) | {"ids": ids}
    (folder / "contents.json").write_text(json.dumps(stored, indent=1) + "\n")
    (folder / "export.json").write_text(veil("sessions", "export", ids["conversation"], "--json").stdout)
    for name in "veil.db", "veil.db.queue":
        with closing(sqlite3.connect(settings.with_name(name))) as database:
            database.execute("VACUUM")
        shutil.copy(settings.with_name(name), folder)


if __name__ == "__main__":
    anyio.run(main, Path(sys.argv[1]))
