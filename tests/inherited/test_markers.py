"""A marker in each kind of file: what the bare CLIs send of them, Veil sends on every engine, once."""

import json
import re
import subprocess
from collections import Counter

import pytest

from tests.inherited.planting import bare, bare_claude, document, hook, plant, plugin, server
from tests.support import configure
from veil.app import open_runtime
from veil.core.tasks import TurnOptions
from veil.testing import ENGINES, Call, ScriptedModel, script
from veil_engines.codex import binary

CLAUDE = {
    *("user-memory", "user-import", "user-rule", "user-skill", "user-command", "user-agent", "user-server"),
    *("user-hook", "memory", "import", "dot-memory", "local-memory", "rule", "skill", "command", "agent"),
    *("server", "hook", "plugin-skill", "plugin-command", "plugin-agent", "plugin-hook", "plugin-server"),
    *("nested-memory", "scoped-rule", "nested-skill"),
}
CODEX = {
    *("codex-user-memory", "codex-developer", "codex-skill", "shared-user-skill", "codex-user-server"),
    *("agents-md", "shared-skill", "codex-agent", "codex-server", "codex-hook"),
}
LATER = {"nested-memory", "scoped-rule", "nested-skill", "nested-agents-md"}


def toml_server(name, mark):
    return f"[mcp_servers.{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in server(mark).items())


@pytest.fixture(autouse=True)
def set_up(project):
    def described(name, mark):
        return document("MARK-body.", name=name, description=f"MARK-{mark}.")

    subprocess.run(["git", "init", "-q"], check=True)
    plant(
        {
            "~/.claude/CLAUDE.md": "MARK-user-memory. See @more.md",
            "~/.claude/more.md": "MARK-user-import.",
            "~/.claude/rules/style.md": "MARK-user-rule.",
            "~/.claude/skills/mine/SKILL.md": described("mine", "user-skill"),
            "~/.claude/commands/tidy.md": described("tidy", "user-command"),
            "~/.claude/agents/helper.md": described("helper", "user-agent"),
            "~/.claude/settings.json": {
                "hooks": hook("SessionStart", "echo MARK-user-hook."),
                "enabledPlugins": {"kit@market": True},
            },
            "~/.claude.json": {"mcpServers": {"mine": server("MARK-user-server.")}},
            "CLAUDE.md": "MARK-memory. See @docs/more.md, but not `@docs/never.md`.\n<!-- MARK-comment. -->",
            "docs/more.md": "MARK-import.",
            "docs/never.md": "MARK-never.",
            ".claude/CLAUDE.md": "MARK-dot-memory.",
            "CLAUDE.local.md": "MARK-local-memory.",
            ".claude/rules/all.md": "MARK-rule.",
            ".claude/rules/python.md": document("MARK-scoped-rule.", paths='["src/**/*.{py,pyi}"]'),
            ".claude/rules/rust.md": document("MARK-other-rule.", paths='"**/*.rs"'),
            ".claude/skills/ours/SKILL.md": described("ours", "skill"),
            ".claude/commands/ship.md": described("ship", "command"),
            ".claude/agents/reviewer.md": described("reviewer", "agent"),
            ".claude/settings.json": {"hooks": hook("UserPromptSubmit", "echo MARK-hook.")},
            ".claude/settings.local.json": {"enableAllProjectMcpServers": True},
            ".mcp.json": {"mcpServers": {"ours": server("MARK-server.")}},
            "src/CLAUDE.md": "MARK-nested-memory.",
            "src/AGENTS.md": "MARK-nested-agents-md.",
            "src/.claude/skills/inner/SKILL.md": described("inner", "nested-skill"),
            "src/app.py": "pass\n",
            "~/.codex/AGENTS.md": "MARK-codex-user-memory.",
            "~/.codex/config.toml": 'developer_instructions = "MARK-codex-developer."\n'
            f'[projects."{project}"]\ntrust_level = "trusted"\n'
            + toml_server("codex_mine", "MARK-codex-user-server."),
            "~/.codex/hooks.json": {"hooks": hook("UserPromptSubmit", "echo MARK-codex-hook.")},
            "~/.codex/skills/theirs/SKILL.md": described("theirs", "codex-skill"),
            "~/.agents/skills/anyone/SKILL.md": described("anyone", "shared-user-skill"),
            "AGENTS.md": "MARK-agents-md.",
            ".agents/skills/both/SKILL.md": described("both", "shared-skill"),
            ".codex/agents/explorer.toml": 'name = "scout"\ndescription = "MARK-codex-agent."\n'
            'developer_instructions = "MARK-body."\n',
            ".codex/config.toml": toml_server("codex_ours", "MARK-codex-server."),
        }
        | plugin(
            {
                "skills/packed/SKILL.md": described("packed", "plugin-skill"),
                "commands/pack.md": described("pack", "plugin-command"),
                "agents/packer.md": described("packer", "plugin-agent"),
                "hooks/hooks.json": {"hooks": hook("SessionStart", 'cat "${CLAUDE_PLUGIN_ROOT}/note"')},
                "note": "MARK-plugin-hook.",
                ".mcp.json": {"mcpServers": {"packed": server("MARK-plugin-server.")}},
            }
        )
    )


def marks(seen):
    return Counter(re.findall(r"MARK-([a-z-]+)\.", json.dumps(seen.body)))


def test_what_claude_code_sends(project):
    with ScriptedModel(script(Call("read_file", path=str(project / "src/app.py")), "Done.")) as model:
        bare_claude(model, "Go.")
    assert marks(model.requests[-1]).keys() == CLAUDE


def test_what_codex_sends():
    with ScriptedModel(script("Done.")) as model:
        provider = f'{{name="mock",base_url="{model.url}/v1",env_key="MOCK_KEY"}}'
        options = ["model_provider=mock", f"model_providers.mock={provider}", "features.plugins=false"]
        options += ["analytics.enabled=false", "check_for_update_on_startup=false"]
        # A model that it does not know gets each tool's description up front.
        flags = ["--model=scripted", "--dangerously-bypass-hook-trust", *(f"--config={o}" for o in options)]
        bare(binary.find(), "exec", *flags, "Go.", MOCK_KEY="dummy")
    assert marks(model.requests[-1]).keys() == CODEX


@pytest.mark.parametrize("engine", ENGINES)
async def test_veil_sends_all_of_that_once(engine):
    read = Call("read_file", path="src/app.py")
    with ScriptedModel(script(read, "Done.", read, "Again.")) as model:
        configure(providers={"p": model.provider(engine)})
        async with open_runtime(trust=True) as runtime, runtime.session() as session:
            assert (await session.run("Go.", TurnOptions())).output == "Done."
            assert (await session.run("More.", TurnOptions())).output == "Again."
    first, second, _, last = model.requests
    assert marks(first) == Counter((CLAUDE | CODEX) - LATER)
    assert marks(second) == Counter(CLAUDE | CODEX | LATER)
    assert marks(last) == marks(second) + Counter(["hook", "codex-hook"])  # these follow each prompt
    assert second.items[: len(first.items)] == first.items
    assert first.system == second.system == last.system
