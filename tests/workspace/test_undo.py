"""Diff, undo, redo and rewind of real turns, from each front end."""

import sys
from pathlib import Path

import pytest

import veil
from tests.server.running import served
from tests.support import configure
from tests.workspace.support import COMMIT, bash, paths, repository, sh, tree
from veil.testing import ENGINES, Call


@pytest.mark.parametrize("engine", ENGINES)
def test_a_turn_is_shown_undone_and_redone_on_every_engine(chain, cli, engine):
    """Each way to change a file comes first in one turn, since only the first call takes the snapshot."""
    sh("git init; echo old | tee edited gone; git add .; git commit -m first; echo staged > s; git add s")
    native = Call("edit_file", path="edited", old_string="old", new_string="new")
    if engine == "codex-cli":
        native = Call.patch("*** Update File: edited", "@@", "-old", "+new")
    shell = bash("rm gone; chmod 700 edited; ln -s edited link")
    replies = [Call("read_file", path="edited"), native, "Edited.", shell, "Ran.", "Noted."]
    (model,) = chain(replies, engines=[engine])
    states, git = [tree()], repository()
    id = cli("task", "Edit it", "--json").json["session_id"]
    states.append(tree())
    assert "-old\n+new\n" in cli("sessions", "diff", id).out
    cli("task", "Tidy up", "--session", id)
    states.append(tree())
    assert paths(cli("sessions", "diff", id, "--json").json) == ["edited", "gone", "link"]
    for command, state in ("undo", 1), ("undo", 0), ("redo", 1), ("redo", 2), ("undo", 1):
        cli("sessions", command, id)
        assert tree() == states[state]
    assert repository() == git
    cli("task", "Go on", "--session", id)
    told = "\n".join(model.requests[-1].texts("user")).rpartition("The user undid")[2]
    assert "“Tidy up”" in told and "- gone: added" in told


@pytest.mark.parametrize("mode", ["always-on", "selectable"])
def test_a_cli_whose_tools_veil_never_sees_is_covered(cli, tmp_path, mode):
    program = tmp_path / "acme"
    program.write_text("#!/bin/sh\necho new > file; echo Done.")
    program.chmod(0o755)
    entry = {"type": "cli", "command": str(program), "native_tool_mode": mode, "output": "text"}
    configure(providers={"acme": entry | {"native_tools_off_args": ["--no-tools"]}})
    sh("echo old > file")
    cli("sessions", "undo", cli("task", "go", "--json").json["session_id"])
    assert Path("file").read_text() == "old\n"


def test_a_turn_that_only_reads_takes_no_snapshot(chain, cli, home):
    sh("git init; echo text > file")
    calls = [Call("read_file", path="file"), Call("grep", pattern="t"), bash("cat file | wc -l; git status")]
    chain(
        [calls, Call("write_file", path="denied", content=""), "Read."],
        permissions={"deny": ["write_file(denied)"]},
    )
    id = cli("task", "Look", "--json").json["session_id"]
    assert "no changes" in cli("sessions", "diff", id).err
    assert not (home / ".veil/snapshots").exists()
    assert "no changes to files to undo" in cli("sessions", "undo", id, status=2).err


def test_an_undo_names_a_conflict_and_what_it_cannot_take_back(chain, cli, tmp_path, home):
    sh("git init; echo .env > .gitignore; echo old | tee .env fought; git add .; git commit -m first")
    outside = Call("write_file", path=str(tmp_path / "outside"), content="x")
    chain([[outside, bash(f"echo agent | tee .env fought; {COMMIT}")], "Done."])
    id = cli("task", "go", "--json").json["session_id"]
    sh("echo user > fought")
    refused = cli("sessions", "undo", id, "--json", status=1).json["error"]
    assert refused["kind"] == "conflict" and "fought" in refused["message"]
    assert Path("fought").read_text() == "user\n"
    said = cli("sessions", "undo", id, "--force").err
    assert all(words in said for words in ("MB: .env", f"project: {tmp_path}/outside", "HEAD moved"))
    assert Path("fought").read_text() == "old\n"
    cli("sessions", "redo", id)
    assert Path("fought").read_text() == "user\n"
    cli("sessions", "delete", id)
    assert not list(home.glob(".veil/snapshots/*/objects"))


def test_a_sub_agents_changes_belong_to_the_turn_that_waits_for_it(chain, cli):
    chain([Call("task_spawn", prompt="Write it"), bash("echo child > file"), "Written.", "Done."])
    changes = cli("sessions", "undo", cli("task", "go", "--json").json["session_id"], "--json").json
    assert (paths(changes), changes["warnings"], tree()) == (["file"], [], {})


@pytest.mark.parametrize("where", ["no git", "home"])
def test_where_there_can_be_no_snapshots_the_turn_runs_and_says_so(chain, cli, where, monkeypatch, home):
    chain([Call("write_file", path="a", content="x"), Call("write_file", path="b", content="x"), "Done."])
    if where == "home":
        monkeypatch.chdir(home)
    else:
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    done = cli("task", "go", "--json")
    assert done.err.count("Undo is off.") == 1
    assert ("home folder" if where == "home" else "git cannot be started") in done.err
    assert Path("b").exists()
    refusal = cli("sessions", "undo", done.json["session_id"], status=2).err
    assert ("no changes" if where == "home" else "git is not installed") in refusal
    cli("sessions", "delete", done.json["session_id"])


