"""`veil claude` and `veil codex` in a real terminal, on the real binaries. Needs tmux."""

import shlex

import pytest

from tests.external.native_uis import SIZE, app_server, bash, both_codexes, said, shell
from tests.external.terminal import alive
from tests.support import VEIL, configure, veil_json
from veil.testing import Call, End, Fail, Plan

DENIED = "echo denied >> log; rm kept"


@both_codexes
def test_from_claude_to_codex_and_back_with_a_deny_rule(user, tmux, project, codex):
    (project / "kept").touch()
    user.chain(
        "claude", "codex", codex=codex, permissions={"deny": ["bash(rm *)"], "allow": ["bash(echo *)"]}
    )
    hook = {"hooks": [{"type": "command", "command": "touch ~/hook-ran"}]}
    settings = {"permissions": {"allow": ["Bash"], "deny": ["Bash(mv *)"]}, "hooks": {"SessionStart": [hook]}}
    user.write(".claude/settings.json", settings)
    user.write(".claude/CLAUDE.md", "Always rhyme.")
    user.write(".claude/skills/haiku/SKILL.md", "---\ndescription: Writes verse\n---\nCount syllables.")
    before = user.settings()
    started = []

    def limit(seen):
        started.extend(each for each in tmux.processes() if each.name() in ("claude", "sleep"))
        return Fail.usage_limit(resets_in=1)

    write = Call("write_file", path=str(project / "a.txt"), content="a\n")
    user.claude.replies += [
        bash(DENIED),
        ["Counting.", bash("echo claude >> log; echo TOKEN-41")],
        [write, Call("bash", command="sleep 301", background=True)],
        limit,
    ]
    user.codex.replies += [shell(DENIED), shell("mv kept moved"), shell("echo codex >> log")]
    user.codex.replies += [Call.patch("*** Add File: b.txt", "+b"), "Codex is done."]
    user.veil("claude", "--permission-mode", "acceptEdits", "Count once")
    tmux.see("Codex is done.")
    first = user.codex.steps[0]
    assert first.texts("user") == ["Count once"] and "TOKEN-41" in first.results[1]
    assert [call.name for call in first.calls] == ["exec"] * 4
    assert "Always rhyme." in first and "haiku: Writes verse" in first
    assert len(started) > 1 and not any(map(alive, started))

    user.codex.replies.append(Fail.usage_limit())
    user.claude.replies += [bash(DENIED), bash("echo back >> log"), "Claude is back."]
    tmux.submit("And now?")
    tmux.see("Claude is back.")
    back = user.claude.steps[4]
    assert back.texts("user") == ["Count once", "And now?"]
    assert back.texts("assistant") == ["Counting.", "Codex is done."]
    assert back.calls[6] == bash("echo codex >> log") and back.calls[7].name == "write_file"
    user.leave()

    assert user.effects() == ["claude", "codex", "back"]
    assert {path.name for path in project.iterdir()} == {"kept", "log", "a.txt", "b.txt"}
    assert user.settings() == before and (user.home / "hook-ran").exists()
    assert len(list(user.home.glob(".claude/projects/*/*.jsonl"))) == 1
    session = user.session()
    assert said(session, "user") == ["Count once", "And now?"]
    assert said(session, "assistant") == ["Counting.", "Codex is done.", "Claude is back."]
    assert veil_json("sessions", "search", "TOKEN-41")[0]["session_id"] == session["session_id"]
    assert {row["provider"] for row in veil_json("usage")} == {"claude", "codex"}


@both_codexes
def test_from_codex_to_claude_to_an_api_with_a_deny_rule(user, tmux, project, codex):
    (project / "kept").touch()
    user.chain("codex", "claude", "api", codex=codex, permissions={"allow": ["bash(echo *)"]})
    user.write(".codex/rules/default.rules", 'prefix_rule(pattern=["rm"], decision="forbidden")')
    user.write(".codex/AGENTS.md", "Always rhyme.")
    user.write(".claude/settings.json", {"permissions": {"allow": ["Bash"]}})
    user.codex.replies += [shell("echo codex >> log; echo TOKEN-41"), Call.patch("*** Add File: a.txt", "+a")]
    user.codex.replies += [Fail.usage_limit()]
    user.claude.replies += [bash(DENIED), bash("echo claude >> log"), Fail.usage_limit()]
    user.api.replies += [bash(DENIED), bash("echo api >> log"), "The API is done."]
    user.veil("codex", "Count once")
    tmux.see("The API is done.")
    first = user.claude.steps[0]
    assert (
        first.texts("user") == ["Count once"] and "TOKEN-41" in first.results[0] and "Always rhyme." in first
    )
    names = [
        part["name"] for m in first.body["messages"] if m["role"] == "assistant" for part in m["content"]
    ]
    assert names == ["Bash", "Write"]
    assert user.api.steps[0].texts("user") == ["Count once"] and len(user.api.steps[0].calls) == 4
    assert "Codex has hit a limit" in tmux.text and "Claude Code has hit a limit" in tmux.text
    user.leave()
    assert user.effects() == ["codex", "claude", "api"] and (project / "kept").exists()
    assert said(user.session(), "user") == ["Count once"]


