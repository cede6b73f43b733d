"""Exports, and imports of those and of the CLIs' own sessions."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.cli.samples import PNG
from tests.support import configure
from veil.core.messages import Message, Notice, Reasoning, Text, ToolCall, ToolResult
from veil.core.sessions import SessionRecord
from veil.core.usage import Spend
from veil.runtime.stored import export
from veil.settings.providers import ClaudeProvider
from veil.testing import Call, Think, script
from veil_engines import child
from veil_engines.claude import launch
from veil_engines.codex import binary

PIECES = [
    "`",
    "```",
    "~~~",
    "\n",
    "\r",
    "# ",
    "<b>",
    "[a](b)",
    "![a](b)",
    "\\",
    "*",
    "x",
    " ",
    "\ud800",
    "&lt;",
]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def record_of(text):
    messages = (
        Message("user", (Text(text),), seq=1),
        Message(
            "assistant", (Reasoning(text), ToolCall(text, text, {text: text})), text, text, {"k": text}, seq=2
        ),
        Message("tool", (ToolResult(text, text, diff=text),), seq=4),
        Message("note", (Notice("switch", text),), seq=5),
    )
    facts = {"session_id": "a", "title": text, "agent": text, "cwd": text}
    return SessionRecord(**facts, external_session_id=None, spend=Spend(), messages=messages)


@given(texts)
def test_any_text_survives_json_and_stays_text_in_markdown(text):
    record = record_of(text)
    assert export.read_export(export.as_json(record).encode(), "x").messages == record.messages
    tokens = MarkdownIt().parse(export.as_markdown(record))
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h1", "h2", "h2", "h2", "h2"]
    assert {inner.type for token in tokens for inner in token.children or ()} <= {"text", "code_inline"}
    assert not any(token.type == "html_block" for token in tokens)


def test_an_export_comes_back_whole_and_once_and_goes_on(model, project, tmp_path, monkeypatch, cli):
    (project / "a.png").write_bytes(PNG)
    model.reply = script([Think("Hm."), Call("write_file", path="a", content="é\n")], "Written", "Again")
    session = cli("task", "Write", "--image", "a.png", "--json").json["session_id"]
    original = cli("sessions", "show", session, "--json").json
    path = tmp_path / "saved.json"
    cli("sessions", "export", session, "-o", path)
    assert path.read_text() == cli("sessions", "export", session, "--json").out
    assert "exists already" in cli("sessions", "export", session, "-o", path, status=2).err
    assert cli("sessions", "export", session).out.startswith("# Write\n")

    monkeypatch.chdir(tmp_path / "tmp")
    copy = cli("sessions", "import", path, "--json").json
    assert (copy["new"], copy["title"], copy["cwd"]) == (True, "Write", str(tmp_path / "tmp"))
    assert cli("sessions", "show", copy["session_id"], "--json").json["messages"] == original["messages"]
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-16")  # as PowerShell saves it
    assert cli("sessions", "import", path).out.strip() == copy["session_id"]
    cli("task", "More", "--continue")
    assert (len(model.requests[-1].images), len(model.requests[-1].results)) == (1, 1)
    assert cli("sessions", "import", path, "--again").out.strip() != copy["session_id"]


def document(*messages, **more):
    session = {"session_id": "a", "cwd": "/"}
    return json.dumps(
        {"format": "veil-session", "version": 1, "session": session, "messages": messages} | more
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# A Markdown export", "not a whole JSON export"),
        (document()[:-5], "not a whole JSON export"),
        ("[]", "not a Veil export"),
        (document(version=2), "Upgrade"),
        (document(session=None), "session"),
        (document(messages={}), "no list"),
        (document({"role": "king", "parts": []}), "messages[0].role"),
        (document({"role": "tool", "parts": []}), "do not make a tool message"),
        (document({"role": "user", "parts": [], "seq": 2**70}), "out of range"),
        (document({"role": "user", "parts": [], "created_at": float("nan")}), "out of range"),
        (document({"role": "note", "parts": [{"type": "summary", "text": "", "through": 9}]}), "earlier"),
        (document({"role": "user", "parts": [{"type": "image", "media_type": "", "data": "é"}]}), "image"),
        pytest.param("[" * 100_000, "nested", id="deep"),
        pytest.param(document(more=json.loads("[" * 300 + "]" * 300)), "nested", id="nested"),
    ],
)
def test_a_bad_export_is_refused_and_nothing_is_stored(text, words, project, home, cli):
    (project / "good.json").write_text(document())
    (project / "bad.json").write_text(text)
    said = cli("sessions", "import", "good.json", "bad.json", status=2).err
    assert said.startswith("veil: bad.json: ")
    assert words in said
    assert not (home / ".veil").exists()


def test_an_endless_file_is_refused(cli):
    assert "200 MB" in cli("sessions", "import", "/dev/zero", status=2).err


def test_a_providers_key_is_not_imported(model, project, cli):
    configure(providers={"a": model.provider(api_key="dummy-key-0123456789")})
    call = {"type": "tool_call", "id": "1", "name": "bash", "arguments": {"a": ["dummy-key-0123456789"]}}
    (project / "a.json").write_text(document({"role": "assistant", "parts": [call]}))
    session = cli("sessions", "import", "a.json").out.strip()
    assert '{"a": ["[redacted]"]}' in cli("sessions", "show", session, "--full").out


def test_the_users_claude_and_codex_sessions_go_on_with_another_engine(model, cli):
    """Neither CLI is among the providers."""
    model.reply = script("From Claude.", "From Codex.", "From Veil.", "Claude again.", "Codex again.")
    quiet = {"stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
    claude = ClaudeProvider(**model.provider("claude-cli"))
    env = child.environment({"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "dummy", **claude.env})
    subprocess.run([launch.binary(claude), "-p", "Begun in Claude"], env=env, **quiet)
    settings = {
        "model_provider": "own",
        "model_providers.own": f'{{name="own",base_url="{model.url}/v1"}}',
        "features.plugins": "false",
        "analytics.enabled": "false",
        "check_for_update_on_startup": "false",
    }
    flags = [f"--config={key}={value}" for key, value in settings.items()]
    subprocess.run([binary.find(), "exec", "--skip-git-repo-check", *flags, "Begun in Codex"], **quiet)

    found = {item["provider"]: item for item in cli("sessions", "import", "--json").json}
    assert {name: item["title"] for name, item in found.items()} == {
        "claude": "Begun in Claude",
        "codex": "Begun in Codex",
    }
    session = cli("sessions", "import", found["claude"]["external_id"][:8], "--from", "claude").out.strip()
    assert session in cli("sessions", "import", "--from", "claude").out
    both = cli("sessions", "import", "--all", "--json").json
    assert {item["title"]: item["new"] for item in both} == {"Begun in Claude": False, "Begun in Codex": True}
    assert len(cli("sessions", "list", "--json").json) == 2
    cli("task", "Go on", "--session", session)
    assert model.requests[-1].texts("assistant") == ["From Claude."]

    subprocess.run([launch.binary(claude), "-c", "-p", "More in Claude"], env=env, **quiet)
    resume = ["resume", found["codex"]["external_id"], "More in Codex"]
    subprocess.run([binary.find(), "exec", "--skip-git-repo-check", *flags, *resume], **quiet)
    ids = {item["title"]: item["session_id"] for item in both}
    for _ in range(2):
        grown = cli("sessions", "import", "--all", "--json").json
        assert {item["title"]: item["session_id"] for item in grown} == ids

    def texts(id):
        messages = cli("sessions", "export", id, "--json").json["messages"]
        return [part["text"] for message in messages for part in message["parts"] if part["type"] == "text"]

    begun, more = ["Begun in Claude", "From Claude."], ["More in Claude", "Claude again."]
    assert texts(session) == [*begun, "Go on", "From Veil.", *more]
    assert texts(ids["Begun in Codex"]) == ["Begun in Codex", "From Codex.", "More in Codex", "Codex again."]
    copy = cli("sessions", "import", found["claude"]["external_id"], "--again").out.strip()
    assert texts(copy) == begun + more
    assert "neither a file nor" in cli("sessions", "import", "zzzz", "--from", "claude", status=2).err
    assert "claude, codex" in cli("sessions", "import", "--from", "nobody", status=2).err