def test_a_rewind_takes_the_conversation_the_files_or_both(chain, cli):
    chain(
        lambda seen: "Done." if seen.items[-1].kind == "result" else bash(f"touch {seen.prompt.split()[-1]}")
    )
    id = cli("task", "one", "--json").json["session_id"]
    for prompt in "two", "three", "four":
        cli("task", prompt, "--session", id)

    def state():
        messages = cli("sessions", "show", id, "--json").json["messages"]
        return sorted(tree()), sum(m["role"] == "user" and not m["automatic"] for m in messages)

    cli("sessions", "rewind", id)
    assert state() == (["four", "one", "three", "two"], 3)
    assert "only up to 4" in cli("sessions", "rewind", id, "--to", 6, "--files", status=2).err
    assert paths(cli("sessions", "rewind", id, "--files-only", "--json").json["changes"]) == ["four", "three"]
    assert state() == (["one", "two"], 3)
    cli("sessions", "rewind", id, "--to", 4, "--files")
    assert state() == (["one"], 1)
    cli("sessions", "redo", id)
    assert state() == (["one", "two"], 1)


async def test_the_api_and_python_share_a_sessions_undo(chain):
    chain([bash("echo one > file"), "Done.", bash("echo two > file; sleep 600")])
    async with served() as api, veil.open_runtime() as python:
        session = await api.new_session()
        task = await api.say(session, "go")
        id = task["session_id"]
        assert paths(await api.ok("GET", f"{session}/diff")) == ["file"]
        assert paths(await api.ok("GET", f"/tasks/{task['task_id']}/diff")) == ["file"]
        assert (await python.undo(id)).files[0].status == "deleted"
        await api.ok("POST", f"{session}/redo")
        assert "+one" in (await python.diff(id)).diff

        running = await api.ok("POST", f"{session}/messages", {"prompt": "more"})
        await api.until(f"{session}/diff", lambda changes: "+two" in changes["files"][0]["diff"])
        assert await api.refusal("POST", f"{session}/undo") == (409, "busy")
        await api.ok("POST", f"/tasks/{running['task_id']}/cancel")
        sh("echo user > file")
        with pytest.raises(veil.Conflict) as raised:
            await python.rewind(id, what="both")
        assert raised.value.paths == ("file",)
        assert await api.refusal("POST", f"{session}/undo") == (409, "conflict")
        rewound = await api.ok("POST", f"{session}/rewind", {"to": 0, "what": "both", "force": True})
        assert (paths(rewound["changes"]), tree(), await python.messages(id)) == (["file"], {}, [])
        await python.redo(id)
        assert Path("file").read_text() == "user\n"


def test_a_diff_keeps_to_the_agents_rules_and_steers_no_terminal(chain, cli):
    chain([bash(r"echo hunter2 > secret; printf '\033[2J' > shown"), "Done."])
    id = cli("task", "go", "--json").json["session_id"]
    chain([], permissions={"deny": ["read_file(secret)"]})
    diff = cli("sessions", "diff", id).out
    assert "A rule hides this file" in diff and "hunter2" not in diff and "+\\x1b[2J" in diff


def test_a_turn_that_changes_files_prunes_old_snapshots(chain, cli):
    chain([bash("touch old"), "Done.", bash("touch new"), "Done."])
    old = cli("task", "go", "--json").json["session_id"]
    sh("touch -t 202001010000 ~/.veil/snapshots/pruned ~/.veil/snapshots/*/sessions/*")
    new = cli("task", "go", "--json").json["session_id"]
    assert [paths(cli("sessions", "diff", id, "--json").json) for id in (old, new)] == [[], ["new"]]


def test_a_damaged_cache_is_rebuilt_and_a_damaged_log_is_named(chain, cli, home):
    chain([bash("touch old"), "Done.", bash("touch new"), "Done."])
    cli("task", "go")
    next(home.glob(".veil/snapshots/*/folders/*/memory.json")).write_text('{"usual": null}')
    id = cli("task", "go", "--json").json["session_id"]
    assert paths(cli("sessions", "diff", id, "--json").json) == ["new"]
    for text in "", "[]", "{}", "[" * 5000:
        next(home.glob(f".veil/snapshots/*/sessions/{id}/*.json")).write_text(text)
        assert "is damaged. Delete it." in cli("sessions", "undo", id, status=2).err


def test_a_bug_in_recording_the_changes_does_not_cost_the_answer(chain, cli, monkeypatch):
    chain([bash("touch file"), "Done."])
    monkeypatch.setattr("veil.runtime.workspace.undo.UndoLog.end", None)
    done = cli("task", "go")
    assert done.out == "Done.\n" and "could not be recorded. A bug in Veil" in done.err


def test_an_undo_says_that_the_sessions_folder_has_moved(chain, cli, project, monkeypatch):
    chain([bash("echo new > made"), "Done."])
    id = cli("task", "go", "--json").json["session_id"]
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    assert f"folder {project} is not here" in cli("sessions", "undo", id, status=2).err
    assert f"folder {project} is not here" in cli("sessions", "diff", id).err
