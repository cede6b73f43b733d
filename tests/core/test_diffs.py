"""The diffs of the CLIs' own tools, read back as an editor's front end reads them."""

import pytest

from veil.core.diffs import hunks
from veil_engines.claude.reader import FrameReader
from veil_engines.claude.toolset import Toolset
from veil_engines.codex import patches


@pytest.mark.parametrize("text", ["a page\x0cbreak\u2028in one line\n", "no line end"])
def test_the_diff_of_a_new_file_gives_its_text_back(text):
    [change] = patches.changes("1", [{"path": "f", "kind": {"type": "add"}, "diff": text}])
    frame = {
        "type": "user",
        "message": {"content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]},
        "tool_use_result": {"type": "create", "filePath": "f", "content": text},
    }
    [result] = FrameReader("claude", Toolset.bare(), resumed=False).read(frame)
    assert [hunk.new for diff in (change.diff, result.diff) for hunk in hunks(diff)] == [text, text]
