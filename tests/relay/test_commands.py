"""`veil claude`, `veil codex` and `veil continue` with no terminal. tests/external has them with one."""

import json
import os
import subprocess

import pytest

from tests.chat.seat import chat
from tests.support import configure, veil, veil_json
from veil.settings import programs
from veil.testing import Call, Fail, ScriptedModel, script
from veil_engines.uis import CLIS


def hit_the_limit(cli, model, home, *flags):
    """In the bare CLI, after one command."""
    if cli == "claude":
        call = Call("bash", command="echo first >> log")
        command = [programs.bundled_claude(), "-p", "Count once", "--allowedTools=Bash", *flags]
    else:
        call = Call("exec", input='text(await tools.exec_command({cmd: "echo first >> log"}))')
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(
            'model_provider = "m"\nfeatures.plugins = false\nanalytics.enabled = false\n'
            f'model_providers.m = {{ name = "m", base_url = "{model.url}/v1" }}'
        )
        command = [
            programs.bundled_codex(),
            "exec",
            "--skip-git-repo-check",
            "-sdanger-full-access",
            "Count once",
        ]
    model.reply = script(call, Fail.usage_limit())
    env = os.environ | {"ANTHROPIC_BASE_URL": model.url, "CLAUDE_CODE_OAUTH_TOKEN": "dummy"}
    env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "limit" in done.stdout + done.stderr


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_continue_notes_the_limit_and_finishes_the_turn(cli, home, project):
    replies = script(Call("bash", command="echo second >> log"), "Done.")
    with ScriptedModel(script()) as spent, ScriptedModel(replies) as api:
        providers = {cli: spent.provider(f"{cli}-cli"), "api": api.provider()}
        configure("acceptEdits", providers=providers, permissions={"allow": ["bash"]})
        assert "no session to continue" in veil_json("continue", status=2)["error"]["message"]
        hit_the_limit(cli, spent, home)
        task = veil_json("continue")
    assert (task["output"], [attempt["provider"] for attempt in task["attempts"]]) == ("Done.", ["api"])
    assert api.requests[0].texts("user") == ["Count once"] and len(spent.requests) == 2
    assert (project / "log").read_text() == "first\nsecond\n"
    again = veil("continue").stderr
    assert f"Session {task['session_id']}: Count once" in again and "The last turn is finished" in again
    assert "ran in Claude Code or Codex itself" in veil("sessions", "undo", task["session_id"]).stderr


@pytest.mark.anyio
async def test_resume_lists_a_clis_session_and_retry_finishes_it(home):
    with ScriptedModel(script()) as spent, ScriptedModel(script("Done.")) as api:
        configure(providers={"claude": spent.provider("claude-cli"), "api": api.provider()})
        hit_the_limit("claude", spent, home)
        async with chat() as seat:
            await seat.send("/resume", "[claude] Count once")
            await seat.do("", "/retry carries it on")
            await seat.do("/retry", "Done.")
    assert api.requests[0].texts("user") == ["Count once"] and len(spent.requests) == 2


def test_what_veil_cannot_follow_runs_bare_unless_a_rule_must_hold(tmp_path):
    (program := tmp_path / "claude").write_text('#!/bin/sh\nprintf "%s|" "$@"; exit 7')
    program.chmod(0o700)
    providers = {"mine": {"type": "claude-cli", "path": str(program)}}
    configure(providers=providers)
    done = veil("claude", "-p", "--json", "--", "two words")
    assert (done.returncode, done.stdout) == (
        7,
        "-p|--json|--|two words|",
    ) and "neither records" in done.stderr

    configure(providers=providers, permissions={"deny": ["bash(rm *)"]})
    assert "cannot hold Claude Code to your rules with `-p`" in veil("claude", "-p", "Go").stderr
    assert veil("claude", "--help").stdout == "--help|"
    assert "needs a terminal" in veil("sessions", "open", "abcd", "--in", "codex").stderr


def test_only_some_arguments_hold_for_a_later_start():
    settings = json.dumps({"permissions": {"deny": ["Read(.env)"]}})
    denied = ["--disallowedTools", "Bash(git push *),Edit", "--settings", settings]
    line = CLIS["claude-cli"].command_line(["-r", "ID", *denied, "--permission-mode=plan", "Fix it"])
    assert (line.lasting, line.prompt, line.mode) == (tuple(denied), ("--", "Fix it"), "plan")
    assert line.denied == ("Bash(git push *)", "Edit", "Read(.env)")

    line = CLIS["codex-cli"].command_line(["resume", "ID", "-mbig", "-s", "read-only", "--cd=sub", "Fix it"])
    assert (line.lasting, line.prompt, line.folder) == (("-m", "big"), ("--", "Fix it"), "sub")
    assert CLIS["codex-cli"].command_line(["-m", "exec", "login"]).runs_agent is False
