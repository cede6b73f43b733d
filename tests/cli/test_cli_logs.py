"""Imports of the CLIs' logs that were edited, damaged or past a limit."""

import json

import pytest

from veil.core.messages import user_message
from veil.settings.providers import ClaudeProvider
from veil_engines import session_log
from veil_engines.claude.ui_logs import ClaudeLogs

ID = "0199c2e4-0000-7000-8000-000000000000"
DEEP = '{"a":' + "[" * 600 + "]" * 600 + "}"


class Claude:
    path = f".claude/projects/p/{ID}.jsonl"
    start = ({"type": "user", "uuid": "u", "parentUuid": None, "cwd": "/", "message": {"content": "First"}},)
    odd = ({"type": "user", "uuid": "o", "parentUuid": [1], "message": {"content": "Odd"}},)

    def said(self, text):
        return {"type": "assistant", "uuid": "a", "message": {"content": text, "model": 7}}

    def call(self, arguments):
        return self.said([{"type": "tool_use", "id": "c", "name": "f", "input": json.loads(arguments)}])


class Codex:
    path = f".codex/sessions/2026/01/01/rollout-a-{ID}.jsonl"
    start = (
        {"type": "session_meta", "payload": {"cwd": 7, "source": "cli"}},
        {"type": "event_msg", "payload": {"type": "user_message", "message": "First"}},
        {
            "type": "response_item",
            "payload": {"type": "message", "role": "user", "content": [{"text": "First"}]},
        },
    )
    odd = ({"type": "event_msg", "payload": {"type": "token_count", "info": "x", "rate_limits": [1]}},)

    def said(self, text):
        return {"type": "response_item", "payload": {"type": "message", "role": "assistant", "content": text}}

    def call(self, arguments):
        item = {"type": "function_call", "call_id": 7, "name": "f", "arguments": arguments}
        return {"type": "response_item", "payload": item}


def lines(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


@pytest.fixture(params=[Claude(), Codex()], ids=["claude", "codex"])
def kind(request):
    return request.param


@pytest.fixture
def imported(kind, cli, home):
    """Saves the log, imports it, and gives the text of each part in the session."""

    def imported(text):
        (home / kind.path).parent.mkdir(parents=True, exist_ok=True)
        (home / kind.path).write_text(text)
        session = cli("sessions", "export", cli("sessions", "import", ID).out.strip(), "--json").json
        return [part.get("text") for message in session["messages"] for part in message["parts"]]

    return imported


def test_blank_lines_are_nothing_and_a_last_line_counts_once_it_is_whole(kind, imported):
    text = "\n" + lines(*kind.start) + "  \r\n" + lines(kind.said("Last"))
    assert imported(text[:-2]) == ["First"]
    assert imported(text[:-1]) == ["First", "Last"]
    assert imported(text + lines(kind.said("More"))) == ["First", "Last", "More"]


def test_lines_that_cannot_be_read_cost_one_note(kind, imported, monkeypatch):
    monkeypatch.setattr(session_log, "MAX_LINE", 5000)
    bad = lines(kind.said("x" * 3_000_000), kind.said(json.loads(DEEP))) + "junk\n" * 100
    first, note, last = imported(lines(*kind.start) + bad + lines(kind.said("y" * 4800)))
    assert (first, last) == ("First", "y" * 4800)
    assert "over 64 MiB a line or over 200 levels" in note


def test_deep_arguments_and_values_of_another_type_stop_no_import(kind, imported):
    texts = imported(lines(*kind.start, *kind.odd, kind.said("Last"), kind.call(DEEP)))
    assert texts[0] == "First" and "Last" in texts


def test_what_is_added_to_a_transcript_with_no_last_line_end_starts_a_line(project):
    (log := project / "log.jsonl").write_text(lines(*Claude.start).strip())
    logs = ClaudeLogs("claude", ClaudeProvider())
    logs.append(logs.read({"path": str(log)}, 0, final=True).position, [user_message("Next")], project)
    assert [m.text for m in logs.read({"path": str(log)}, 0, final=True).messages] == ["First", "Next"]
