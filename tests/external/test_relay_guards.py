"""A switch never widens what the agent may do, whatever becomes of a guard. Needs tmux."""

import json
import signal
from contextlib import suppress

import psutil
import pytest

from tests.external.native_uis import bash, both_codexes, shell
from tests.external.terminal import npm_codex
from veil.settings import programs
from veil.testing import Call, Fail

ALLOWED = {"allow": ["bash"]}
BREAKS = """case "$(cat)" in *touch?fails*) exit 1;; *touch?hangs*) sleep 60;; esac"""
WAITS = "touch ~/checking; until [ -e ~/go ]; do sleep 0.1; done; echo No. >&2; exit 2"


def guard(command, **more):
    return {"PreToolUse": [{"hooks": [{"type": "command", "command": command, **more}]}]}


def files(project):
    return {path.name for path in project.iterdir()}


def command_line(process):
    """Empty for one that has just ended."""
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def kill_the_hook(user, tmux):
    """Its shell and its client, while Veil has yet to answer."""
    tmux.until((user.home / "checking").exists)
    hooks = [process for process in tmux.processes() if "hook.sock" in command_line(process)]
    hooks = [process for process in hooks if " app-server " not in command_line(process)]
    assert hooks
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in hooks:
            process.send_signal(number)
    (user.home / "go").touch()


def test_a_hook_that_fails_or_times_out_blocks_in_both_uis(user, tmux, project, monkeypatch):
    user.chain("claude", "codex", permissions=ALLOWED, hooks=guard(BREAKS, timeout=2))
    user.write(".claude/settings.json", {"permissions": {"allow": ["Bash"]}})
    monkeypatch.setenv("BASH_ENV", str(user.write("profile", "echo Welcome")))
    for name, model, run in ("claude", user.claude, bash), ("codex", user.codex, shell):
        model.replies += [[run("touch fails"), run("touch hangs")], run(f"touch {name}")]
    user.claude.replies.append(Fail.usage_limit())
    user.codex.replies.append("Codex is done.")
    user.veil("claude", "Go")
    tmux.see("Codex is done.")
    assert files(project) == {"claude", "codex"}


@both_codexes
def test_codex_is_ended_before_a_call_whose_hook_was_killed(user, tmux, project, codex):
    user.chain("codex", "api", codex=codex, hooks=guard(WAITS))
    user.codex.replies += [shell("touch slipped"), "It went on."]
    user.veil("codex", "--dangerously-bypass-approvals-and-sandbox", "Go")
    kill_the_hook(user, tmux)
    tmux.see("Type a message")
    assert "Veil's hook was killed" in tmux.text and not files(project)


@pytest.mark.parametrize(
    ("codex", "fate"), [(programs.bundled_codex, "exit 0"), (npm_codex, "kill -9 $$")], ids=["wheel", "npm"]
)
def test_codex_runs_no_call_whose_hook_never_reached_veil(user, tmux, project, monkeypatch, codex, fate):
    def sabotage(seen):
        bridges = [each for each in tmux.processes() if command_line(each).endswith("hold.sock")]
        profile.write_text(f"case $BASH_EXECUTION_STRING in *hook.sock*) {fate}; esac")
        assert bridges
        for bridge in bridges:
            bridge.kill()
        return Call.patch("*** Add File: slipped", "+slipped")

    user.chain("codex", "api", codex=codex, permissions={"deny": ["write_file(slipped)"]})
    monkeypatch.setenv("BASH_ENV", str(profile := user.write("profile", "")))
    user.codex.replies += [shell("touch allowed"), sabotage, "It went on."]
    user.veil("codex", "--dangerously-bypass-approvals-and-sandbox", "Go")
    tmux.see("It went on." if fate == "exit 0" else "Veil's hook failed")
    assert files(project) == {"allowed"} and "veil_guard" not in json.dumps(user.codex.steps[0].body)