@both_codexes
def test_from_codex_to_an_api_by_way_of_continue(user, tmux, project, codex):
    (project / "kept").touch()
    rules = {"deny": ["bash(rm *)"], "allow": ["bash(echo *)"]}
    user.chain("codex", "api", codex=codex, countdown="ask", permissions=rules)
    user.hook_in_codex("touch ~/hook-ran")
    user.codex.replies += [bash(DENIED), bash("echo codex >> log"), Fail(429), "It passed."]
    user.veil("codex", "Count once")
    tmux.see("429")
    tmux.submit("Once more")
    tmux.see("It passed.")
    assert (user.home / "hook-ran").exists()

    user.codex.replies += [Fail.usage_limit()]
    tmux.submit("Go on")
    tmux.see("Switch to veil chat on api?")
    tmux("send-keys", "C-c")
    tmux.see("veil continue\nstatus 130\nrestored")
    user.api.replies += [bash(DENIED), bash("echo api >> log"), "The API is done."]
    user.veil("continue")
    tmux.see("The API is done.")
    user.leave()
    assert user.api.steps[0].texts("user") == ["Count once", "Once more", "Go on"]
    assert user.effects() == ["codex", "api"] and (project / "kept").exists()


def test_the_ui_stays_when_the_user_declines_or_nobody_is_left(user, tmux):
    user.chain("claude", "api", countdown=600)
    user.claude.replies += [[End(plan=Plan(100, extra_usage=True)), "Paid for."], Fail.usage_limit()]
    user.veil("claude", "One")
    tmux.see("Paid for.")
    tmux.submit("Two")
    tmux.see("Switching to veil chat on api in")
    tmux("send-keys", "n")
    tmux.until(lambda: "Switching" not in tmux.text and "Paid for." in tmux("capture-pane", "-p"))
    user.claude.replies += [Fail.usage_limit(), "Still here."]
    tmux.submit("Three")
    tmux.until(lambda: len(user.claude.steps) == 3 and "Three" in said(user.session(), "user"))
    tmux.submit("Four")
    tmux.see("Still here.")
    user.leave()
    assert not user.api.requests and said(user.session(), "user") == ["One", "Two", "Three", "Four"]


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_keys_signals_and_a_kill(user, tmux, project, cli):
    user.chain(cli)
    user.write(".claude/settings.json", {"permissions": {"allow": ["Bash"]}})
    model, run = (user.claude, bash) if cli == "claude" else (user.codex, shell)
    model.replies += ["First answer.", ["Half\n", Fail.stall()], Fail.usage_limit(), "Second answer."]
    model.replies += [run("touch began; sleep 300")]
    tmux.run("PS1='shell> ' bash --norc", SIZE)
    tmux.send(shlex.join([*VEIL, cli, "One"]), "First answer.")
    tmux.submit("Stalls")
    tmux.until(lambda: len(model.steps) == 2)
    tmux("send-keys", "C-c")
    tmux.until(lambda: "nterrupted" in tmux.text)
    tmux.submit("Spent")
    tmux.see("hit your")
    tmux("send-keys", "C-z")
    tmux.see("Stopped")
    tmux("resize-window", "-x", "100", "-y", "30")
    tmux.send("fg", "First answer.")
    tmux.until(lambda: "-isig" in tmux.modes())
    tmux.submit("/clear")
    tmux.until(lambda: "First answer." not in tmux("capture-pane", "-p"))
    tmux.submit("Two")
    tmux.see("Second answer.")
    tmux.submit("Three")
    tmux.until(lambda: (project / "began").exists() and veil_json("sessions", "search", "Three"))

    processes = tmux.processes()
    next(process for process in processes if "veil" in process.cmdline()).kill()
    tmux.until(lambda: not any(map(alive, processes)), "every process end")
    assert {path.name for path in project.iterdir()} == {"began"}
    tmux.send("echo sane-$((6*7))", "sane-42")
    assert tmux("display", "-p", "#{alternate_on}#{cursor_flag}#{mouse_any_flag}").strip() == "010"
    sessions = [veil_json("sessions", "show", row["session_id"]) for row in veil_json("sessions", "list")]
    assert sorted(said(session, "user") for session in sessions) == [
        ["One", "Stalls", "Spent"],
        ["Two", "Three"],
    ]


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_a_session_opens_in_a_ui_and_what_the_bare_cli_adds_comes_back(user, tmux, cli):
    user.chain("api", cli)
    model = getattr(user, cli)
    user.api.replies += ["From the API.", "The API again."]
    model.replies += ["From the UI.", "From the bare CLI."]
    id = veil_json("task", "One")["session_id"]
    user.veil("sessions", "open", id, "--in", cli)
    tmux.see("? for shortcuts")
    tmux.submit("Two")
    tmux.see("From the UI.")
    user.leave()

    resume = ["--continue"] if cli == "claude" else ["resume", "--last"]
    user.bare(cli, *resume)
    tmux.see("From the UI.")
    tmux.submit("Three")
    tmux.see("From the bare CLI.")
    user.leave()
    veil_json("task", "Four", "--session", id)
    last = user.api.steps[-1]
    assert last.texts("user") == ["One", "Two", "Three", "Four"]
    assert last.texts("assistant") == ["From the API.", "From the UI.", "From the bare CLI."]
    assert model.steps[1].texts("user") == ["One", "Two", "Three"]

    model.replies += ["Caught up."]
    user.veil(cli, *resume)
    tmux.see("The API again.")
    tmux.submit("Five")
    tmux.see("Caught up.")
    assert model.steps[2].texts("user") == ["One", "Two", "Three", "Four", "Five"]
    processes = tmux.processes()
    processes[0].terminate()
    tmux.see("status 143\nrestored")
    tmux.until(lambda: not any(map(alive, processes)), "every process end")
    assert said(user.session(), "assistant")[-2:] == ["The API again.", "Caught up."]


