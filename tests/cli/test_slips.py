"""Slips that people make at the command line, and in naming their files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from veil.testing import Call


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["task", "list"], "Did you mean `veil tasks list`?"),
        (["task", "fix", "the", "test"], "(the test). Put quotes around"),
        (["resume"], "`veil chat --continue`"),
        (["chat", "--resume"], "`veil chat --continue`"),
        (["-p", "Go"], 'use `veil task "PROMPT"`'),
        (["task", "Go", "--dangerously-skip-permissions"], "`--permission-mode bypassPermissions`"),
        (["sessions", "open", "abcd"], "Choose from: claude, codex."),
        (["fix the test"], "A prompt needs a command"),
        (["task", "Go", "--permission-mode", "auto"], "'--permission-mode': 'auto' is not one of"),
        (["task", "Go", "--max-usd", "$2"], "as a number. See `veil task --help`."),
        (["batches", "show", "abcd"], "There is no batch 'abcd'. `veil batches list`"),
    ],
)
def test_a_slip_is_named_and_costs_nothing(args, said, cli, model):
    assert said in cli(*args, status=2).err
    assert not model.requests


def test_an_id_of_another_kind_is_recognised(cli, model):
    model.reply = lambda seen: Call("list_dir")
    task = cli("task", "Go", "--max-steps", 1, "--json", status=3).json
    assert task["error"]["message"] == "The task reached its limit of 1 step."
    session = task["session_id"]
    assert f"`veil sessions show {session}`" in cli("tasks", "resume", session, status=2).err
    assert "the id of a task" in cli("task", "Go", "--session", task["task_id"], status=2).err


def test_a_batch_does_not_overwrite_another_file(cli, model):
    Path("items.txt").write_text("one")
    Path("notes.txt").write_text("Mine")
    done = cli("task", "--batch", "items.txt", "--output", "notes.txt", status=2)
    assert "other than results" in done.err
    assert (Path("notes.txt").read_text(), model.requests) == ("Mine", [])


def test_a_schema_can_come_through_a_pipe(cli, model):
    model.reply = lambda seen: "[1]"
    source, sink = os.pipe()
    with os.fdopen(source, "rb"):
        with os.fdopen(sink, "w") as file:
            file.write('{"type": "array"}')
        assert cli("task", "Go", "--output-schema", f"/dev/fd/{source}", "--json").json["output"] == [1]


@pytest.mark.parametrize(
    ("files", "status", "said"),
    [
        (["agents/x.json"], 2, "x.json is not read. Move it to"),
        (["agents/x/AGENTS.md"], 2, "AGENTS.md is not read. Rename it to AGENT.md."),
        (["agents/x/AGENT.md", "agents/x/agent.json.txt"], 0, "Rename it to agent.json."),
        (["agents/x/AGENT.md", "skills/y/SKILLS.md"], 0, "Rename it to SKILL.md."),
        (["agents/x/AGENT.md", "settings.jsonc"], 0, "Rename it to settings.json."),
    ],
)
def test_a_file_with_nearly_the_right_name_is_pointed_out(files, status, said, cli, model, project):
    for name in files:
        path = project / ".veil" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    assert said in cli("task", "Go", "--agent", "x", status=status).err


def test_ctrl_c_during_the_first_imports_leaves_no_traceback():
    program = """
import os, runpy, signal, sys
def interrupt(event, args):
    if event == "import" and args[0] == "typer":
        os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
runpy.run_module("veil", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (130, b"")
