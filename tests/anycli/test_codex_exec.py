"""The `codex-exec` preset on the real binary."""

import json
import sys
from pathlib import Path

import anyio
import pytest

from tests.anycli.support import COUNT, PIXEL, ask, failure, opened
from tests.support import configure
from veil.app import open_runtime
from veil.core.tasks import TurnOptions
from veil.runtime import asides
from veil.testing import Call, Fail, ScriptedModel, Think, script
from veil.testing.actions import End
from veil_engines.codex import binary

FIXED = (
    "--json --ephemeral --skip-git-repo-check --ignore-user-config --ignore-rules --sandbox read-only "
    "--strict-config -c approval_policy=never --color never"
)


@pytest.fixture
def model():
    with ScriptedModel(script()) as model:
        yield model
    assert model.flaws == []


def declare(model, settings=None, /, **fields):
    configure(providers={"x": model.provider("codex-cli", type="codex-exec", **fields)}, **settings or {})


async def test_stateless_calls_with_model_effort_schema_and_image(model, home):
    model.reply = script([Think("Hm."), "One.", End(input_tokens=900, cached_tokens=400)], '{"n": 2}')
    declare(model)
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    async with opened() as session:
        first = await session.run("--help", images=(PIXEL,))
        second = await session.run("two", TurnOptions(model="gpt-5.5", effort="high", output_schema=schema))
        assert session.messages[1].parts[0].text == "Hm."
    assert (first.output, second.output) == ("One.", {"n": 2})
    assert (first.usage.input_tokens, first.usage.cached_tokens) == (900, 400)
    one, two = model.requests
    assert (one.model, one.prompt.endswith("--help"), len(one.images)) == ("gpt-6-sol", True, 1)
    assert (two.model, two.effort, two.output_schema["required"]) == ("gpt-5.5", "high", ["n"])
    assert ("> One." in two.prompt, two.texts("assistant")) == (True, [])
    assert not list(home.rglob("rollout-*"))


async def test_its_own_shell_cannot_write_or_see_the_key(model, project):
    model.reply = script(
        Call("exec_command", cmd=f"echo key=$VEIL_CODEX_API_KEY.; touch {project}/marker"), "ok"
    )
    declare(model, model="gpt-5.5")
    assert (await ask()).output == "ok"
    assert "exec_command" in model.requests[0].tools
    assert "key=dummy" not in model.requests[1]
    assert not Path("marker").exists()


async def test_under_rules_it_has_only_veils_tools(model):
    model.reply = script(
        ["Counting.", Call("bash", COUNT)], Call("bash", command="touch marker"), "Done.", "No."
    )
    declare(model, {"permissions": {"deny": ["bash(touch *)"]}}, bundle_mcp=True)
    async with opened() as session:
        task = await session.run("Count.")
        assert await asides.ask(session, "Why?") == "No."
    assert (task.output, len(task.denied), Path("counter").read_text()) == ("Done.", 1, "ran\n")
    assert not Path("marker").exists()
    foreign = [name for name, offer in model.requests[0].offers.items() if offer.namespace != "mcp__veil"]
    assert all("mcp_resource" in name for name in foreign)
    assert model.requests[-1].tools == []


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Fail(401), "auth"),
        (Fail(429), "rate_limit"),
        (Fail.usage_limit(), "quota"),
        (Fail.overflow(), "overflow"),
        (["Half", Fail.cut()], "transient"),
    ],
)
async def test_failures(model, reply, kind):
    model.reply = script(reply)
    declare(model)
    assert (failure(await ask()).kind, len(model.requests)) == (kind, 1)


async def test_fixed_flags_and_a_scratch_folder_for_each_slot(model, home, tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(
        f"#!{sys.executable} -IS\nimport os, sys\n"
        f"print(*sys.argv[1:], file=open({str(tmp_path / 'argv')!r}, 'w'), flush=True)\n"
        f"os.execv({json.dumps(str(binary.find()))}, sys.argv)\n"
    )
    wrapper.chmod(0o755)
    model.reply = lambda seen: str(len(list((home / ".veil/run").glob("*/*/work"))))
    declare(model, command=str(wrapper), max_concurrency=1)
    outputs = []

    async def one(runtime):
        async with runtime.session() as session:
            outputs.append((await session.run("a private prompt")).output)

    async with open_runtime() as runtime, anyio.create_task_group() as group:
        group.start_soon(one, runtime)
        group.start_soon(one, runtime)
    argv = (tmp_path / "argv").read_text()
    assert (outputs, FIXED in argv, "private" in argv, "dummy" in argv) == (["1", "1"], True, False, False)
