"""What a declared CLI is given."""

import os
from pathlib import Path

import anyio
import psutil
import pytest

from tests.anycli.support import PIXEL, ask, failure, opened
from tests.support import configure
from veil.app import open_runtime
from veil.core.errors import SettingsError
from veil.core.events import TextDelta
from veil.settings.loading import load


async def test_a_few_lines_are_enough(acme, project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-stray-dummy-key")
    acme.play({"result": "Hello.", "usage": {"input_tokens": 7, "output_tokens": 2}})
    entry = {"type": "cli", "command": "acme", "args": ["chat", "--json"], "input": "stdin", "output": "json"}
    configure("default", providers={"acme": entry})
    task = await ask("Greet me.")
    assert (task.status, task.output, task.steps) == ("completed", "Hello.", 1)
    assert (task.usage.input_tokens, task.usage.output_tokens, task.usage.cost_usd) == (7, 2, None)
    [run] = acme.runs
    assert (run.argv, run.cwd) == (["chat", "--json"], str(project))
    assert run.stdin.startswith("<system_instructions>\n")
    assert run.stdin.endswith("</system_instructions>\n\nGreet me.")
    assert "OPENAI_API_KEY" not in run.env


async def test_every_flag_in_camel_case(acme, monkeypatch):
    monkeypatch.setenv("KEPT", "yes")
    acme.declare(
        '{"n": 1}',
        args=["go"],
        model="big",
        effort="low",
        env={"A": "${KEPT}"},
        inheritEnv=["KEPT"],
        apiKey="dummy",
        apiKeyEnv="ACME_KEY",
        modelArg="-m",
        modelAliases={"big": "acme-9"},
        effortArg="--effort=",
        outputSchemaArg="--schema",
        imageArg="--images",
        imageMode="list",
        systemPromptFileArg="--system",
        workingFolder="scratch",
    )
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    assert (await ask("Look.", images=(PIXEL, PIXEL), output_schema=schema)).output == {"n": 1}
    [run] = acme.runs
    assert run.argv[:4] == ["go", "-m", "acme-9", "--effort=low"]
    flags = dict(zip(run.argv[4::2], run.argv[5::2], strict=True))
    assert [run.files[path][1:4] for path in flags["--images"].split(",")] == ["PNG", "PNG"]
    assert '"integer"' in run.files[flags["--schema"]]
    assert len(run.files[flags["--system"]]) > 100
    assert (run.stdin, run.env["A"], run.env["KEPT"], run.env["ACME_KEY"]) == ("Look.", "yes", "yes", "dummy")
    assert not any(map(os.path.exists, [run.cwd, *run.files]))


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([], ["-m", "x", " {}"]),
        (["-p", "{prompt}"], ["-p", " {}", "-m", "x"]),
        (["--prompt={prompt}"], ["--prompt={}", "-m", "x"]),
        (["--"], ["-m", "x", "--", "{}"]),
    ],
)
async def test_a_prompt_stays_a_prompt(acme, args, expected):
    prompt = "--help $(touch marker); `touch marker` {session_id} {prompt}"
    acme.declare("ok", args=args, input="arg", system_prompt_when="never", model="x", model_arg="-m")
    assert (await ask(prompt)).output == "ok"
    assert acme.runs[0].argv == [arg.format(prompt) for arg in expected]
    assert (acme.runs[0].stdin, Path("marker").exists()) == ("", False)


async def test_a_long_prompt_needs_stdin(acme):
    prompt = "ü" * 200_000
    acme.declare("ok", input="arg")
    assert '"input": "stdin"' in failure(await ask(prompt)).message
    assert acme.runs == []
    acme.declare([("out", {"text": "é" * 2_000_000})], output="jsonl")
    assert (await ask(prompt)).output == "é" * 2_000_000
    assert acme.runs[0].stdin.endswith(prompt)


async def test_a_missing_program(acme):
    acme.declare("ok", command="acme chat")
    error = failure(await ask())
    assert (error.kind, "Put its arguments in args" in error.message) == ("unavailable", True)
    acme.program.write_text("no shebang; touch marker")
    acme.declare("ok")
    assert "Cannot start" in failure(await ask()).message
    assert not Path("marker").exists()


async def test_text_streams_and_an_interrupt_ends_the_process(acme):
    acme.declare([("out", "Gr\udcc3"), ("sleep", 0.02), ("out", "\udcbc\udcff"), ("sleep", 600)])
    async with opened() as session:
        session.subscribe(lambda e: isinstance(e, TextDelta) and "ü" in e.text and session.interrupt())
        assert (await session.run("hi")).status == "interrupted"
        assert (session.messages[-1].text, session.messages[-1].partial) == ("Grü\ufffd", True)
        assert not [p for p in psutil.Process().children() if str(acme.program) in p.cmdline()]


async def test_a_child_that_keeps_the_pipes_holds_nothing_up(acme):
    acme.declare([("out", "ok"), ("orphan",)])
    assert (await ask()).output == "ok"


async def test_the_watchdog_has_a_limit_for_resumed_runs(acme):
    acme.declare(
        [("sleep", 0.4), ("out", "ok")], [("sleep", 600)], session_arg="-s", watchdog={"resume": 0.2}
    )
    async with opened() as session:
        assert (await session.run("one")).output == "ok"
        error = failure(await session.run("two"))
    assert (error.kind, "raise watchdog" in error.message) == ("silent", True)


async def test_serialize_holds_across_runtimes(acme):
    steps = [("log", "order", "in"), ("sleep", 0.2), ("log", "order", "out"), ("out", "ok")]
    acme.declare(steps, serialize=True)
    async with open_runtime(), anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(ask)
    assert acme.logged("order") == ["in", "out"] * 3


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": ""}, 'needs a "command"'),
        ({"modelArgs": "-m"}, "Did you mean 'model_arg'"),
        ({"args": "chat --json"}, "must be a list"),
        ({"output": "ndjson"}, "is not valid"),
        ({"text_fields": ["a..b"]}, "dotted path"),
        ({"session_mode": "always"}, "cannot resume"),
        ({"resume_args": ["resume"]}, "cannot resume"),
        ({"args": ["{prompt}"]}, '"input": "arg"'),
        ({"error_patterns": {"quota": "("}}, "no regular expression"),
        ({"exit_codes": {"3": "qota"}}, "Did you mean 'quota'"),
        ({"api_key": "dummy"}, "api_key_env"),
        ({"env": {"A=B": "c"}}, "environment variable"),
        ({"watchdog": 0}, "greater than 0"),
        ({"preset": "codex-exe"}, "Did you mean 'codex-exec'"),
        ({"type": "qwen"}, "Did you mean 'qwen-code'"),
        ({"runtime_artifact": {"sha256": "abc"}}, "64 hexadecimal"),
    ],
)
def test_mistakes_are_named(acme, project, fields, words):
    acme.declare("ok", **fields)
    with pytest.raises(SettingsError, match=r"providers\.acme") as error:
        load(project)
    assert words in str(error.value)
