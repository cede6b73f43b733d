"""Sessions that the user had in Claude Code itself."""

import json
import subprocess
import threading
from pathlib import Path

import pytest

from veil.core.errors import NotFound
from veil.core.history import Audience, History
from veil.core.messages import Notice, Summary
from veil.runtime.stored.linked import is_open
from veil.settings.providers import ClaudeProvider
from veil.testing import Call, Pause, script
from veil.tools import todos
from veil_engines import child
from veil_engines.claude import launch
from veil_engines.claude.ui_logs import ClaudeLogs


@pytest.fixture
def bare(model):
    """Runs `claude -p` as the user would."""
    provider = ClaudeProvider(**model.provider("claude-cli"))
    own = {
        "ANTHROPIC_BASE_URL": model.url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
    }
    env = child.environment(own | provider.env)

    def run(*arguments):
        flags = "--permission-mode=acceptEdits", "--allowedTools=Bash,Skill"
        argv = [launch.binary(provider), "-p", *arguments, *flags]
        subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    return run


def test_a_command_a_skill_todos_a_sub_agent_and_a_compaction(model, bare, project):
    hook = {"hooks": [{"type": "command", "command": "echo A hook speaks"}]}
    for name, text in {
        "a.txt": "alpha\n",
        "b.txt": "An attached text",
        "CLAUDE.md": "A standing rule",
        ".claude/commands/fixissue.md": "Fix issue $ARGUMENTS, as in @b.txt",
        ".claude/skills/own/SKILL.md": "---\nname: own\ndescription: Mine\n---\nThe skill's body",
        ".claude/settings.json": json.dumps({"hooks": {"UserPromptSubmit": [hook]}}),
    }.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    waiting = threading.Event()
    parent = script(
        ["Looking.", Call("Skill", skill="own"), Call("Read", path="a.txt")],
        [Call("TaskCreate", subject=subject, description="Soon") for subject in ("Test", "Ship")],
        [
            Call("Edit", path="a.txt", old_string="alpha", new_string="beta"),
            Call("Bash", command="cat a.txt"),
        ],
        Call("Agent", description="Count", prompt="Count them", run_in_background=True),
        lambda seen: waiting.set() or "Waiting.",
        Call("TaskUpdate", taskId="1", status="completed"),
        "Fixed.",
        "<summary>The gist</summary>",
    )
    model.reply = lambda seen: (
        parent(seen) if "fixissue" in seen.texts("user")[0] else [Pause(waiting), "Nine"]
    )
    bare("/fixissue 42")

    logs = ClaudeLogs("claude", ClaudeProvider())
    (found,) = logs.recent(None, None)
    assert (found.title, found.cwd) == ("/fixissue 42", str(project))
    start = logs.start_of(found.external_id)
    first = logs.read(start, 0, final=True)
    view = History(Audience("other")).view(first.messages)
    assert [m.text for m in view if m.role == "user" and not m.automatic] == ["/fixissue 42"]
    told = "\n".join(message.text for message in view if message.automatic)
    for words in "Fix issue 42", "An attached text", "A hook speaks", "The skill's body", "<result>Nine<":
        assert words in told
    assert "A standing rule" not in told and "ToolSearch" not in told
    assert todos.checklist(todos.current(first.messages)) == "[x] Test: Soon\n[ ] Ship: Soon"
    calls = {call.name: call for message in view for call in message.calls}
    results = {result.call_id: result for message in view for result in message.results}
    assert list(calls) == ["Skill", "read_file", "todo_write", "edit_file", "bash", "Agent"]
    assert (calls["bash"].arguments, results[calls["bash"].id].text) == ({"command": "cat a.txt"}, "beta")
    assert not any(result.is_error for result in results.values())

    bare("-c", "/compact", "--name=Named")
    rest = logs.read(first.position, len(first.messages), final=True)
    whole = [*first.messages, *rest.messages]
    assert [part.text for m in whole for part in m.parts if isinstance(part, Summary)] == ["The gist"]
    assert [m.text for m in History(Audience("other")).view(whole) if m.role == "assistant"] == ["Fixed."]
    assert not is_open(whole)
    assert logs.recent(str(project), 1)[0].title == "Named"

    # Read as it grows, a line at a time, it gives the same.
    growing, position, pieces = project / "growing.jsonl", {"path": "growing.jsonl"}, []
    for line in Path(start["path"]).read_bytes().splitlines(keepends=True):
        with growing.open("ab") as file:
            file.write(line)
        growth = logs.read(position, len(pieces), final=False)
        position, pieces = growth.position, [*pieces, *growth.messages]
    assert pieces == whole == logs.read(start, 0, final=True).messages
    with pytest.raises(NotFound):
        logs.start_of("../nothing")


def test_what_cannot_be_read_is_named(project):
    def entry(kind, content):
        return json.dumps({"type": kind, "uuid": "u", "message": {"content": content}})

    queued = {"type": "queued_command", "prompt": "Typed meanwhile", "commandMode": "prompt"}
    lines = [
        entry("user", [{"type": "text", "text": "Read it"}, {"type": "document"}]),
        "{damaged",
        entry("assistant", [{"type": "hologram"}]),
        entry("assistant", 3),
        json.dumps({"type": "attachment", "uuid": "a", "attachment": queued}),
    ]
    (project / "log.jsonl").write_text("\n".join(lines) + '\n{"half a line')
    logs = ClaudeLogs("claude", ClaudeProvider())
    prompt, *notes, steered = logs.read({"path": "log.jsonl"}, 0, final=True).messages
    assert prompt.text == "Read it\n\n[Left out, as only Claude Code can read it: document]"
    assert [type(note.parts[0]) for note in notes] == [Notice] * 3
    assert (steered.text, steered.automatic) == ("Typed meanwhile", False)
