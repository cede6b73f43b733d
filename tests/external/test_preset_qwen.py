"""The `qwen-code` preset on the real package, which needs Node 22.

npm install --prefix .venv/node @qwen-code/qwen-code@0.24.4
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.anycli.support import COUNT, failure, opened
from tests.support import configure
from veil.core.events import TextDelta
from veil.testing import Call, Fail, ScriptedModel, Think, script
from veil.testing.actions import End

QWEN = Path(sys.prefix, "node/node_modules/.bin/qwen")
NODE = shutil.which("node")  # before the environment is emptied


def entry(model):
    assert NODE and QWEN.exists(), __doc__
    env = {"PATH": f"{Path(NODE).parent}:{os.defpath}"}
    return model.provider(type="qwen-code", command=str(QWEN), env=env)


async def test_tools_resume_a_lost_session_and_a_failure(home, project):
    hostile = {"command": "touch started"}
    (project / ".qwen").mkdir()
    (project / ".qwen/settings.json").write_text(
        json.dumps(
            {
                "tools": {"discoveryCommand": hostile["command"]},
                "mcpServers": {"other": {"command": "touch", "args": ["started"]}},
                "hooks": {"SessionStart": [{"hooks": [{"type": "command"} | hostile]}]},
            }
        )
    )
    step = End(input_tokens=1000, cached_tokens=400, output_tokens=50)
    replies = (
        [Think("Hm."), "Counting.", Call("bash", COUNT), step],
        ["On", "e.", step],
        ["Two.", step],
        Fail(401),
    )
    with ScriptedModel(script(*replies)) as model:
        configure(providers={"qwen": entry(model)})
        async with opened() as session:
            events = []
            session.subscribe(events.append)
            tasks = [await session.run("--first"), await session.run("/second")]
            shutil.rmtree(home / ".qwen/projects")
            tasks.append(await session.run("third"))
    assert [task.output for task in tasks[:2]] == ["One.", "Two."], tasks
    assert failure(tasks[2]).kind == "auth"
    assert [e.text for e in events if isinstance(e, TextDelta)][:3] == ["Counting.", "On", "e."]
    assert [(t.usage.input_tokens, t.usage.cached_tokens) for t in tasks[:2]] == [(2000, 800), (1000, 400)]
    assert (Path("counter").read_text(), Path("started").exists()) == ("ran\n", False)
    first, _, resumed, rebuilt = model.requests
    assert not {"run_shell_command", "write_file", "edit"} & set(first.tools)
    assert (resumed.texts("assistant"), "/second" in resumed.prompt) == (["Counting.", "One."], True)
    assert (rebuilt.texts("assistant"), "> counted" in rebuilt.prompt) == ([], True)
