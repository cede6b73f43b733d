"""/diff, /undo, /redo, /rewind and /review, as a user types them."""

from pathlib import Path

import pytest

from tests.chat.seat import DOWN, chat
from tests.workspace.support import bash, sh, tree
from veil.app import open_runtime
from veil.cli.chat.piped import converse
from veil.cli.flags import SessionFlags
from veil.core.tasks import TurnOptions
from veil.testing import ENGINES, Call, Fail


async def piped(*lines):
    async with open_runtime() as runtime:
        return await converse(runtime, SessionFlags(), TurnOptions(), iter(lines))


async def test_diff_undo_redo_and_a_rewind_that_asks_what_goes_back(chain):
    chain([bash("echo first > a"), "One.", bash("echo second | tee a b"), "Two."])
    async with chat() as seat:
        await seat.do("/diff", "There are no changes to files.")
        await seat.do("/undo", "no changes to files to undo")
        await seat.do("one", "One.")
        await seat.do("two", "Two.")
        await seat.do("/diff", "a modified, +1 -1")
        assert (seat.colour_of("-first"), seat.colour_of("+second")) == ("red", "green")
        await seat.do("/diff all", "a added, +1 -0")
        sh("echo user > b")
        await seat.do("/undo", "Later changes to b conflict")
        await seat.do("/undo --force", "The undo changed 2 files")
        assert sh("cat *") == b"first\n"
        await seat.do("/redo", "The redo changed 2 files")
        assert sh("cat *") == b"second\nuser\n"
        await seat.send("/rewind", "Changed: a, b. What goes back?")
        await seat.do(DOWN + DOWN, "The rewind changed 2 files")
        assert sh("cat *") == b"first\n" and "Rewound" not in seat.text
        await seat.do("/rewind 2 both", "Rewound to before “one”.")
        assert tree() == {}


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_reviewer_reads_cannot_write_and_is_heard(chain, capsys, engine):
    edit = Call("write_file", path="other", content="mine")
    if engine == "codex-cli":
        edit = Call.patch("*** Add File: other", "+mine")
    a, b = chain(
        [bash("echo 'two = 1 - 1' > app.py"), "Written.", "Mended."],
        [bash("cat app.py"), bash("echo mine > app.py"), edit, "app.py:1 subtracts."],
        engines=["openai", engine],
    )
    assert await piped("Write two", "/review", "Mend it") == 0
    assert "+two = 1 - 1" in b.requests[0].prompt and "Write two" in b.requests[0].prompt
    assert "1 - 1" in b.requests[-1].results[0] and sh("cat *") == b"two = 1 - 1\n"
    assert capsys.readouterr().out == "Written.\napp.py:1 subtracts.\nMended.\n"
    assert "had b review" in a.requests[-1] and "app.py:1 subtracts." in a.requests[-1]


async def test_a_review_that_cannot_be_had_leaves_no_trace(chain, capsys):
    a, _ = chain([bash("touch a"), "Done.", "Still here."], [Fail(401)])
    await piped("/review", "go", "/review nope", "/review b", "/rewind 1 nonsense", "more")
    said = capsys.readouterr().err
    assert all(words in said for words in ("nothing to review", "nope", "b could not log in", "from 1 to 1"))
    assert a.requests[-1].texts("user") == ["go", "more"]


async def test_the_users_own_review_command_keeps_its_name(chain, home):
    a, b = chain([bash("touch a"), "Done.", "By the book."], ["Fine."])
    Path(home, ".claude/commands").mkdir(parents=True)
    Path(home, ".claude/commands/review.md").write_text("Check our house style.")
    assert await piped("go", "/review", "/review b") == 0
    assert "house style" in a.requests[-1] and len(b.requests) == 1
