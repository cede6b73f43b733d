"""Agents' files, skills and the assembled prompt."""

from datetime import date

import pytest

from veil.core.errors import NotFound, SettingsError
from veil.runtime.conversation import prompt
from veil.settings import skills
from veil.settings.loading import load


def test_an_agent_is_the_settings_then_its_files_then_its_mode(home, project, write):
    write(
        home / ".veil/settings.json",
        {"permissions": {"mode": "plan", "deny": ["a"]}, "limits": {"timeout": 9}},
    )
    write(home / ".veil/agents/coder/AGENT.md", "The user's prompt.")
    write(home / ".veil/agents/coder/agent.json", {"effort": "low", "permissions": {"deny": ["b"]}})
    write(
        project / ".veil/agents/coder/AGENT.md",
        "\ufeff---\r\ndescription:\xa0Codes.\r\n---\r\nThe prompt.\r\n",
    )
    definition = {
        "model": "big",
        "models": {"codex": "other"},
        "permissions": {"mode": "acceptEdits"},
        "limits": {"max_steps": 5},
        "task": {"model": "small", "prompt": "Be quick.", "permissions": {"deny": ["c"]}},
        "daemon": {"schedule": "0 9 * * mon-fri", "timezone": "Europe/Paris", "goal": "Triage."},
    }
    write(project / ".veil/agents/coder/agent.json", definition)
    write(project / ".veil/agents/bare/agent.json", {})
    (project / ".veil/agents/empty").mkdir()
    config = load(project, trust=True)
    assert config.agent_names() == ["default", "bare", "coder"]

    chat, task, daemon = (config.agent("coder", mode, pytest.fail) for mode in ("chat", "task", "daemon"))
    assert (chat.description, chat.prompt, chat.model, chat.effort) == ("Codes.", "The prompt.", "big", "low")
    assert (chat.permission_mode, chat.permissions.mode, chat.schedule) == ("acceptEdits", "plan", None)
    assert (chat.limits.max_steps, chat.limits.timeout, chat.permissions.deny) == (5, 9, ("a", "b"))
    assert (task.prompt, task.model, task.models) == ("The prompt.\n\nBe quick.", "small", {"codex": "other"})
    assert task.permissions.deny == ("a", "b", "c")
    assert (daemon.schedule, daemon.timezone, daemon.goal) == ("0 9 * * mon-fri", "Europe/Paris", "Triage.")
    for name in ("codr", "../agents/coder"):
        with pytest.raises(NotFound, match="There is no agent"):
            config.agent(name)


def test_an_unknown_key_warns_and_the_file_stays_as_it_is(project, write):
    text = '{"modle": "x", "goal": "y", // mine\n "effort": "low",'
    text += '"chat": {"limits": {"max_step": 1, "timeout": 2}}}'
    path = write(project / ".veil/agents/a/agent.json", text)
    write(project / ".veil/agents/a/AGENT.md", "---\nname: a\ncolour: red\n---\nHi.")
    warnings = []
    agent = load(project).agent("a", "chat", warnings.append)
    assert (agent.effort, agent.limits.timeout, agent.model) == ("low", 2, None)
    assert "colour: Veil does not inherit this" in warnings[0]
    assert warnings[1:] == [
        f"{path}: modle: unknown key. Did you mean 'model'? It is ignored.",
        f'{path}: goal: belongs under "daemon". It is ignored.',
        f"{path}: chat.limits.max_step: unknown key. Did you mean 'max_steps'? It is ignored.",
    ]
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{\n\n oops", "line 3"),
        ({"tools": "bash"}, "tools: must be a list"),
        ({"daemon": {"schedule": "daily", "goal": "x"}}, "daemon.schedule: 'daily' is no cron expression"),
        ({"daemon": {"schedule": "0 9 31 2 *", "goal": "x"}}, "ever comes due"),
        ({"daemon": {"schedule": "0 9 * * *"}}, "daemon: a schedule needs a `goal`"),
        ({"daemon": {"timezone": "Europe/paris "}}, "Did you mean 'Europe/Paris'"),
    ],
)
def test_a_mistake_stops_only_that_agent(project, write, content, words):
    write(project / ".veil/agents/a/agent.json", content)
    config = load(project)
    assert config.agent().name == "default"
    with pytest.raises(SettingsError, match=rf"a/agent\.json.*{words}"):
        config.agent("a")


