"""What a script needs of `veil task`, and the same from Python."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import veil
from tests.support import configure
from veil.testing import Call, script

TOUCH, REMOVE = Call("bash", command="touch made"), Call("bash", command="rm made")


def shell(line):
    return subprocess.run(["bash", "-c", line], capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_stdin_is_added_on_request_however_it_was_saved(cli, model):
    for data in b"-a\n+b\n", "-a\r\n+b\r\n".encode("utf-16"), "-a\n+b".encode("utf-8-sig"):
        cli("task", "Review", "--stdin", stdin=data)
        assert model.requests[-1].prompt == "Review\n\n<stdin>\n-a\n+b\n</stdin>"
    assert "Stdin is empty" in cli("task", "Review", "--stdin").err
    assert "not UTF-8" in cli("task", "Review", "--stdin", stdin=b"caf\xe9!", status=2).err


def test_unread_stdin_gets_a_warning_and_a_read_loop_keeps_its_lines(model):
    done = shell(f"printf 'one\\ntwo\\n' | while read x; do {sys.executable} -m veil task $x -q; done")
    assert done.stdout == "You said: one\nYou said: two\n"
    assert done.stderr.count("--stdin") == 1


def test_rules_and_instructions_last_one_run_and_bind_subagents(cli, model, project):
    configure("default", providers={"a": model.provider()})
    spawn = Call("agent_spawn", prompt="Help.")
    model.reply = script(spawn, TOUCH, REMOVE, "Helped.", "Done.", TOUCH, "No.")
    rules = "--allow", "bash", "--deny", "Bash(rm\xa0*)"
    done = cli("task", "go", *rules, "--instructions", "Answer in Welsh.", "--json")
    assert (project / "made").exists()
    assert [denial["call"]["arguments"] for denial in done.json["subagent_denied"]] == [REMOVE.arguments]
    assert "    ✗ default: bash(rm made)" in done.err
    assert ["Answer in Welsh." in seen.system for seen in model.requests[:2]] == [True, False]
    assert cli("task", "again", "-c", "--json").json["denied"]
    assert "Welsh" not in model.requests[-1].system
    for rule in "bash(git *", "Read,Edit", "":
        assert "malformed" in cli("task", "go", "--deny", rule, status=2).err
    assert "malformed" in cli("task", "go", "--allow", "bash(", "--background", status=2).err


def test_a_denial_can_fail_a_task_and_a_resume_tries_again(cli, model, project):
    configure("default", providers={"a": model.provider()})
    model.reply = script(TOUCH, "I could not.", TOUCH, "Made.")
    task = cli("task", "go", "--fail-on-denial", "--json", status=1).json
    assert (task["status"], task["error"]["kind"], task["output"]) == ("failed", "denied", "I could not.")
    assert cli("tasks", "resume", task["task_id"], "--allow", "bash(touch *)").out == "Made.\n"
    assert (project / "made").exists()


async def test_the_same_from_python_in_a_folder_of_its_own(model, tmp_path):
    configure("default", providers={"a": model.provider()})
    (other := tmp_path / "other" / ".veil").mkdir(parents=True)
    (other / "settings.json").write_text(json.dumps({"permissions": {"allow": ["bash"]}}))
    model.reply = script(TOUCH, REMOVE, "Half.")
    async with veil.open_runtime(trust=True) as runtime:
        task = await runtime.run(
            "go", cwd=other.parent, allow=["bash(touch *)"], instructions="In Welsh.", fail_on_denial=True
        )
        for wrong in {"cwd": "missing"}, {"deny": "bash"}, {"instructions": 1}:
            with pytest.raises(veil.UsageError):
                await runtime.run("go", **wrong)
    assert (task.status, len(task.denied)) == ("failed", 1)  # the trust was for another project
    assert (other.parent / "made").exists() and not Path("made").exists()
    assert "In Welsh." in model.requests[0].system


def test_bash_completes_commands_flags_and_modes(tmp_path):
    (tmp_path / "veil").write_text(f'#!/bin/sh\nexec {sys.executable} -m veil "$@"\n')
    (tmp_path / "veil").chmod(0o755)
    done = shell(
        f'PATH={tmp_path}:$PATH; eval "$(veil completion bash)"\n'
        'try() { COMP_WORDS=(veil "$@"); COMP_CWORD=$#; _veil_completion veil; echo "${COMPREPLY[@]}"; }\n'
        "try tas; try task --fail; try chat --permission-mode p; try mistyped --nothing"
    )
    assert (done.stdout, done.stderr) == ("task tasks\n--fail-on-denial\nplan\n\n", "")
