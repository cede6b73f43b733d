"""`/name arguments`."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from tests.inherited.planting import document, plant, plugin
from veil.settings import templates
from veil.settings.loading import load


def pieces(prompt):
    found = templates.find(load(Path()), prompt)
    return found and templates.expand(found.skill, found.arguments, Path.cwd(), "s1")


@pytest.mark.parametrize(
    ("name", "text", "prompt", "expected"),
    [
        (".claude/commands/fix.md", "Fix $ARGUMENTS now", "/fix 42\n'a b'", "Fix 42\n'a b' now"),
        (
            ".claude/commands/fix.md",
            "$1, $0, $ARGUMENTS[1], $5, \\$0",
            "/fix a 'b c'",
            "b c, a, b c, $5, \\$0",
        ),
        (".claude/commands/fix.md", "Fix it", "/fix what's new", "Fix it\n\nARGUMENTS: what's new"),
        (".claude/commands/fix.md", "$0", "/fix '$ARGUMENTS'", "$ARGUMENTS"),
        (".claude/commands/fix.md", document("$b $a", arguments="[a, b]"), "/fix 1 2", "2 1"),
        (".claude/commands/git/fix.md", "In ${CLAUDE_SESSION_ID}", "/git:fix", "In s1"),
        (".claude/commands/git/fix.md", "Short", "/fix", "Short"),
        ("~/.claude/skills/fix/SKILL.md", document("Mine", disable_model_invocation="true"), "/fix", "Mine"),
        ("~/.codex/prompts/fix.md", "$1 $FILE $$ !`ls`", "/prompts:fix a FILE='b c'", "a b c $ !`ls`"),
        (".veil/commands/fix.md", "Own", "/fix", "Own"),
        (".claude/commands/fix.md", "Fix", "/usr/bin/fix is missing", None),
        (".claude/commands/fix.md", "Fix", "Run /fix", None),
        (".claude/skills/fix/SKILL.md", document(user_invocable="false"), "/fix", None),
    ],
)
def test_what_a_prompt_stands_for(name, text, prompt, expected):
    plant({name: text})
    found = pieces(prompt)
    assert (found and "".join(piece.text for piece in found)) == expected
    assert not any(piece.is_command for piece in found or ())


def test_a_plugins_command_knows_its_folder(home):
    plant(plugin({"commands/go.md": "${CLAUDE_PLUGIN_ROOT}/x"}))
    assert pieces("/kit:go") is None
    plant({"~/.claude/settings.json": {"enabledPlugins": {"kit@market": True}}})
    assert pieces("/kit:go")[0].text == f"{home}/.claude/plugins/cache/market/kit/1.0.0/x"


@examples(max_examples=40)
@given(st.text("a '\"$`\\;!()*", min_size=1, max_size=8).map(lambda text: f"a{text}a"))
def test_an_argument_stays_text_in_a_shell_line(argument):
    plant({".claude/commands/say.md": """$ARGUMENTS !`printf '%s\\n' '$ARGUMENTS' "$ARGUMENTS"`"""})
    (line,) = (piece.text for piece in pieces(f"/say {argument}") if piece.is_command)
    printed = subprocess.run(["bash", "-c", line], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [argument, argument]