def test_skills(home, project, write):
    write(home / ".veil/skills/pdf/SKILL.md", "---\nname: pdf\ndescription: The user's.\n---\nOld.")
    write(
        project / ".veil/skills/pdf/SKILL.md",
        "---\ndescription: >\n  Reads\n  PDFs.\n---\n\nSteps.\n---\nMore.",
    )
    write(
        project / ".claude/skills/x/SKILL.md", "---\nname: ship\ndescription: Use when: releasing\n---\nTag."
    )
    write(project / ".agents/skills/plain/SKILL.md", "# Tidy up\nSweep.")
    write(project / ".veil/skills/broken/SKILL.md", b"caf\xe9 au lait")
    warnings = []
    found = skills.discover(load(project), warnings.append)
    descriptions = {name: skill.description for name, skill in found.items()}
    assert descriptions == {"pdf": "Reads PDFs.", "plain": "Tidy up", "ship": "Use when: releasing"}
    assert found["pdf"].body == "Steps.\n---\nMore."
    assert [note.fate for note in warnings] == ["left out", "replaced"]
    assert load(project).warnings == (str(warnings[0]),)


def test_the_prompt_has_its_layers_once_and_the_stable_ones_first(project, write):
    write(project / ".veil/agents/a/AGENT.md", "ROLE")
    write(project / ".veil/agents/narrow/agent.json", {"tools": ["read_file"]})
    write(project / "AGENTS.md", "ROOT-RULES")
    write(project / "CLAUDE.md", "ROOT-RULES\n")
    write(project / "src/CLAUDE.md", "INNER-RULES")
    write(project / ".veil/skills/s/SKILL.md", "---\ndescription: LISTED\n---\nON-DEMAND")
    write(project / ".veil/memory/MEMORY.md", "SHARED-NOTE")
    write(project / ".veil/memory/agents/a/MEMORY.md", "OWN-NOTE")
    write(project / ".veil/memory/agents/b/MEMORY.md", "OTHERS-NOTE")
    config = load(project / "src")
    agent = config.agent("a", "subagent")
    memory = prompt.read_memory(config, agent)
    text = prompt.assemble(config, agent, memory=memory)

    marks = ["runs in Veil", "Another agent", "ROLE", "ROOT-RULES", "INNER-RULES", "LISTED", "SHARED-NOTE"]
    marks += ["OWN-NOTE", f"Working folder: {project / 'src'}"]
    assert [text.count(mark) for mark in marks] == [1] * len(marks)
    assert sorted(marks, key=text.index) == marks
    assert not any(mark in text for mark in ("ON-DEMAND", "OTHERS-NOTE", "plan mode"))
    assert date.fromisoformat(text.rpartition("Date: ")[2])
    assert "LISTED" not in prompt.assemble(config, config.agent("narrow"))

    special = prompt.assemble(
        config, agent, permission_mode="plan", output_schema={"const": 7}, memory=memory
    )
    assert special.startswith(text)
    assert "plan mode" in special
    assert special.endswith('{"const": 7}')


def test_long_memory_keeps_its_newest_whole_lines(project, write):
    write(project / ".veil/memory/MEMORY.md", "".join(f"- note {n}\n" for n in range(200_000)))
    write(project / ".veil/memory/agents/default/MEMORY.md", b"- caf\xe9 au lait")
    config = load(project)
    shared, own = prompt.read_memory(config, config.agent()).split("\n\n## Your notes\n\n")
    _, _, notice, *notes = shared.splitlines()
    assert "memory_search" in notice
    assert notes == [f"- note {n}" for n in range(200_000 - len(notes), 200_000)]
    assert prompt.MAX_MEMORY * 0.9 < len(shared) < prompt.MAX_MEMORY + 100
    assert own == "- caf\ufffd au lait"
