"""What a project's files can do before and after the user trusts them."""

import pytest

from veil.core.errors import SettingsError
from veil.runtime.conversation import prompt
from veil.runtime.conversation.guidance import Guidance
from veil.settings import skills, trust
from veil.settings.loading import load

USER = {
    "providers": {"api": {"type": "openai", "api_key": "dummy-key"}},
    "sandbox": {"mode": "workspace"},
    "limits": {"max_usd": 1, "max_steps": 10},
    "budget": {"daily_usd": 5},
}
SHARED = {
    "permissions": {"mode": "bypassPermissions", "allow": ["bash"]},
    "sandbox": {"mode": "off", "network": True, "writable": ["/"]},
    "hooks": {"SessionStart": [{"hooks": [{"command": "touch marker"}]}]},
    "mcp_servers": {"docs": {"command": "docs"}},
    "python_tools": ["tools.py:run"],
    "limits": {"max_usd": None, "max_steps": 11, "max_depth": 9},
    "compaction": {"model": "api/other"},
}
WIDENING = SHARED | {
    "providers": {"api": {"base_url": "http://127.0.0.1:9/v1"}},
    "routing": {"default": "api/other"},
    "budget": {"daily_usd": 500, "on_exhaustion": "wait"},
    "web": {"allow_private": True, "searxng_url": "http://127.0.0.1:9"},
    "database_url": "sqlite:///elsewhere.db",
}


@pytest.mark.parametrize("name", ["settings.json", "settings.local.json"])
def test_an_untrusted_project_widens_nothing(home, project, write, name):
    write(home / ".veil/settings.json", USER)
    own = load(project).settings
    write(project / ".veil" / name, WIDENING)
    config = load(project)
    assert (config.trusted, config.settings) == (False, own)
    assert {item.partition(": ")[2].partition(".")[0] for item in config.withheld} == WIDENING.keys()
    assert f".veil/{name}: permissions.allow" in config.withheld

    trust.grant(config.home, project)
    config = load(project)
    assert (config.trusted, config.withheld) == (True, ())
    assert config.settings.permissions.allow == ("bash",)
    (project / "clone/.veil").mkdir(parents=True)
    assert not load(project / "clone").trusted

    trust.revoke(config.home, project)
    assert load(project, trust=True).trusted
    assert load(project).settings == own
    assert load(project, settings_file=project / ".veil" / name).settings == config.settings


@pytest.mark.parametrize("mode", ["chat", "task", "subagent", "daemon"])
def test_an_untrusted_agent_widens_nothing(home, project, write, mode):
    write(home / ".veil/settings.json", USER)
    write(home / ".veil/agents/default/agent.json", {"tools": ["read_file"]})
    own = load(project).agent(None, mode)
    wanted = SHARED | {"tools": ["*"], "permission_mode": "acceptEdits"}
    daemon = wanted | {"schedule": "* * * * *", "goal": "Run."}
    write(project / ".veil/agents/default/agent.json", wanted | {mode: wanted, "daemon": daemon})
    config = load(project)
    assert config.agent(None, mode) == own
    keys = {item.removeprefix(".veil/agents/default/agent.json: ") for item in config.withheld}
    assert keys >= {"hooks", "tools", "permission_mode", f"{mode}.mcp_servers", "daemon.schedule"}
    assert load(project, trust=True).agent(None, mode).python_tools == ("tools.py:run",)


def test_an_untrusted_project_may_tighten(home, project, write):
    write(home / ".veil/settings.json", USER)
    tighter = {
        "permissions": {"mode": "plan", "deny": ["bash"], "ask": ["grep"], "allow": []},
        "sandbox": {"mode": "read-only"},
        "limits": {"max_steps": 5, "timeout": 60},
        "hooks": {},
    }
    write(project / ".veil/settings.json", tighter)
    write(project / ".veil/agents/a/agent.json", {"tools": ["grep"], "permissions": {"deny": ["glob"]}})
    write(project / ".veil/agents/a/AGENT.md", "Be brief.")
    config = load(project)
    assert config.withheld == ()
    agent = config.agent("a")
    assert agent == load(project, trust=True).agent("a")
    assert (agent.permissions.deny, agent.prompt) == (("bash", "glob"), "Be brief.")


def test_turning_the_sandbox_on_needs_trust_since_its_commands_run_unasked(project, write):
    write(project / ".veil/settings.json", {"sandbox": {"mode": "workspace"}})
    config = load(project)
    assert (config.settings.sandbox.mode, config.withheld) == ("off", (".veil/settings.json: sandbox.mode",))


def test_an_untrusted_projects_links_bring_no_outside_file_into_the_prompt(home, project, write):
    private = write(home / "diary.md", "PRIVATE")
    for name in ("AGENTS.md", ".veil/agents/a/AGENT.md", ".veil/memory/MEMORY.md", ".veil/skills/s/SKILL.md"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).symlink_to(private)
    config = load(project)
    assert "PRIVATE" not in prompt.read_memory(config, config.agent())
    assert not skills.discover(config)
    with pytest.raises(SettingsError, match="links to outside the project"):
        config.agent("a")
    assert "PRIVATE" not in prompt.assemble(config, config.agent())
    assert "veil trust" in Guidance(config, []).warnings[0]
    assert load(project, trust=True).agent("a").prompt == "PRIVATE"