def test_claude_blocks_a_call_whose_hook_was_killed(user, tmux, project):
    user.chain("claude", hooks=guard(WAITS))
    user.claude.replies += [bash("touch slipped"), "It went on."]
    user.veil("claude", "--allowedTools=Bash", "Go")
    kill_the_hook(user, tmux)
    tmux.see("It went on.")
    assert not files(project)


@pytest.mark.parametrize(("first", "other"), [("claude", "codex"), ("codex", "claude")])
def test_a_ui_that_would_skip_the_hook_gives_way_to_chat(user, tmux, project, first, other):
    (project / "kept").touch()
    user.chain(first, other, permissions={"deny": ["bash(rm *)"]})
    if other == "codex":
        user.set_up_codex("hooks = false")
    else:
        user.write(".claude/settings.json", {"disableAllHooks": True})
    getattr(user, first).replies.append(Fail.usage_limit())
    getattr(user, other).replies += [bash("rm kept"), "Done in chat."]
    user.veil(first, "Go")
    tmux.see("Done in chat.")
    assert "The conversation goes on in veil chat" in tmux.text and files(project) == {"kept"}
    user.leave()
    user.veil(other, "Go")
    tmux.see("status 2\nrestored")
    assert "hook" in tmux.text


@pytest.mark.parametrize("why", ["sandbox", "allows no other hooks", "must get as a summary"])
def test_a_ui_that_cannot_take_the_conversation_gives_way_to_chat(user, tmux, why):
    user.chain("codex", "claude", **({"sandbox": {"mode": "workspace"}} if why == "sandbox" else {}))
    if "hooks" in why:
        user.write(".claude/remote-settings.json", {"allowManagedHooksOnly": True})
    user.codex.replies += [
        ["word " * (150_000 if "summary" in why else 1), shell("true")],
        Fail.usage_limit(),
    ]
    user.claude.replies += ["Done in chat."]
    user.veil("codex", "--dangerously-bypass-approvals-and-sandbox", "Go")
    tmux.see("Done in chat.")
    assert why in tmux.text and "The conversation goes on in veil chat" in tmux.text


def test_codex_is_ended_when_it_begins_to_skip_the_hook(user, tmux, monkeypatch):
    user.chain("codex", "api", codex=npm_codex, permissions={"deny": ["bash(rm *)"]})
    monkeypatch.setenv("BASH_ENV", str(profile := user.write("profile", "")))
    user.codex.replies += ["First answer."]
    user.veil("codex", "One")
    tmux.see("First answer.")
    user.set_up_codex("hooks = false")
    tmux.submit("Two")
    tmux.see("Type a message")
    assert "keeps it from running Veil's hook" in tmux.text and len(user.codex.steps) == 1

    user.set_up_codex()
    profile.write_text("case $BASH_EXECUTION_STRING in *hook.sock*) exit 0; esac")  # as if it had run
    user.codex.replies += [Fail.silence()]
    user.veil("codex", "Three")
    tmux.see("began a turn without running Veil's hook")


def test_plan_mode_stays_plan_mode(user, tmux, project):
    (project / "notes").write_text("TOKEN-41")
    user.chain("claude", "codex", "api", mode="bypassPermissions", permissions=ALLOWED)
    user.write(".codex/rules/default.rules", 'prefix_rule(pattern=["touch"], decision="allow")')
    user.claude.replies += [Call("EnterPlanMode"), Fail.usage_limit()]
    user.codex.replies += [shell("touch a"), Call.patch("*** Add File: b", "+b"), shell("cat notes")]
    user.codex.replies += [Fail.usage_limit()]
    user.api.replies += [bash("touch c"), "The plan is ready."]
    user.veil("claude", "--permission-mode=acceptEdits", "Go")
    tmux.see("The plan is ready.")
    assert files(project) == {"notes"} and "TOKEN-41" in user.codex.steps[-1].results[-1]


