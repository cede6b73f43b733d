"""Layers, variables and the messages for mistakes."""

import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from veil.core.errors import NotFound, SettingsError
from veil.settings.loading import load
from veil.settings.providers import ClaudeProvider, OpenAIProvider

API = {"type": "openai", "base_url": "http://127.0.0.1:9/v1", "model": "m"}


def hook(command):
    return {"Stop": [{"hooks": [{"command": command}]}]}


def test_later_layers_win_and_rules_add_up(home, project, tmp_path, write, monkeypatch):
    paths = [
        home / ".veil/settings.json",
        project / ".veil/settings.json",
        project / ".veil/settings.local.json",
        tmp_path / "extra.json",
    ]
    for number, path in enumerate(paths, 1):
        layer = {
            "providers": {"api": API if number == 1 else {"model": f"m{number}"}},
            "routing": {"fallback": [f"api/{number}"]},
            "permissions": {"deny": ["bash(rm *)", f"tool{number}"]},
            "hooks": hook(f"hook{number}"),
            "limits": {"max_steps": number},
        }
        write(path, layer)
    (project / "src/deep").mkdir(parents=True)

    config = load(project / "src/deep", settings_file=paths[3], trust=True)
    assert (config.root, config.files) == (project, tuple(paths))
    assert config.provider("api") == OpenAIProvider(**API | {"model": "m4"})
    assert config.settings.routing.fallback == ("api/4",)
    assert [group.hooks[0].command for group in config.settings.hooks["Stop"]] == [f"hook{n}" for n in "1234"]
    assert load(project, trust=True).settings.limits.max_steps == 3

    monkeypatch.setenv("VEIL_LIMITS__MAX_STEPS", "5")
    monkeypatch.setenv("VEIL_PROVIDERS__API__MODEL", "m5")
    monkeypatch.setenv("VEIL_PERMISSIONS__DENY", "[]")
    monkeypatch.setenv("VEIL_PERMISSIONS__MODE", "acceptEdits")
    monkeypatch.setenv("VEIL_TOKEN", "dummy")
    config = load(project, settings_file=paths[3], trust=True)
    assert (config.settings.limits.max_steps, config.provider("api").model) == (5, "m5")
    assert config.settings.permissions.mode == "acceptEdits"
    assert config.settings.permissions.deny == ("bash(rm *)", "tool1", "tool2", "tool3", "tool4")
    assert config.warnings == ()


def test_an_entry_that_changes_kind_inherits_nothing(home, project, write):
    servers = {"a": {"command": "a", "env": {"TOKEN": "t"}}, "b": {"command": "b"}}
    write(home / ".veil/settings.json", {"providers": {"p": API | {"api_key": "k"}}, "mcp_servers": servers})
    servers = {"a": {"url": "http://127.0.0.1:9/mcp"}, "b": {"enabled": False}}
    write(
        project / ".veil/settings.json", {"providers": {"p": {"type": "claude-cli"}}, "mcp_servers": servers}
    )
    config = load(project, trust=True)
    assert config.provider("p") == ClaudeProvider()
    a, b = config.settings.mcp_servers.values()
    assert (a.command, a.env, b.command, b.enabled) == (None, {}, "b", False)


def test_an_empty_git_folder_does_not_make_a_shared_folder_the_project(tmp_path):
    (tmp_path / "shared/.git").mkdir(parents=True)
    (tmp_path / "shared/work").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    assert load(tmp_path / "shared/work").root == tmp_path / "shared/work"


def test_the_users_folder_is_never_a_project(home, tmp_path, write, monkeypatch):
    write(home / ".veil/settings.json", {"hooks": hook("mine")})
    (home / ".git").mkdir()
    (home / "notes").mkdir()
    (home / "repo/.git").mkdir(parents=True)
    (home / "repo/src").mkdir()
    assert load(home / "notes").root == home / "notes"
    assert load(home / "repo/src").root == home / "repo"
    at_home = load(home)
    assert (at_home.files, at_home.withheld) == ((home / ".veil/settings.json",), ())

    monkeypatch.setenv("VEIL_HOME", str(tmp_path / "elsewhere"))
    assert load(home / "notes", trust=True).files == load(home, trust=True).files == ()


