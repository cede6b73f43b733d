"""The schemas, the example, the starter project and the examples in the docs."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from veil.settings import schemas, starter
from veil.settings.files import read_object
from veil.settings.loading import load

REPOSITORY = Path(__file__).parents[2]


def schema_errors(kind, value):
    schema = json.loads((REPOSITORY / "schemas" / f"{kind}.schema.json").read_text())
    return [error.message for error in Draft202012Validator(schema).iter_errors(value)]


def test_the_schemas_are_current():
    for name, text in schemas.generate().items():
        current = (REPOSITORY / "schemas" / name).read_text() == text
        assert current, f"schemas/{name} is stale. Run: python -m veil.settings.schemas schemas"


def test_the_example_loads_and_the_schema_knows_each_providers_keys(project):
    example = REPOSITORY / "settings.example.json"
    assert load(project, settings_file=example).settings.routing.default == "claude-local"
    assert not schema_errors("settings", read_object(example))
    assert not schema_errors(
        "settings", {"providers": {"a": {"type": "plugin", "x": 1}, "b": {"model": "m"}}}
    )
    assert schema_errors("settings", {"providers": {"a": {"type": "openai", "native_tools": False}}})


def test_the_starter_project_loads_and_overwrites_nothing(project):
    written = starter.write(project, load(project))
    assert sorted(written) == sorted(path for path in project.rglob("*") if path.is_file())
    config = load(project, trust=True)
    assert "read_file(.env)" in config.agent("reviewer", "task", pytest.fail).permissions.deny

    settings = project / ".veil/settings.json"
    uncommented = re.sub(r'(?m)^  // (?=["} ])', "", settings.read_text())
    settings.write_text(uncommented)
    (project / ".veil/.gitignore").unlink()
    config = load(project, trust=True)
    assert list(config.settings.providers) == ["claude", "codex", "openrouter"]
    assert starter.write(project, config) == [project / ".veil/.gitignore"]
    assert settings.read_text() == uncommented


@pytest.mark.parametrize(
    ("page", "kind", "name"),
    [
        *((page, "settings", "settings.json") for page in ("settings", "tutorial", "recipes")),
        ("agents", "agent", "agents/a/agent.json"),
    ],
)
def test_the_examples_in_the_docs_load(project, write, page, kind, name):
    examples = re.findall(r"```jsonc\n(.*?)```", (REPOSITORY / f"docs/{page}.md").read_text(), re.DOTALL)
    assert examples
    write(project / ".veil/agents/a/AGENT.md", "")
    for example in examples:
        assert not schema_errors(kind, read_object(write(project / ".veil" / name, example)))
        load(project, trust=True).agent("a", "daemon", pytest.fail)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
