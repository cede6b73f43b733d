"""The prompt and structured output, through the runtime, on the three real engines."""

import json

import pytest

from tests.support import configure
from veil.app import open_runtime
from veil.core.tasks import TurnOptions
from veil.testing import ENGINES, Call, ScriptedModel, script

FILES = {
    ".veil/agents/a/AGENT.md": "ROLE-ONE",
    "AGENTS.md": "RULES-ONE",
    "CLAUDE.md": "@AGENTS.md\nFOR-CLAUDE",
    # Each CLI would find one of these two by itself.
    ".claude/skills/first/SKILL.md": "---\nname: first\ndescription: FIRST-SKILL\n---\nON-DEMAND",
    ".agents/skills/second/SKILL.md": "---\nname: second\ndescription: SECOND-SKILL\n---\nUNUSED",
    ".veil/memory/MEMORY.md": "A-NOTE",
}
STEADY = [
    "runs in Veil",
    "Nobody is at the keyboard",
    "FIRST-SKILL",
    "SECOND-SKILL",
    "A-NOTE",
    "Project root:",
]
SCHEMA = {
    "type": "object",
    "properties": {"passed": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["passed"],
}


def counts(seen, *marks):
    request = json.dumps(seen.body)
    return [request.count(mark) for mark in marks]


@pytest.mark.parametrize("engine", ENGINES)
async def test_each_layer_arrives_once_and_a_resume_takes_a_new_prompt_and_a_schema(engine, project, write):
    for name, text in FILES.items():
        write(project / name, text)
    replies = script(
        Call("skill", name="first"),
        "Loaded.",
        "Again.",
        '{"passed": "yes", "reason": null}',
        'Corrected:\n```json\n{"passed": true, "reason": null}\n```',
    )
    with ScriptedModel(replies) as model:
        configure(providers={"p": model.provider(engine)})
        async with open_runtime() as runtime, runtime.session(agent="a") as session:
            outputs = [(await session.run(text, TurnOptions())).output for text in ("Start.", "More.")]
        assert outputs == ["Loaded.", "Again."]

        write(project / ".veil/agents/a/AGENT.md", "ROLE-TWO")
        write(project / "AGENTS.md", "RULES-TWO")
        async with open_runtime() as runtime, runtime.session(id=session.id) as resumed:
            task = await resumed.run("Judge.", TurnOptions(output_schema=SCHEMA))

    assert (task.status, task.output) == ("completed", {"passed": True})
    first, loaded, again, _, retried = model.requests
    for seen in model.requests:
        assert counts(seen, *STEADY) == [1] * len(STEADY)
    assert counts(first, "ROLE-ONE", "RULES-ONE", "FOR-CLAUDE", "ON-DEMAND") == [1, 1, 1, 0]
    assert "ON-DEMAND" in loaded.results[0]
    assert again.system == first.system
    assert counts(retried, "ROLE-TWO", "RULES-TWO", "ROLE-ONE", "RULES-ONE", "Answer format") == [
        1,
        1,
        0,
        0,
        1,
    ]
    assert "$.passed: 'yes' is not of type 'boolean'" in retried.prompt
    assert "Loaded." in retried
    if engine == "codex-cli":
        assert retried.output_schema["required"] == ["passed", "reason"]