SAVED = """\
// A comment, with "quotes"
{
  "$schema": "x.json", /* another */
  "permissions": { "deny": [" bash(rm\xa0*)"] },
  "providers": { "api": { "type": "openai", "base_url": "http://127.0.0.1:9//v1",
    "model": "é\\ud83d\\ude00", }, },
} // and no line end"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(home, project, write, encoding, newline):
    write(home / ".veil/settings.json", SAVED.replace("\n", newline).encode(encoding))
    config = load(project)
    assert config.settings.permissions.deny == ("bash(rm *)",)
    provider = config.provider("api")
    assert (provider.base_url, provider.model) == ("http://127.0.0.1:9//v1", "é\U0001f600")


MISTAKES = [
    ('{\n"é": 1\n"b": 2}', "line 3, column 1: not valid JSON"),
    ('{"hooks": {"Stop": [{"matcher": "\\d"}]}}', "Write a backslash twice"),
    ("{\u201climits\u201d: {}}", "straight double quotes"),
    ("", "is empty. Write {}"),
    ('{"limits": {"timeout": NaN}}', "not valid JSON"),
    (b'{\n"limits": "\xe9"}', "line 2: is not UTF-8"),
    ("[]", "one JSON object"),
    ('{"permissions": {"deny": ["bash"], "deny": []}}', "'deny' appears twice"),
    ("[" * 100_000, "nested more than 64"),
    ('{"a":' * 70 + "1" + "}" * 70, "nested more than 64"),
    (" " * 300_000 + "{}", "larger than the limit of 256 KiB"),
    ({"permisions": {}}, "permisions: unknown key. Did you mean 'permissions'?"),
    ({"mcpServers": {}}, "Did you mean 'mcp_servers'?"),
    ({"\x1b[2J": 1}, "'\\x1b[2J': unknown key. Choose from: inherit, providers"),
    (
        {"permissions": {"mode": "acceptedits"}},
        "mode: 'acceptedits' is not valid. Did you mean 'acceptEdits'?",
    ),
    ({"permissions": {"deny": "bash"}}, "permissions.deny: must be a list"),
    ({"permissions": {"deny": None}}, "permissions.deny: must be a list"),
    ({"permissions": None}, "permissions: must be an object"),
    ({"permissions": {"deny": ["bash(rm *"]}}, "permissions.deny[0]: 'bash(rm *' is no rule"),
    ({"hooks": {"PreTool": []}}, "Did you mean 'PreToolUse'?"),
    ({"hooks": {"Stop": [{"matcher": "(", "hooks": []}]}}, "hooks.Stop[0].matcher: '(' is no regular"),
    ({"hooks": {"Stop": [{"hooks": [{}]}]}}, "hooks.Stop[0].hooks[0].command: is missing"),
    ({"hooks": hook("ls\0")}, "hooks.Stop[0].hooks[0].command: has a NUL"),
    ({"limits": {"max_steps": 0}}, "limits.max_steps: must be greater than 0"),
    ({"switch": {"countdown": "5s"}}, "switch.countdown: must be a number of seconds"),
    ({"limits": {"max_usd": True}}, "limits.max_usd: must be a number"),
    ({"mcp_servers": {"docs": {}}}, "mcp_servers.docs: needs a `command` or a `url`"),
    ({"providers": {"p": {"type": "claude"}}}, "p.type: unknown type 'claude'. Did you mean 'claude-cli'?"),
    ({"providers": {"p": {"model": "m"}}}, 'providers.p: needs a "type"'),
    ({"providers": {"p": "openai"}}, "providers.p: must be an object"),
    ({"providers": {"a/b": API}}, "no '/'"),
    ({"providers": {"p": API | {"apiKey": "dummy-key"}}}, "p.apiKey: unknown key. Did you mean 'api_key'?"),
    ({"providers": {"p": API | {"api_key": ["dummy-key"]}}}, "providers.p.api_key: must be text"),
    ({"providers": {"p": API | {"base_url": "localhost:9"}}}, "base_url: must be a URL"),
    (
        {"providers": {"local": API}, "routing": {"per_agent": {"a": {"fallback": ["locl/x/y"]}}}},
        "routing.per_agent.a.fallback[0]: There is no provider 'locl'. Did you mean 'local'?",
    ),
    ({"compaction": {"model": "small"}}, "compaction.model: There is no provider 'small'"),
]


@pytest.mark.parametrize(("content", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_names_its_file_and_place(home, project, write, content, words):
    path = write(home / ".veil/settings.json", content)
    later = {"permissions": {"mode": "plan", "deny": ["bash"]}, "limits": {"max_steps": 1}}
    write(project / ".veil/settings.json", later)
    with pytest.raises(SettingsError) as raised:
        load(project, trust=True)
    assert str(raised.value).startswith(str(path))
    assert words in str(raised.value)
    assert "dummy-key" not in str(raised.value)


def test_a_file_that_cannot_be_read_is_not_skipped(project):
    with pytest.raises(SettingsError, match=r"absent\.json: no such file"):
        load(project, settings_file=project / "absent.json")
    (project / ".veil").mkdir()
    (project / ".veil/settings.json").symlink_to("moved.json")
    with pytest.raises(SettingsError, match=r"settings\.json: no such file"):
        load(project)


def test_mistakes_in_variables(project, monkeypatch):
    monkeypatch.setenv("VEIL_ROUTNG__DEFAULT", "x")
    monkeypatch.setenv("VEIL_LIMITS_MAX_STEPS", "1")
    monkeypatch.setenv("VEIL_PROJECT_DIR", "set for hooks")
    underscores, spelling = load(project).warnings
    assert "VEIL_LIMITS__MAX_STEPS" in underscores
    assert "VEIL_ROUTING__DEFAULT" in spelling
    for name, value, words in [
        ("VEIL_LIMITS__MAX_STEP", "1", "Did you mean 'max_steps'"),
        ("VEIL_PERMISSIONS__DENY", "bash", "as JSON"),
        ("VEIL_HOOKS", "[" * 5000, "nested"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(SettingsError, match=f"{name}.*{words}"):
                load(project)


def test_references_are_read_when_the_entry_is_used(home, project, write, monkeypatch):
    entry = API | {"api_key": "${MY_KEY}", "headers": {"A": "${UNSET:-plain} $${MY_KEY} $5"}}
    servers = {"docs": {"command": "docs", "args": ["--key=${MY_KEY}"]}}
    settings = {"providers": {"api": entry}, "mcp_servers": servers, "database_url": "${DATABASE}"}
    write(home / ".veil/settings.json", settings)
    config = load(project)
    with pytest.raises(SettingsError, match=r"providers\.api\.api_key needs .* MY_KEY, which is not set"):
        config.provider("api")
    with pytest.raises(NotFound, match="Did you mean 'api'"):
        config.provider("apj")

    monkeypatch.setenv("MY_KEY", "\u201cdummy\u201d")
    with pytest.raises(SettingsError, match=r"providers\.api\.api_key: has a character"):
        load(project).provider("api")

    monkeypatch.setenv("MY_KEY", "dummy-${HOME}\n")
    monkeypatch.setenv("DATABASE", "sqlite:///a.db")
    config = load(project)
    monkeypatch.setenv("MY_KEY", "set too late")
    assert config.provider("api").api_key == "dummy-${HOME}"
    assert config.provider("api").headers == {"A": "plain ${MY_KEY} $5"}
    assert config.expand(config.settings.mcp_servers["docs"], "docs").args == ("--key=dummy-${HOME}",)
    assert config.database_url() == "sqlite:///a.db"


def test_a_plugins_type_keeps_its_own_keys(home, project, tmp_path, write, monkeypatch):
    write(tmp_path / "site/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
    write(tmp_path / "site/acme-1.dist-info/entry_points.txt", "[veil.engines]\nacme = acme:Engine\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("ACME", "dummy-acme-key")
    write(home / ".veil/settings.json", {"providers": {"p": {"type": "acme", "auth": {"token": "${ACME}"}}}})
    config = load(project)
    assert config.provider("p").model_extra == {"auth": {"token": "dummy-acme-key"}}
    assert config.secrets() == {"dummy-acme-key"}


def test_keys_are_kept_from_tools(home, project, write, monkeypatch):
    hidden = {
        "MINE": "dummy-named",
        "SHORT": "tiny",
        "GATEWAY": "dummy-gateway",
        "HEADER": "dummy-header",
        "COPY": "Bearer dummy-literal",
        "ANTHROPIC_API_KEY": "dummy-well-known",
        "VEIL_TOKEN": "dummy-token",
        "VEIL_DATABASE_URL": "postgresql://me:dummy%2Fpass@127.0.0.1:9/veil",
    }
    for name, value in (hidden | {"EDITOR": "ollama", "GITHUB_TOKEN": "dummy-for-tools"}).items():
        monkeypatch.setenv(name, value)
    providers = {
        "a": API
        | {"api_key": "${MINE}", "headers": {"Authorization": "Bearer ${HEADER}", "X-Title": "A title"}},
        "b": API | {"api_key": "dummy-literal", "base_url": "http://me:dummy-in-url@127.0.0.1:9/v1"},
        "c": API | {"api_key": "ollama", "extra_body": {"prompt_cache_key": "my-project"}},
        "e": API | {"headers": {"X-Gateway": "${GATEWAY}", "X-Home": "${HOME}"}},
        "d": {"type": "codex-cli", "api_key": "${SHORT}", "env": {"PATH": "${PATH}", "A_TOKEN": "dummy-env"}},
    }
    write(home / ".veil/settings.json", {"providers": providers})
    config = load(project)
    kinds = "named", "header", "literal", "well-known", "token", "in-url", "env", "gateway"
    assert config.secrets() == {*(f"dummy-{kind}" for kind in kinds), "dummy%2Fpass", "dummy/pass"}
    environment = config.tool_environment()
    assert not environment.keys() & hidden.keys()
    assert environment.keys() >= {"PATH", "HOME", "EDITOR", "GITHUB_TOKEN"}
    assert "dummy-literal" not in repr(config)


KEYS = st.sampled_from(
    [
        *("providers", "type", "routing", "default", "permissions", "mode", "deny", "hooks", "Stop", "tools"),
        *("mcp_servers", "command", "limits", "max_steps", "sandbox", "daemon", "chat", "timezone", "x"),
    ]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.sampled_from(["", "openai", "plan", "bash", "\0"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2)
)


@hypothesis_settings(max_examples=150)
@given(data=st.dictionaries(KEYS, VALUES, max_size=2), trust=st.booleans())
def test_any_file_is_refused_or_leaves_deny_rules_standing(home, project, write, data, trust):
    write(home / ".veil/settings.json", {"permissions": {"deny": ["secret"]}})
    write(project / ".veil/agents/default/agent.json", data)
    for settings in (data, {}):
        write(project / ".veil/settings.json", settings)
        with suppress(SettingsError):
            assert "secret" in load(project, trust=trust).agent(None, "daemon").permissions.deny


def test_loading_imports_nothing_heavy(home, write):
    write(home / ".veil/settings.json", {"providers": {"api": API}})
    program = """
import json, pathlib, sys
from veil.runtime.conversation import prompt
from veil.runtime.turn import structured
from veil.settings.loading import load
config = load(pathlib.Path())
prompt.assemble(config, config.agent())
print(json.dumps(list(sys.modules)))
"""
    modules = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert not {"jsonschema", "pydantic_settings", "yaml", "croniter"} & set(modules)
