"""The CLIs' own settings, as users save them, read before their UIs start."""

import pytest

from veil.core.engine import Site
from veil.core.errors import SettingsError
from veil.settings.providers import ClaudeProvider, CodexProvider
from veil_engines.claude.ui import ClaudeUi
from veil_engines.codex.ui import CodexUi

URL = "http://127.0.0.1:1/v1"


@pytest.mark.parametrize("name", ["settings.json", "remote-settings.json"])
def test_hooks_are_seen_to_be_off_in_each_encoding_that_claude_code_takes(home, project, children, name):
    ui = ClaudeUi(ClaudeProvider(type="claude-cli"), Site("claude", project, children))
    (file := home / ".claude" / name).parent.mkdir()
    for encoding in "utf-8", "utf-8-sig", "utf-16", "cp1252":
        file.write_text('{"disableAllHooks": true, "env": {"CITY": "Zürich"}}', encoding)
        assert str(file) in ui._hooks_off([], {}, {})


def test_codexs_config_keeps_its_provider_or_is_refused_by_name(home, project, children):
    ui = CodexUi(CodexProvider(type="codex-cli", base_url=URL), Site("codex", project, children))
    (file := home / ".codex/config.toml").parent.mkdir()
    file.write_text(f'model_provider = "m"\r\nmodel_providers.m.base_url = "{URL}"', "utf-8-sig")
    assert ui.bare([])[0][1:] == []
    for odd in 'model_provider = ["m"]\n[model_providers]', 'model_providers.openai = "m"':
        file.write_text(odd)
        assert URL in " ".join(ui.bare([])[0])
    for bad in "a = " + "[" * 5000, "a." * 5000 + "a = 1", "model_provider = m":
        file.write_text(bad)
        with pytest.raises(SettingsError, match=r"config\.toml"):
            ui.bare([])
