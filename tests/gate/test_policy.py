"""Modes, and rules on files, the web and other tools."""

import re
import subprocess
import sys

import pytest

from veil.core.errors import SettingsError, ToolError
from veil.core.tools import ToolSpec
from veil.settings.sections import Web
from veil.tools.builtin import TOOLS
from veil.tools.web import web_tools

SPECS = {tool.spec.name: tool.spec for tool in (*TOOLS, *web_tools(Web()))}


def action(policy, name, subject="", **more):
    spec = SPECS.get(name) or ToolSpec(name, "", {}, "unknown")
    return policy.judge(spec, {spec.subject: subject, **more}).action


def matching(policy, name, wanted, subjects):
    return [subject for subject in subjects if action(policy, name, subject) == wanted]


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [
        ("default", "allow ask ask ask ask ask allow ask"),
        ("acceptEdits", "allow ask allow ask ask ask allow ask"),
        ("bypassPermissions", "allow allow allow allow allow allow allow allow"),
        ("plan", "allow ask deny deny deny ask allow deny"),
    ],
)
def test_modes(policy, mode, wanted):
    calls = [
        ("read_file", "a"),
        ("read_file", "../project2/a"),
        ("edit_file", "a"),
        ("write_file", "../a"),
        ("bash", "ls"),
        ("web_fetch", "https://example.com"),
        ("todo_write",),
        ("mcp__docs__find",),
    ]
    assert " ".join(action(policy(mode), *call) for call in calls) == wanted
    every = [call[0] for call in calls]
    assert {action(policy(mode, allow=every, deny=every), *call) for call in calls} == {"deny"}
    assert "allow" not in {action(policy(mode, allow=every, ask=every), *call) for call in calls}


@pytest.mark.parametrize(
    ("rule", "denied", "free"),
    [
        (
            "read_file(.env)",
            [".env", "a/.env", "a/../.env", "../.env", "a\n/.env"],
            [".env.example", "x.env"],
        ),
        ("Read(./.env)", [".env", "./.env"], ["a/.env"]),
        (" READ_FILE ( .env* ) ", [".env", "a/.env.local"], ["env"]),
        ("read(secrets/**)", ["secrets", "secrets/a/b"], ["secrets2/a", "a/secrets/b"]),
        ("Read(secrets/)", ["secrets/a", "a/secrets/b"], ["secrets2"]),
        ("Read(**/*.pem)", ["a.pem", "a/b/c.pem"], ["a.pem.txt"]),
        ("Read(src/*.key)", ["src/a.key"], ["src/a/b.key", "a.key"]),
        ("Read(~/.ssh/**)", ["~/.ssh/id", "../home/.ssh/id"], [".ssh/id"]),
        ("Read(//etc/**)", ["/etc/hosts", "//etc/hosts"], ["etc/hosts"]),
        ("Read(/etc/**)", ["/etc/hosts", "etc/hosts"], ["a/etc/hosts"]),
        ("Read(project)", ["project/a"], ["a", "."]),
        ("Read(my notes/#1.txt)", ["my notes/#1.txt"], ["my"]),
        ("Read(app/[id]/key)", ["app/[id]/key"], ["app/x/key"]),
    ],
)
def test_path_patterns(policy, rule, denied, free):
    made = policy("bypassPermissions", deny=[rule])
    for tool in ("read_file", "grep", "list_dir", "edit_file"):
        assert matching(made, tool, "deny", denied + free) == denied


def test_links_lead_neither_around_a_rule_nor_out_of_the_project(policy, project, tmp_path):
    (tmp_path / "outside/deep").mkdir(parents=True)
    (project / "out").symlink_to(tmp_path / "outside/deep")
    (project / "alias").symlink_to("secret")
    (project / ".env").symlink_to("real.txt")
    (project / "loop").symlink_to("loop")
    (tmp_path / "outside/in").symlink_to(project / "a")
    made = policy(
        "acceptEdits", deny=["read_file(secret)", "read_file(.env)"], allow=["Edit(./**)", "Read(*.txt)"]
    )
    for tool in ("read_file", "write_file"):
        paths = ["alias", ".env", "real.txt", "out/a.txt", "out/../a", "loop/../out/a"]
        assert [action(made, tool, path) for path in paths] == ["deny"] * 3 + ["ask"] * 3
    assert action(made, "delete_file", "../outside/in") == "ask"
    assert action(made, "glob", ".", pattern="../*") == action(made, "glob", ".", pattern="/etc/*") == "ask"
    assert action(made, "glob", ".", pattern="src/**/*.py") == "allow"


