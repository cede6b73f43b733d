"""What "always" and the sandbox's offer write into settings.local.json."""

import pytest

from veil.core.errors import SettingsError
from veil.settings import saving, trust
from veil.settings.loading import load

RULE = 'bash(echo "é" *)'


@pytest.fixture
def local(project):
    (project / ".veil").mkdir()
    return project / ".veil" / "settings.local.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "{}",
        '// {"permissions": {\r\n{\r\n  "sandbox": {"mode": "off"}, /* mine */\r\n}',
        '{"permissions": {}}',
        '{"permissions": {"deny": ["bash(allow: [)"], "allow": [ // mine\n]}}',
        '{\n  "permissions": {\n    "allow": [\n      "web_search",\n    ]\n  }\n}\n',
    ],
)
def test_the_rest_of_the_file_stays(project, local, text, encoding):
    local.write_bytes(text.encode(encoding))
    before = load(project, trust=True)
    for _ in range(2):
        saving.allow(before, [RULE])
    rest = iter(local.read_bytes().decode(encoding))
    assert all(character in rest for character in text)
    saving.set_sandbox(before, on=True)
    after = load(project, trust=True).settings
    assert after.permissions.allow == (RULE, *before.settings.permissions.allow)
    assert after.sandbox.mode == "workspace"


def test_a_saved_rule_applies_without_trusting_the_project(project, local):
    config = load(project)
    saving.allow(config, [RULE])
    assert (load(project).settings.permissions.allow, load(project).withheld) == ((RULE,), ())
    assert (local.parent / ".gitignore").read_text() == "settings.local.json\n"
    local.write_text(local.read_text().replace("[", '["bash", '))
    assert load(project).settings.permissions.allow == (RULE,) and load(project).withheld
    trust.revoke(config.home, project)
    assert load(project).settings.permissions.allow == ()


@pytest.mark.parametrize("text", ['{"permissions": {"allow": "bash"}}', '{"permissions": []}', "{"])
def test_a_broken_file_is_left_alone(project, local, text):
    config = load(project)
    local.write_text(text)
    with pytest.raises(SettingsError, match=r"settings\.local\.json"):
        saving.allow(config, [RULE])
    assert local.read_text() == text


def test_the_last_choice_of_a_sandbox_applies_without_trusting_the_project(project, local):
    saving.set_sandbox(load(project), on=True)
    assert (load(project).settings.sandbox.mode, load(project).withheld) == ("workspace", ())
    saving.set_sandbox(load(project), on=False)
    local.write_text('{"sandbox": {"mode": "workspace", "network": true}}')
    assert (load(project).settings.sandbox.mode, len(load(project).withheld)) == ("off", 2)
