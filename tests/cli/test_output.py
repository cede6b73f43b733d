"""Text on its way to a terminal."""

import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from veil.cli.describe import duration
from veil.core.messages import ToolCall, ToolResult
from veil.core.wording import call_line, one_line, printable, result_line


@given(
    st.lists(st.sampled_from(["\x1b", "[", "31", "m", "\r", "\n", "\ud800"]) | st.characters()).map("".join)
)
def test_no_control_survives(text):
    assert {c for c in printable(text) if unicodedata.category(c) in ("Cc", "Cs")} <= {"\n", "\t"}
    assert len(one_line(text, 10)) <= 10
    assert "\n" not in one_line(text, 10)


def test_ordinary_text_is_unchanged_and_controls_are_visible():
    assert printable("é 漢\t👩‍💻\n") == "é 漢\t👩‍💻\n"
    assert printable("\x1b[31mred\x1b[0m\r\nrm\rls \x1b[2J") == "red\nrm\\rls \\x1b[2J"


def test_calls_and_results_in_a_line():
    edit, bash = ToolCall("1", "edit_file", {"path": "/p/a.py"}), ToolCall("1", "bash", {"command": "a\nb"})
    assert (call_line(edit, "/p"), call_line(edit, "/p/a")) == ("edit_file(a.py)", "edit_file(/p/a.py)")
    assert call_line(bash) == "bash(a b)"
    assert (
        result_line(edit, ToolResult("1", "", diff="--- a\n+++ a\n@@ -1 +1,2 @@\n-x\n+y\n+++z\n")) == "+2 -1"
    )
    assert (
        result_line(bash, ToolResult("1", "a\n2 failed\n[Exit status 1]", True)) == "2 failed [Exit status 1]"
    )
    assert [duration(seconds) for seconds in (-1, 59.5, 7260)] == ["0 s", "1 min 0 s", "2 h 1 min"]