@pytest.mark.parametrize("name", ["write_file", "edit_file", "delete_file", "Edit", "Write", "MultiEdit"])
def test_the_tools_that_change_files_share_their_rules(policy, name):
    made = policy(allow=[f"{name}(/src/**)"], deny=[f"{name}(*.lock)"])
    for tool in ("write_file", "edit_file", "delete_file"):
        assert [action(made, tool, path) for path in ("src/a", "src/a.lock", "b")] == ["allow", "deny", "ask"]
    assert action(made, "read_file", "a.lock") == "allow"


def test_an_agent_cannot_change_what_controls_it_unasked(policy, project):
    (project / "dotfiles").mkdir()
    (project / ".veil").symlink_to("dotfiles")
    hooks = {
        "Stop": ['"$CLAUDE_PROJECT_DIR"/bin/check >> log.txt', "python3 tools/lint.py; grep -q done todo.txt"]
    }
    made = policy("bypassPermissions", allow=["write_file"], hooks=hooks)
    guarded = [
        ".veil/settings.json",
        "dotfiles/settings.local.json",
        ".veil/agents/a/agent.json",
        "sub/.veil/settings.json",
        ".veil/memory/../settings.json",
        "~/.veil/settings.json",
        ".git/hooks/pre-commit",
        ".git/config",
        "bin/check",
        "tools/lint.py",
    ]
    free = [".veil/memory/MEMORY.md", "log.txt", "todo.txt", ".gitignore", ".veiled", "tools/other.py"]
    assert matching(made, "write_file", "ask", guarded + free) == guarded
    assert not made.judge(SPECS["write_file"], {"path": guarded[0]}).grants
    logins = ["~/.claude/.credentials.json", "~/.codex/auth.json"]
    assert matching(made, "read_file", "deny", logins + guarded) == logins


def test_web_rules(policy):
    allowed = [
        "https://example.com",
        "http://EXAMPLE.com.:8080/a",
        "https://a.docs.test",
        "https://git.test/me/x",
    ]
    others = [
        "https://a.example.com",
        "https://example.com.other.test",
        "https://example.com@other.test",
        "https://other.test/example.com",
        "https://git.test/mean",
        "https://git.test/me/%2e%2e/you",
    ]
    made = policy(
        allow=["WebFetch(domain:example.com)", "web_fetch(*.docs.test)", "web_fetch(https://git.test/me/*)"]
    )
    assert matching(made, "web_fetch", "allow", allowed + others) == allowed

    denied = ["https://a.example.com/", "https://xn--bcher-kva.test", "http://127.0.0.1:81/a"]
    rules = ["web_fetch(example.com)", "web_fetch(bücher.test)", "web_fetch(127.0.0.1:81)"]
    made = policy("bypassPermissions", deny=rules)
    assert (
        matching(made, "web_fetch", "deny", [*denied, "https://myexample.com", "http://127.0.0.1"]) == denied
    )
    for url in ("https://example.com\\@other.test", "https://", "https://exa%6dple.com"):
        with pytest.raises(ToolError, match="no valid host"):
            action(made, "web_fetch", url)


def test_rules_on_other_tools(policy):
    made = policy(allow=["mcp__Docs__*", "mcp__git", "my_tool"], deny=["mcp__docs__drop*"])
    names = [
        "mcp__docs__find",
        "mcp__git__log",
        "my_tool",
        "mcp__docs__drop_all",
        "mcp__github__log",
        "my_tool2",
    ]
    assert [action(made, name) for name in names] == ["allow"] * 3 + ["deny", "ask", "ask"]


@pytest.mark.parametrize(
    "rule",
    ["bash( )", "bsh(rm *)", "Bash(a), Bash(b)", "mcp__a__b(x)", "web_fetch(/)"],
)
def test_a_malformed_rule_is_named(policy, rule):
    with pytest.raises(SettingsError, match=re.escape(repr(rule))):
        policy(deny=[rule])


def test_confinement(policy, project, home):
    for name in ("a/.env", "keys/one", "poetry.lock", "check.sh", ".git/hooks/x"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    settings = {
        "sandbox": {"mode": "workspace", "writable": ["~/cache"]},
        "deny": ["read_file(.env)", "Read(keys/**)", "Read(missing)", "Edit(*.lock)"],
        "hooks": {"Stop": ["./check.sh", "./missing.sh"]},
    }
    box = policy(**settings).confinement()
    assert (box.writable, box.network) == ((project, home / "cache"), False)
    assert box.masked == (project / "a/.env", project / "keys")
    assert set(box.protected) == {
        project / name for name in (".veil", ".git/hooks", "check.sh", "poetry.lock")
    }
    assert policy("plan", **settings).confinement().writable == ()
    assert policy(sandbox={"mode": "read-only"}).confinement().writable == ()
    assert policy().confinement() is None


def test_the_shell_parser_waits_until_it_is_needed():
    code = "import sys, veil.gate.pipeline; print({'tree_sitter', 'pathspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