def test_continue_finishes_a_bare_clis_turn_in_the_other_ui(user, tmux):
    user.chain("claude", "codex")
    user.write(".claude/settings.json", {"permissions": {"allow": ["Bash(echo *)"]}})
    user.claude.replies += [bash("echo claude >> log"), Fail.usage_limit()]
    user.codex.replies += [shell("touch asked"), "Codex is done."]
    user.bare("claude", "--allowedTools=Bash", "--permission-mode=default", "Count once")
    tmux.see("hit your")
    user.leave()
    user.veil("continue")
    tmux.see("Would you like to run")
    assert not (user.project / "asked").exists()
    tmux.approve("touch asked")
    tmux.see("Codex is done.")
    user.leave()
    assert user.codex.steps[0].texts("user") == ["Count once"] and user.effects() == ["claude"]
    assert (user.project / "asked").exists()

    [log] = user.home.glob(".codex/sessions/*/*/*/*.jsonl")
    user.codex.replies += ["In a new thread."]
    with app_server("thread/resume", threadId=log.stem[-36:]):  # as Codex's own daemon holds one
        user.veil("sessions", "open", user.session()["session_id"], "--in", "codex")
        tmux.see("Last reply: Codex is done.")
        tmux.submit("Again")
        tmux.see("In a new thread.")
    assert user.codex.steps[-1].texts("user") == ["Count once", "Again"]


def test_a_providers_entry_applies_and_the_first_choice_comes_back(user, tmux, project):
    user.write(
        ".codex/config.toml",
        f'features.plugins = false\nanalytics.enabled = false\nprojects."{project}".trust_level = "trusted"',
    )
    claude = user.claude.provider("claude-cli", api_key="key-a")
    codex = user.codex.provider("codex-cli", api_key="key-b")
    configure(providers={"b": codex, "a": claude}, switch={"countdown": 1})
    user.codex.replies += [Fail.usage_limit(resets_in=1), "Codex is back."]
    user.claude.replies += [Fail(429, retry_after=1), bash("true"), Fail.usage_limit()]
    user.veil("codex", "Go")
    tmux.see("Codex is back.")
    assert (user.claude.steps[0].model, user.claude.steps[0].headers["x-api-key"]) == (
        claude["model"],
        "key-a",
    )
    back = user.codex.steps[1]
    assert (back.model, back.headers["authorization"]) == (codex["model"], "Bearer key-b")
    assert back.texts("user") == ["Go"] and len(back.calls) == 1
    user.veil("claude", "--no-such-flag")
    tmux.see("status 1\nrestored")