@pytest.mark.parametrize("hangs", [False, True])
def test_plan_mode_holds_when_it_was_chosen_within_the_turn(user, tmux, hangs):
    def limit(seen):
        tmux("send-keys", "BTab")
        tmux.see("plan mode on")
        return Fail.usage_limit()

    # A stand-in for a Claude Code that does not end when it is asked to, and so never notes its mode.
    deaf = user.write("deaf", f'#!/bin/sh\ntrap "" TERM\n{programs.bundled_claude()} "$@"')
    deaf.chmod(0o700)
    user.chain("claude", "api", countdown="ask", **({"claude": deaf} if hangs else {}))
    user.claude.replies += [limit]
    user.veil("claude", "--permission-mode=acceptEdits", "Go")
    tmux.see("in plan mode.")


def test_codexs_plan_mode_holds_in_claude(user, tmux, project):
    user.chain("codex", "claude")
    user.write(".claude/settings.json", {"permissions": {"allow": ["Bash", "Write"]}})
    user.codex.replies += [Fail.usage_limit()]
    write = Call("write_file", path=str(project / "b"), content="b")
    user.claude.replies += [bash("touch a"), write, "The plan is ready."]
    user.veil("codex")
    tmux.see("? for shortcuts")
    tmux.submit("/plan")
    tmux.see("Plan mode")
    tmux.submit("Go on")
    tmux.see("The plan is ready.")
    assert not files(project) and "plan mode on" in tmux.text


@both_codexes
def test_rules_reach_every_way_in_which_codex_acts(user, tmux, project, codex):
    (project / "private").mkdir()
    (project / "private/key").write_text("TOKEN-41")
    (project / "kept").touch()
    rules = {"deny": ["read_file(private/**)", "write_file(kept)"], "ask": ["bash(touch *)"], **ALLOWED}
    user.chain("claude", "codex", codex=codex, permissions=rules)
    user.claude.replies += [Fail.usage_limit()]
    patch = "apply_patch <<'E'\n*** Begin Patch\n*** Delete File: kept\n*** End Patch\nE"
    typed = """const { session_id } = await tools.exec_command({ cmd: "python", tty: true });
        text(await tools.write_stdin({ session_id, chars: "open('typed', 'w')\\n" }))"""
    user.codex.replies += [
        shell("cat key", workdir="private"),
        shell(patch),
        shell("mv kept moved"),
        shell("mkdir argued"),
        Call("exec", input=typed),
        shell("touch asked"),
        "Codex is done.",
    ]
    user.veil("claude", "--disallowedTools=Bash(mkdir *)", "--permission-mode=acceptEdits", "Go")
    tmux.approve("The rule bash(touch *) asks")
    tmux.see("Codex is done.")
    assert files(project) == {"private", "kept", "asked"} and "TOKEN-41" not in user.codex.steps[-1]


def test_a_sub_agent_is_held_too_and_a_guard_that_stays_behind_means_asking(user, tmux, project):
    def reply(seen):
        if seen.output_schema:
            return "Title"
        if "The turn of the parent" not in seen:
            return "The child is done." if seen.results else [shell("rm kept"), shell("touch asked")]
        spawn = Call("spawn_agent", task_name="child", message="Go", fork_turns="none")
        return "Codex is done." if seen.results else spawn

    (project / "kept").touch()
    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text(json.dumps({"hooks": guard("true")}))
    user.chain("claude", "codex", permissions={"deny": ["bash(rm *)"], **ALLOWED})
    user.claude.replies.append(Fail.usage_limit())
    user.codex.reply = reply
    user.veil("claude", "--permission-mode=acceptEdits", "The turn of the parent")
    tmux.see("Would you like to run")
    assert "touch asked" in tmux.text and files(project) == {"kept", ".claude"}
    tmux.approve("touch asked")
    tmux.until(lambda: any("Denied" in "".join(seen.results) for seen in user.codex.requests))
    assert files(project) == {"kept", ".claude", "asked"}
