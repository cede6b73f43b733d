"""The command as a process: what it imports, signals, pipes and the terminal."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from importlib.metadata import version

import psutil
import pytest

from tests.support import VEIL, veil, wait_for
from veil.cli.main import COMMANDS
from veil.testing import Call, Fail, Pause, script

PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def imported(*args):
    done = subprocess.run([sys.executable, "-X", "importtime", *VEIL[1:], *args], check=True, **PIPES)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}


def test_help_and_a_task_import_only_what_they_need(model, cli):
    assert not imported("--help") & {"pydantic", "sqlalchemy", "anyio", "asyncio", "rich"}
    cli("sessions")  # makes the database
    unneeded = {"rich", "prompt_toolkit", "alembic", "mcp", "claude_agent_sdk", "dbos", "jsonschema", "yaml"}
    assert not imported("task", "Hi") & unneeded


def test_every_command_has_help(cli):
    for name in COMMANDS:
        if name not in ("claude", "codex"):  # which become the CLI, to print its help
            assert cli(name, "--help").out.startswith(f"Usage: veil {name} ")
        assert f"  {name} " in cli().out
    assert "Did you mean 'sessions'?" in cli("sesions", status=2).err
    assert veil("--version").stdout == f"veil {version('veil')}\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_turn_in_good_order(number, model, project, cli):
    model.reply = script(Call("bash", command="echo $$ > new; mv new pid; exec sleep 100"), "Done")
    with subprocess.Popen([*VEIL, "task", "Go", "--json"], **PIPES) as process:
        wait_for((project / "pid").exists)
        process.send_signal(number)
        out, err = process.communicate()
    task = json.loads(out)
    assert (process.returncode, task["status"]) == (130, "interrupted")
    assert f"veil tasks resume {task['task_id']}" in err
    assert not psutil.pid_exists(int((project / "pid").read_text()))
    assert cli("tasks", "resume", task["task_id"]).out == "Done\n"


def test_a_second_sigint_does_not_wait_for_a_stubborn_tool(model, project):
    stubborn = "trap 'touch asked' TERM; touch started; while true; do sleep 0.05; done"
    model.reply = script(Call("bash", command=stubborn))
    with subprocess.Popen([*VEIL, "task", "Go", "--json"], **PIPES) as process:
        for marker in ("started", "asked"):
            wait_for((project / marker).exists)
            process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, out) == (130, "")
    assert "Traceback" not in err


def test_a_reader_that_leaves_stops_the_turn_quietly(model, cli):
    gone = threading.Event()
    model.reply = script([Pause(gone), "More", Pause(100)])
    with subprocess.Popen([*VEIL, "task", "Go", "--stream-json"], **PIPES) as process:
        task = json.loads(process.stdout.readline())["task"]
        process.stdout.close()
        gone.set()
        err = process.stderr.read()
    assert process.returncode == 130
    assert "Error" not in err
    assert cli("tasks", "show", task["task_id"], "--json").json["status"] == "interrupted"


def test_output_that_cannot_be_written_is_a_failure(project):
    (project / "out").touch()
    with (project / "out").open() as read_only:
        done = subprocess.run([*VEIL, "--version"], **PIPES | {"stdout": read_only})
    assert done.returncode == 1
    assert done.stderr.startswith("veil: The output cannot be written")


def test_a_terminal_shows_a_countdown(model):
    model.reply = script(Fail.usage_limit(3000))
    ours, theirs = pty.openpty()
    with subprocess.Popen([*VEIL, "task", "Go", "--wait"], **PIPES | {"stderr": theirs}) as process:
        os.close(theirs)
        shown = b""
        while b"Going on in" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours)
        process.terminate()
    assert process.returncode == 130


@pytest.mark.slow
def test_the_demo_repairs_its_project_and_touches_nothing_of_the_users(home, project, tmp_path, monkeypatch):
    (home / ".veil").mkdir()
    (home / ".veil/settings.json").write_text("broken")
    for name in ("VEIL_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR"):
        monkeypatch.setenv(name, str(home / name))
    before = sorted(tmp_path.rglob("*"))
    done = veil("demo")
    assert done.returncode == 0, done.stdout + done.stderr
    story = ["scripted", "FAILED", "usage limit", "\nCodex\n", "unittest)  OK", "3 tool calls", "they pass"]
    rest = done.stdout
    for words in story:
        _, found, rest = rest.partition(words)
        assert found, (words, done.stdout)
    assert sorted(tmp_path.rglob("*")) == before


def test_without_codex_the_demo_ends_on_veils_own_loop(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "codex_cli_bin", None)
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    done = cli("demo", "--json")
    assert [attempt["provider"] for attempt in done.json["attempts"]] == ["claude", "openai"]
    assert "Veil's own loop finishes it" in done.err
