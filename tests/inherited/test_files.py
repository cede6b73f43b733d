"""Instructions, agents and servers from the CLIs' files, and doctor's account of them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from tests.cli.conftest import cli, model  # noqa: F401
from tests.inherited.planting import document, hook, plant, server
from veil.cli import inventory
from veil.core.messages import Message, Notice, Summary, ToolResult
from veil.core.trimming import Trim
from veil.gate.policy import Policy
from veil.runtime.conversation import prompt
from veil.runtime.conversation.guidance import Guidance
from veil.settings.loading import load

KEY = "dummy-key-of-a-provider"


def system_prompt(**options):
    config = load(Path(), **options)
    return prompt.assemble(config, config.agent(), memory=prompt.read_memory(config, config.agent()))


def test_each_text_comes_once(project):
    plant({"AGENTS.md": "SAME @a.md", "a.md": "FIRST @b.md", "b.md": "SECOND @a.md @AGENTS.md"})
    plant({"~/.codex/AGENTS.md": "COPIED", "~/.claude/CLAUDE.md": "COPIED\r\n"})
    (project / "CLAUDE.md").symlink_to("AGENTS.md")
    assert [system_prompt().count(mark) for mark in ("SAME", "FIRST", "SECOND", "COPIED")] == [1] * 4


def test_inherit_switches_it_off():
    plant({"AGENTS.md": "STANDARD", "CLAUDE.md": "THEIRS", "~/.codex/AGENTS.md": "THEIRS"})
    plant({"~/.claude/skills/a/SKILL.md": "THEIRS", ".claude/agents/a.md": document(description="THEIRS")})
    plant({"~/.veil/settings.json": {"inherit": []}})
    assert "STANDARD" in system_prompt()
    assert "THEIRS" not in system_prompt()


WAYS_IN = [
    "AGENTS.md",
    "CLAUDE.md",
    ".claude/rules/a.md",
    ".claude/skills/a/SKILL.md",
    ".claude/commands/a.md",
]
WAYS_IN += [".veil/memory/MEMORY.md", "import"]


@pytest.mark.parametrize("way", WAYS_IN)
def test_rules_and_redaction_apply_to_all_that_enters_a_prompt(way, project, monkeypatch):
    def lead_to(target):
        if way == "import":
            plant({"CLAUDE.md": f"@{target}"})
        else:
            (project / way).parent.mkdir(parents=True, exist_ok=True)
            (project / way).unlink(missing_ok=True)
            (project / way).symlink_to(target)

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    plant({".env": f"PRIVATE={KEY}", "~/.codex/auth.json": "LOGIN", "~/diary": "DIARY"})
    lead_to(project / ".env")
    assert "PRIVATE" not in system_prompt()
    assert "PRIVATE=[redacted]" in system_prompt(trust=True)
    plant({".claude/settings.json": {"permissions": {"deny": ["Read(./.env)"]}}})
    assert "PRIVATE" not in system_prompt(trust=True)
    lead_to(Path.home() / ".codex/auth.json")
    assert "LOGIN" not in system_prompt(trust=True)
    lead_to(Path.home() / "diary")
    assert "DIARY" not in system_prompt()


async def test_nested_instructions_come_once_and_again_after_a_summary():
    plant({"a/CLAUDE.md": "OUTER", "a/b/AGENTS.md": "INNER", "a/b/c.txt": "", "hid/CLAUDE.md": "HIDDEN"})
    plant({".claude/settings.json": {"permissions": {"deny": ["Read(hid/CLAUDE.md)"]}}})
    config, messages, warnings = load(Path()), [], []

    def new_turn():
        return Guidance(
            config, [Policy.of(config, config.agent(), "default")], lambda: messages, warnings.append
        )

    guidance = new_turn()
    assert await guidance.arrivals("bash", {"command": "ls . ~ /; echo nothing"}) == []
    assert await guidance.arrivals("list_dir", {"path": "hid"}) == []
    assert "hid/CLAUDE.md" in warnings[0]
    sections = await guidance.arrivals("bash", {"command": "sed -n 1p 'a/b/c.txt'|cat"})
    assert [section.split()[-1] for section in sections] == ["OUTER", "INNER"]
    assert await guidance.arrivals("read_file", {"path": "a/b/c.txt"}) == []
    messages.append(Message("tool", (ToolResult("1", "\n".join(sections)),), seq=1))
    guidance = new_turn()
    assert await guidance.arrivals("write_file", {"path": "a/b/new.txt"}) == []
    messages.append(Message("note", (Summary("Worked in a.", through=1),), seq=2))
    assert await guidance.arrivals("read_file", {"path": "a/b/c.txt"}) == sections
    messages.append(Message("tool", (ToolResult("2", "\n".join(sections)),), seq=3))
    messages.append(Message("note", (Notice("compaction", ""),), "a", None, Trim(cleared=3).stored(), seq=4))
    assert await guidance.arrivals("read_file", {"path": "a/b/c.txt"}) == sections


@pytest.mark.parametrize("folder", [".claude/agents", "~/.claude/agents/team", ".veil/agents"])
@pytest.mark.parametrize(
    "tools", ["Read, Grep, Glob", "[Read, Grep, Glob]", "\n  - Read\n  - Grep\n  - Glob"]
)
def test_an_agent_has_its_tools_and_its_model(folder, tools):
    providers = {"sub": {"type": "claude-cli"}, "other": {"type": "codex-cli"}}
    text = document("Review.", name="critic", description="Use when: asked", tools=tools, model="haiku")
    plant({f"{folder}/critic.md": text, "~/.veil/settings.json": {"providers": providers}})
    agent = load(Path()).agent("critic")
    assert agent.tools == ("read_file", "grep", "glob")
    assert (agent.description, agent.prompt) == ("Use when: asked", "Review.")
    assert (agent.model, agent.models) == (None, {"sub": "haiku"})


def test_an_agent_of_codex():
    role = 'model = "gpt-5.5"\nmodel_reasoning_effort = "high"\nsandbox_mode = "read-only"\n'
    plant(
        {
            "~/.veil/settings.json": {"providers": {"sub": {"type": "codex-cli"}}},
            ".codex/config.toml": '[agents.critic]\ndescription = "Reviews."\nconfig_file = "agents/x.toml"',
            ".codex/agents/x.toml": role + 'developer_instructions = "Review."',
        }
    )
    config = load(Path())
    agent = config.agent("critic")
    assert config.agent_names() == ["default", "critic"]
    assert (agent.description, agent.prompt, agent.models) == ("Reviews.", "Review.", {"sub": "gpt-5.5"})
    assert (agent.effort, agent.permission_mode) == ("high", "plan")


def test_servers_and_their_keys(project, monkeypatch):
    monkeypatch.setenv("DOCS_TOKEN", "dummy-of-docs")
    here = {
        "mcpServers": {"near": {"type": "sse", "url": "http://127.0.0.1:1/"}},
        "disabledMcpServers": ["off"],
    }
    state = {
        "oauthAccount": {"emailAddress": "ACCOUNT"},
        "mcpServers": {"off": {"command": "x", "env": {"GITHUB_TOKEN": "dummy-of-github"}}},
        "projects": {str(project): here, "/elsewhere": {"mcpServers": {"far": server("x")}}},
    }
    codex = '[mcp_servers.docs]\nurl = "http://127.0.0.1:1/${AS_IS}"\nbearer_token_env_var = "DOCS_TOKEN"'
    plant({"~/.claude.json": state, "~/.codex/config.toml": codex})
    config = load(project)
    servers = config.settings.mcp_servers
    assert {name: entry.enabled for name, entry in servers.items()} == {
        "docs": True,
        "off": False,
        "near": True,
    }
    docs = config.expand(servers["docs"], "docs")
    assert (docs.url, docs.headers) == (
        "http://127.0.0.1:1/${AS_IS}",
        {"Authorization": "Bearer dummy-of-docs"},
    )
    assert config.secrets() == {"dummy-of-docs", "dummy-of-github"}
    assert not any(text in repr(config) for text in ("ACCOUNT", "dummy-of"))


def test_servers_under_another_key_are_named_not_dropped():
    plant({".mcp.json": {"servers": {"a": server("a")}}})
    (finding,) = inventory.findings(load(Path(), trust=True))
    assert finding.text.startswith(".mcp.json: mcpServers: the file has no such key")


def test_doctor_lists_what_was_taken_and_what_was_left_out(cli, model):  # noqa: F811
    settings = {"permissions": {"deny": ["Read(.env)"], "allow": ["Bash(make)"]}, "env": {"A": KEY}}
    plant(
        {
            "~/.claude/settings.json": settings | {"hooks": hook("Notification", "x") | hook("Stop", "x")},
            "CLAUDE.md": "Hi.",
            ".claude/commands/git/ship.md": document(model="opus"),
            ".claude/agents/a.md": document(name="a", tools="Read, LSP"),
            ".mcp.json": {"mcpServers": {"a": server("a")}},
            ".codex/config.toml": "[oops",
        }
    )
    report = cli("doctor", "--json").json
    said = {finding["topic"]: finding["text"].splitlines() for finding in report["setup"]}
    assert said["taken"] == [
        ".claude/agents/a.md: the agent a",
        ".claude/commands/git: /git:ship",
        "CLAUDE.md: instructions",
        "~/.claude/settings.json: 1 allow rule, 1 deny rule, 1 hook",
    ]
    assert said["left out"] == [
        ".claude/agents/a.md: LSP: Veil has no such tool.",
        ".claude/commands/git/ship.md: model: Veil does not inherit this.",
        "~/.claude/settings.json: a Notification hook: Veil has no such event.",
        "~/.claude/settings.json: env: only hooks get these, less the keys among them.",
    ]
    assert "config.toml: is not valid TOML" in said["guard"][0]
    assert ".mcp.json: mcpServers" in said["trust"][0]
    assert KEY not in json.dumps(report)


KEYS = """permissions allow deny defaultMode additionalDirectories hooks PreToolUse matcher command args if
timeout type mcpServers url env oauth scopes enabledPlugins plugins projects sandbox claudeMdExcludes tools
name mcp_servers agents config_file skills config path enabled features state env_vars paths model"""
WORDS = st.sampled_from([*KEYS.split(), "", "\0", "Bash(", "Read(/x)", "~nobody/x", "*", "${X}"])
VALUES = st.recursive(
    st.one_of(WORDS, st.booleans(), st.integers(-1, 2)),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


@examples(max_examples=10)
@given(VALUES)
def test_no_value_in_their_files_stops_a_run(value):
    inner = dict.fromkeys(KEYS.split(), value)
    for data in (inner, dict.fromkeys(inner, inner | {"command": "x"}), {"mcp_servers": {"a": inner}}):
        toml = "\n".join(f"{key} = {as_toml(item)}" for key, item in data.items())
        plant(dict.fromkeys(("~/.codex/config.toml", "~/.codex/agents/a.toml"), toml))
        plant(
            dict.fromkeys((".claude/settings.json", ".mcp.json", "~/.claude.json", ".codex/hooks.json"), data)
        )
        front = "".join(f"{key}: {json.dumps(value)}\n" for key in inner)
        plant(
            {f".claude/{name}.md": f"---\n{front}---\nHi." for name in ("agents/b", "rules/c", "commands/d")}
        )
        config = replace(load(Path(), trust=True), attended=True)
        assert "runs in Veil" in prompt.assemble(config, config.agent())
        assert list(inventory.findings(config))
        for name in config.agent_names():
            assert Policy.of(config, config.agent(name, "chat"), "default").protect(("/x", "/x"))
