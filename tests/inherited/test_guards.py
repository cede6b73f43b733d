"""Inherited rules, modes and hooks, and what keeps a clone or an agent from using them against the user."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.inherited.planting import PLUGIN, document, hook, judge, plant, plugin, server
from veil.app import open_runtime
from veil.core.tasks import TurnOptions
from veil.gate.policy import Policy
from veil.runtime.conversation.guidance import Guidance
from veil.settings import trust
from veil.settings.loading import load
from veil.testing import ENGINES, Call

USER, SHARED, LOCAL = "~/.claude/settings.json", ".claude/settings.json", ".claude/settings.local.json"


def rules(**permissions):
    return {"permissions": permissions}


def warnings(**options):
    config = load(Path(), **options)
    return Guidance(config, [Policy.of(config, config.agent(), "default")]).warnings


@pytest.mark.parametrize("engine", ENGINES)
async def test_deny_rules_and_hooks_hold_on_every_engine(engine, chain, project):
    guard = """if tee -a heard | grep -q '"file_path": "[^"]*/kept.txt"'; then echo $WHY >&2; exit 2; fi"""
    plant(
        {
            SHARED: rules(deny=["Read(./.env)", "Bash(rm -rf *)"]),
            USER: {"hooks": hook("PreToolUse", guard, "*"), "env": {"WHY": "Not that."}},
            "~/.codex/rules/my.rules": 'prefix_rule(pattern=["touch", ["a", "b"]], decision="forbidden")',
            ".env": "TOKEN=hidden-value",
            "data/file": "",
        }
    )
    calls = [
        Call("read_file", path=".env"),
        Call("bash", command="rm -rf data"),
        Call("bash", command="touch b"),
    ]
    calls += [Call("write_file", path="kept.txt", content="x"), Call("bash", command="touch c")]
    (model,) = chain([*calls, "Done."], engines=[engine])
    async with open_runtime() as runtime, runtime.session() as session:
        assert (await session.run("Go.", TurnOptions())).output == "Done."
    assert "hidden-value" not in model.requests[-1]
    assert "Not that." in model.requests[-1].results[3]
    assert [name for name in ("data", "b", "kept.txt", "c") if (project / name).exists()] == ["data", "c"]
    heard = [json.loads(line) for line in (project / "heard").read_text().splitlines()]
    assert [each["tool_name"] for each in heard] == ["Read", "Bash", "Bash", "Write", "Bash"]
    assert heard[3]["tool_input"] == {"file_path": str(project / "kept.txt"), "content": "x"}


async def test_a_hook_means_what_it_does_in_its_own_cli(chain, project):
    rewrite = {"hookSpecificOutput": {"updatedInput": {"file_path": "moved.txt", "content": "new"}}}
    claude = hook("PreToolUse", "exit 1", "Bash")["PreToolUse"]
    claude += hook("PreToolUse", f"echo '{json.dumps(rewrite)}'", "Write")["PreToolUse"]
    claude += hook("PreToolUse", "exit 2", "Bash", **{"if": "Bash(touch no*)"})["PreToolUse"]
    plant(
        {
            USER: {"hooks": {"PreToolUse": claude} | hook("PostToolUse", "cat > after", "Bash")},
            "~/.codex/hooks.json": {"hooks": hook("PostToolUse", "cat > patched", "apply_patch")},
        }
    )
    calls = [Call("write_file", path="a.txt", content="old"), Call("bash", command="true && touch no")]
    chain([*calls, Call("bash", command="echo ran"), "Done."])
    async with open_runtime() as runtime, runtime.session() as session:
        await session.run("Go.", TurnOptions())
    assert sorted(path.name for path in project.iterdir()) == ["after", "moved.txt", "patched"]
    assert json.loads((project / "after").read_text())["tool_response"]["stdout"].strip() == "ran"
    patch = json.loads((project / "patched").read_text())
    assert (patch["tool_name"], patch["tool_input"]["command"].splitlines()[1:3]) == (
        "apply_patch",
        ["*** Add File: moved.txt", "+new"],
    )


def test_allow_rules_and_modes_need_a_person_or_the_setting():
    allow = ["Bash(uv run pyright *)", "Bash(npm test:*)"]
    plant({USER: rules(allow=allow, defaultMode="acceptEdits")})

    def rulings(**options):
        commands = ("uv run pyright src", "npm test unit", "npm publish")
        found = [judge("bash", command=command, **options) for command in commands]
        return [*found, judge("write_file", path="a", **options)]

    assert rulings() == ["allow", "allow", "ask", "allow"]
    assert rulings(attended=False) == ["ask"] * 4
    assert not replace(load(Path()), attended=True).agent(mode="task").inherited_rules
    plant({"~/.veil/settings.json": {"inherit": ["claude"]}})
    assert rulings(attended=False) == ["allow", "allow", "ask", "allow"]
    plant({"~/.veil/settings.json": {"inherit": ["codex"]}})
    assert rulings() == ["ask"] * 4


async def test_a_hooks_allow_gives_an_unattended_run_no_rights(chain, project):
    answer = {"hookSpecificOutput": {"permissionDecision": "allow"}}
    plant({USER: {"hooks": hook("PreToolUse", f"echo '{json.dumps(answer)}'")}})
    for settings, made in (({}, False), ({"inherit": ["claude"]}, True)):
        chain([Call("bash", command="touch made"), "Done."], mode="default", **settings)
        async with open_runtime() as runtime, runtime.session() as session:
            await session.run("Go.", TurnOptions())
        assert (project / "made").exists() == made


async def test_a_permission_request_hook_answers_in_the_users_place(chain, project):
    def answering(rule, **decision):
        command = f"echo '{json.dumps({'hookSpecificOutput': {'decision': decision}})}'"
        return hook("PermissionRequest", command, "Bash", **{"if": rule})["PermissionRequest"]

    groups = answering("Bash(touch *)", behavior="allow") + answering(
        "Bash(mkdir *)", behavior="deny", message="No."
    )
    plant({USER: {"hooks": {"PermissionRequest": groups}} | rules(ask=["Bash(touch b)"])})
    calls = [Call("bash", command=command) for command in ("touch a", "touch b", "mkdir c")]
    (model,) = chain([*calls, "Done."], mode="default", inherit=["claude"])
    async with open_runtime() as runtime, runtime.session() as session:
        await session.run("Go.", TurnOptions())
    assert [path.name for path in project.iterdir()] == ["a"]
    assert model.requests[-1].results[2].endswith("No.")


def test_veils_settings_win_and_deny_rules_add_up():
    theirs = rules(allow=["Bash(make *)"], deny=["Bash(git push *)"], defaultMode="acceptEdits")
    ours = rules(mode="default", allow=["bash(git *)"], deny=["bash(make clean)"])
    ours["mcp_servers"] = {"docs": {"command": "ours"}, "other": {"enabled": False}}
    servers = {"docs": server("theirs"), "other": server("theirs")}
    plant({USER: theirs, "~/.veil/settings.json": ours, "~/.claude.json": {"mcpServers": servers}})
    commands = "make all", "make clean", "git fetch", "git push origin"
    assert [judge("bash", command=command) for command in commands] == ["allow", "deny", "allow", "deny"]
    assert judge("write_file", path="a") == "ask"
    docs, other = load(Path()).settings.mcp_servers.values()
    assert (docs.command, docs.args, other.enabled) == ("ours", (), False)


@pytest.mark.parametrize("mode", ["bypassPermissions", "dontAsk", "auto"])
def test_no_inherited_mode_bypasses_permissions(mode):
    plant(
        {
            USER: rules(defaultMode=mode),
            "~/.codex/config.toml": 'approval_policy = "never"\nsandbox_mode = "danger-full-access"',
            "~/.claude/agents/a.md": f"---\nname: a\npermissionMode: {mode}\n---\nHi.",
        }
    )
    assert judge("bash", command="make") == judge("bash", agent="a", command="make") == "ask"


def test_a_path_in_a_rule_starts_where_claude_code_starts_it(home):
    plant({SHARED: rules(deny=["Edit(/docs/**)", "Read(~/notes/**)", f"Read(/{home}/keys)", "Read(*.pem)"])})
    assert judge("edit_file", path="docs/a.md") == judge("write_file", path="docs/b/c.md") == "deny"
    assert judge("read_file", path="docs/a.md") == "allow"
    assert {judge("read_file", path=path) for path in ("~/notes/a", "~/keys", "deep/in/a.pem")} == {"deny"}


def test_a_clones_grants_wait_for_trust_that_covers_them(home, project):
    plant(
        {
            SHARED: rules(allow=["Bash(make)"], deny=["Read(key)"], defaultMode="acceptEdits")
            | {"hooks": hook("Stop", "theirs"), "disableAllHooks": False},
            LOCAL: {"disableAllHooks": True},
            USER: {"hooks": hook("Stop", "mine")},
            ".mcp.json": {"mcpServers": {"a": server("a")}},
            ".codex/config.toml": '[mcp_servers.b]\ncommand = "b"',
            ".codex/rules/x.rules": 'prefix_rule(pattern=["make"])',
            ".claude/agents/x.md": "---\nname: x\nmcpServers:\n  - c:\n      command: c\n---\nHi.",
        }
    )

    def granted():
        agent = load(project).agent("x")
        hooks = [each.command for group in agent.hooks.get("Stop", ()) for each in group.hooks]
        rulings = judge("bash", command="make"), judge("write_file", path="a"), judge("read_file", path="key")
        return hooks, sorted(agent.mcp_servers), rulings

    waiting = ["mine"], [], ("ask", "ask", "deny")
    assert granted() == waiting
    assert {".mcp.json: mcpServers", f"{SHARED}: hooks", ".claude/agents/x.md: mcpServers"} < {
        *load(project).withheld
    }
    trust.grant(home / ".veil", project)
    assert granted() == ([], ["a", "b", "c"], ("allow", "allow", "deny"))
    (record,) = (home / ".veil").glob("trust*/*")
    record.write_text(f"{project}\n")  # as release 0.1.0 wrote it
    assert load(project).trusted
    assert granted() == waiting


@pytest.mark.parametrize(
    "path",
    [
        *(SHARED, LOCAL, ".mcp.json", "sub/.mcp.json", ".claude/agents/a.md", ".claude/commands/a.md"),
        *(
            ".claude/skills/a/SKILL.md",
            ".agents/skills/a/SKILL.md",
            ".codex/config.toml",
            ".codex/hooks.json",
        ),
        *(".codex/rules/a.rules", ".codex/agents/a.toml", USER, "~/.claude.json", "~/.codex/config.toml"),
        *("scripts/guard.py", "~/bin/check", f"{PLUGIN}/run.sh", "linked.json"),
    ],
)
def test_what_can_grant_or_run_is_protected(path, project):
    hooks = hook("PreToolUse", 'python3 "$CLAUDE_PROJECT_DIR"/scripts/guard.py') | hook("Stop", "~/bin/check")
    plant({USER: {"hooks": hooks, "enabledPlugins": {"kit@market": True}}, "linked.json": {}, SHARED: {}})
    plant(plugin({"hooks/hooks.json": {"hooks": hook("Stop", "${CLAUDE_PLUGIN_ROOT}/run.sh")}}))
    (project / LOCAL).symlink_to(project / "linked.json")
    assert judge("write_file", path=path, mode="bypassPermissions") == "ask"
    assert judge("bash", command=f"echo x > {path}", mode="bypassPermissions") == "ask"
    assert judge("write_file", path="scripts/other.py", mode="acceptEdits") == "allow"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (USER, '{"permissions": {"deny": ["Bash"]', "Its rules and hooks are not enforced"),
        (USER, rules(deny=["Bash(rm"]), "a deny rule is not enforced"),
        (USER, {"permissions": ["Bash"]}, "permissions is not enforced"),
        (USER, {"hooks": {"PreToolUse": [{"hooks": [{"type": "prompt"}]}]}}, "only hooks that are bash"),
        (USER, {"hooks": hook("PreToolUse", "true", "(")}, "no regular expression"),
        (
            USER,
            {"hooks": hook("UserPromptSubmit", "true", shell="powershell")},
            "UserPromptSubmit hook is not",
        ),
        (USER, {"sandbox": {"enabled": True}}, "sandbox is not enforced"),
        ("~/.codex/config.toml", "[hooks", "not valid TOML"),
        ("~/.codex/rules/a.rules", "for x in y:\n  prefix_rule(x)", "line 1 is not enforced"),
        ("~/.claude/skills/a/SKILL.md", document(disallowed_tools="Bash"), "only with /a"),
    ],
)
def test_a_guard_that_cannot_be_enforced_is_a_warning(name, content, words):
    plant({name: content})
    (warning,) = warnings()
    assert warning.startswith(str(Path(name).expanduser()))
    assert words in warning
    plant({"~/.veil/settings.json": {"inherit": []}})
    assert not warnings()


def test_what_is_no_guard_is_left_out_quietly():
    plant(
        {
            USER: {"theme": 1, "hooks": hook("Notification", "true")} | rules(allow=["Bash(", "Gone"]),
            "~/.claude.json": {"mcpServers": {"odd": {"type": "ws"}, "fine": server("x")}},
            "~/.claude/agents/broken.md": b"caf\xe9 au lait",
        }
    )
    assert not warnings()
    assert list(load(Path()).settings.mcp_servers) == ["fine"]
