"""The CLIs' files at and past Veil's limits."""

import tomllib
from pathlib import Path

import pytest

from tests.cli.conftest import cli, model  # noqa: F401
from tests.inherited.planting import document, plant
from tests.inherited.test_commands import pieces
from veil.cli import inventory
from veil.core.errors import SettingsError
from veil.settings import files, skills
from veil.settings.loading import load


def test_folders_past_the_limit_are_named(monkeypatch):
    monkeypatch.setattr(files, "MAX_FOLDERS", 2)
    places = ".claude/commands", ".claude/agents", ".claude/rules", ".codex/rules"
    plant({f"{place}/{name}/{name}.md": document(description="x") for place in places for name in "abc"})
    config = load(Path())
    found = {finding.topic: finding.text for finding in inventory.findings(config)}
    report = found["left out"] + found["guard"]
    assert [place for place in places if f"{place}: has more than 2 folders" not in report] == []
    assert list(skills.discover(config)) == ["a:a", "b:b"]
    assert ".codex/rules: has more than 2 folders" in found["guard"]


def test_links_in_a_circle_are_searched_once(project, monkeypatch):
    plant({".claude/skills/group/own/SKILL.md": "Mine"})
    for name in "abc":
        (project / ".claude/skills/group" / name).symlink_to(".")
    config, searched = load(Path()), []
    monkeypatch.setattr(skills, "subfolders", lambda at: searched.append(at.name) or files.subfolders(at))
    assert list(skills.discover(config)) == ["own"]
    assert set(searched) == {"skills", "group"}


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "x = {{ y = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "a\\"" ', "'a'"])
def test_a_toml_key_of_too_many_parts_is_not_parsed(form, part, project, monkeypatch):
    (path := project / "a.toml").write_text(form.format(".".join([part] * 60)))
    assert files.read_toml(path)
    path.write_text(form.format(".".join([part] * 70)))
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(SettingsError, match="64 levels"):
        files.read_toml(path)


def test_long_arguments_arrive_whole_until_they_would_pass_a_prompts_limit(cli, model):  # noqa: F811
    plant({".claude/commands/a.md": "$0|$ARGUMENTS", ".claude/commands/b.md": "$ARGUMENTS " * 200})
    long = "'one two' " + "x" * 100_000
    assert pieces(f"/a {long}")[0].text == f"'one|{long}"
    assert "/b has more than 10,000,000 characters" in cli("task", f"/b {long}", status=1).err
    assert model.requests == []
