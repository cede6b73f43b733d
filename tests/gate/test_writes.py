"""A write never damages what the model did not see, or saw in another form."""

from pathlib import Path

from tests.tools.calling import write

KEY = "sk-dummy-0123456789"


async def test_a_file_that_changed_must_be_read_again(bench):
    gate = bench("acceptEdits")
    for theirs in ("one\ntwo\nmine\n", "one\n"):
        write({"a": "one\ntwo\n"})
        await gate.call("read_file", path="a")
        write({"a": theirs})
        assert not (await gate.call("edit_file", path="a", old_string="one", new_string="1")).is_error
        assert "changed since" in (await gate.call("write_file", path="a", content="1\n2\n")).text
        assert gate.verdict.invalid and Path("a").read_text() == theirs.replace("one", "1")
        await gate.call("read_file", path="a")
        for content in ("1\n2\n", "3\n"):
            assert not (await gate.call("write_file", path="a", content=content)).is_error


async def test_unseen_lines_are_not_lost_after_a_resume_or_a_partial_read(bench):
    write({"a": "one\ntwo\n"})
    gate = bench(answers=["session"])
    await gate.call("read_file", path="a", limit=1)
    assert "from line 2" in (await gate.call("write_file", path="a", content="1\n")).text
    assert not gate.asked
    await gate.call("bash", command="cat a")
    resumed = bench("acceptEdits")
    resumed.messages = gate.messages
    write({"a": "one\ntwo\nmine\n"})
    assert "from line 3" in (await resumed.call("write_file", path="a", content="1\n")).text
    assert not (await resumed.call("write_file", path="a", content="1\nmine\n")).is_error


async def test_keys_line_ends_and_foreign_bytes_stay(bench):
    write({"a": b"\xef\xbb\xbfkey = " + KEY.encode() + b"\r\nname = caf\xe9\r\nport = 1\r\n"})
    gate, before = bench("acceptEdits", secrets=[KEY]), Path("a").read_bytes()
    assert KEY not in (await gate.call("read_file", path="a")).text
    result = await gate.call("write_file", path="a", content="key = [redacted]\nname = caf\ufffd\nport = 2\n")
    assert Path("a").read_bytes() == before.replace(b"= 1", b"= 2")
    assert "CRLF" in result.text and KEY not in result.diff
    await gate.call("edit_file", path="a", old_string="key = [redacted]", new_string="token = [redacted]")
    assert Path("a").read_bytes() == before.replace(b"= 1", b"= 2").replace(b"key", b"token")


async def test_always_saves_only_what_is_safe_to_save(bench):
    gate = bench(answers=["always"] * 3, secrets=[KEY])
    for command in ("mkdir a", "mkdir b", "rm -f *.pyc", f"touch {KEY}"):
        await gate.call("bash", command=command)
    assert [asked.savable for asked in gate.asked] == [True, False, False]
    assert gate.saved == ["bash(mkdir *)"]
