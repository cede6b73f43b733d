"""read_file, write_file, edit_file and delete_file."""

import base64
import io
import os
import re
import resource
import tracemalloc
from pathlib import Path

import anyio
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from tests.tools.calling import write
from veil.core.diffs import unified
from veil.tools.edits import substitute

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@pytest.mark.parametrize(
    "saved", [b"one\ntwo \xc3\xa9\n", b"\xef\xbb\xbfone\r\ntwo \xc3\xa9\r\n", b"one\ntwo \xc3\xa9"]
)
async def test_a_file_reads_the_same_however_it_was_saved(call, saved):
    write({"a": saved})
    assert await call("read_file", path="a") == "1\tone\n2\ttwo é"


async def test_following_the_offsets_gives_every_line_once(call):
    lines = [f"line {number} " + "x" * (number % 200) for number in range(1, 5001)]
    write({"a": "\n".join(lines)})
    seen, offset = [], 1
    while offset:
        page = await call("read_file", path="a", offset=offset)
        assert len(page) < 56_000
        seen += re.findall(r"^\d+\t(.*)", page, re.MULTILINE)
        offset = (more := re.search(r"offset=(\d+)", page)) and int(more[1])
    assert seen == lines
    assert (await call("read_file", path="a", offset=200, limit=1)).startswith("200\tline 200 \n[")
    assert "ends before line 5001" in await call.error("read_file", path="a", offset=5001)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("length", range(3998, 4005))
async def test_a_long_line_is_cut_and_the_next_is_whole(call, length, end):
    write({"a": "x" * length + f"{end}next{end}"})
    first, second = (await call("read_file", path="a")).split("\n")
    assert first == "1\t" + "x" * min(length, 4000) + (" [line cut at 4000 bytes]" if length > 4000 else "")
    assert second == "2\tnext"


async def test_a_huge_file_is_read_in_little_memory_and_not_edited(call):
    with Path("big").open("wb") as file:
        file.write(b"x" * 5000)
        file.seek(100 << 20)
        file.write(b"\nlast\n")
    tracemalloc.start()
    page = await call("read_file", path="big")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert page.endswith("\n2\tlast") and peak < 10 << 20
    assert "32 MiB" in await call.error("edit_file", path="big", old_string="last", new_string="x")


async def test_images_are_known_by_their_bytes(call):
    write({"cut.png": PNG, "text.png": "GIF89a is a format"})
    Image.new("RGB", (2, 2)).save("shot.jpg", "PNG")
    Image.new("RGB", (200, 9000)).save("tall.png")
    (image,) = (await call.output("read_file", path="shot.jpg")).images
    assert (image.media_type, base64.b64decode(image.data)) == ("image/png", Path("shot.jpg").read_bytes())
    (image,) = (await call.output("read_file", path="tall.png")).images
    assert Image.open(io.BytesIO(base64.b64decode(image.data))).height < 8000
    assert "cut short" in await call.error("read_file", path="cut.png")
    assert await call("read_file", path="text.png") == "1\tGIF89a is a format"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing", "does not exist"),
        ("folder", "is a folder"),
        ("fifo", "not a regular file"),
        ("/dev/zero", "not a regular file"),
        ("wide", "UTF-16"),
        ("loop", "symbolic links"),
        ("a\0b", "null"),
        ("\ud800", "path|surrogate"),
        ("~nobody-at-all/a", "home"),
        ("x" * 5000, "too long"),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_what_is_not_a_text_file_gets_its_cause(call, path, cause):
    write({"folder/a": "", "wide": "text".encode("utf-16")})
    os.mkfifo("fifo")
    Path("loop").symlink_to("loop")
    assert re.search(cause, await call.error("read_file", path=path))
    assert re.search(cause, await call.error("edit_file", path=path, old_string="a", new_string="b"))


async def test_writing_keeps_the_mode_and_the_symlink(call):
    write({"real/run.sh": "old\n"})
    Path("real/run.sh").chmod(0o751)
    Path("link").symlink_to("real/run.sh")
    output = await call.output("write_file", path="link", content="new\n")
    assert output.diff == "--- link\n+++ link\n@@ -1,1 +1,1 @@\n-old\n+new\n"
    assert Path("link").is_symlink() and Path("real/run.sh").read_text() == "new\n"
    assert Path("real/run.sh").stat().st_mode & 0o777 == 0o751

    await call("delete_file", path="link")
    assert not Path("link").is_symlink() and Path("real/run.sh").exists()
    await call("write_file", path="~/new/deep/file", content="é")
    assert (Path.home() / "new/deep/file").read_bytes() == "é".encode()


async def test_only_regular_files_are_overwritten_or_deleted(call):
    os.mkfifo("fifo")
    Path("folder").mkdir()
    Path("loop").symlink_to("loop")
    for path in ("fifo", "folder"):
        await call.error("write_file", path=path, content="x")
        await call.error("delete_file", path=path)
    await call.error("write_file", path="loop", content="x")
    await call.error("write_file", path="new/", content="x")
    assert sorted(path.name for path in Path().iterdir()) == ["fifo", "folder", "loop"]


async def test_a_write_that_fails_halfway_leaves_the_old_file(call):
    write({"a": "old"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
    try:
        message = await call.error("write_file", path="a", content="x" * (3 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in message
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a": "old"}


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\nc", "a\nb", "a\nx\nb", b"\xef\xbb\xbfa\r\nx\r\nb\r\nc"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\n", "a\nb\nC\n", b"a\r\nb\nC\r\nd\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "\nc", b"a\r\nc\r\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"caf\xe9\nx = 1\n", "x = 1", "x = 2", b"caf\xe9\nx = 2\n"),
        (b"caf\xe9 = 1\n", "caf\ufffd = 1", "caf\ufffd = 2", b"caf\xe9 = 2\n"),
        (b"a.*\x0c\n", ".*", r"\1\g<0>", b"a\\1\\g<0>\x0c\n"),
    ],
)
async def test_an_edit_leaves_every_other_byte(call, before, old, new, after):
    write({"a": before})
    tool, arguments = call.get("edit_file"), {"path": "a", "old_string": old, "new_string": new}
    preview = await tool.preview(arguments, call.context)
    assert Path("a").read_bytes() == before
    assert (await call.output("edit_file", **arguments)).diff.encode() == preview.encode()
    assert Path("a").read_bytes() == after


async def test_an_unclear_edit_changes_nothing(call):
    write({"a": b"\tone\nsame\nsame\nzzz \xe9 \xe8"})

    async def refused(old, new="x"):
        return await call.error("edit_file", path="a", old_string=old, new_string=new)

    assert "lines 2 and 3" in await refused("same")
    assert "more than once" in await refused("zz")
    assert "spaces, tabs" in await refused("    one")
    assert "not in the file" in await refused("two")
    assert "nothing to change" in await refused("one", "one")
    assert "which to keep" in await refused("\ufffd \ufffd", "\ufffd")
    assert "old_string" in await refused("")
    assert "2 places" in await call(
        "edit_file", path="a", old_string="same", new_string="x", replace_all=True
    )
    assert Path("a").read_bytes() == b"\tone\nx\nx\nzzz \xe9 \xe8"


async def test_replacing_all_in_a_long_file(call):
    write({"a": "old\n" + "line\n" * 50_000 + "old\n"})
    output = await call.output("edit_file", path="a", old_string="old", new_string="new", replace_all=True)
    assert re.findall("^[-+]\\w+", output.diff, re.MULTILINE) == ["-old", "+new", "-old", "+new"]
    huge = {"old_string": "line", "new_string": "x" * 1_000_000, "replace_all": True}
    assert "32 MiB" in await call.error("edit_file", path="a", **huge)


async def test_edits_side_by_side_all_land(call):
    write({"a": "".join(f"<{number}>" for number in range(20))})
    async with anyio.create_task_group() as group:
        for number in range(20):
            group.start_soon(
                lambda n=number: call("edit_file", path="a", old_string=f"<{n}>", new_string=".")
            )
    assert Path("a").read_text() == "." * 20


TEXT = st.text("ab\n", max_size=12)


@given(TEXT, TEXT, TEXT, TEXT)
def test_a_crlf_file_is_edited_like_its_lf_twin(head, old, new, tail):
    old, text = f"<{old}>", f"{head}<{old}>{tail}"
    assume("\n" in text)
    edited, _ = substitute(text.replace("\n", "\r\n"), old, new, everywhere=False)
    assert edited == text.replace(old, new).replace("\n", "\r\n")


@given(st.data())
def test_applying_a_diff_gives_the_new_text(data):
    old = [f"{number}\n" for number in range(data.draw(st.integers(0, 40)))]
    new = list(old)
    for at in data.draw(st.lists(st.integers(0, 40), max_size=4)):
        new[at : at + data.draw(st.integers(0, 2))] = ["x\n"] * data.draw(st.integers(0, 2))
    patched = list(old)
    hunks = re.findall(r"@@ -\d+,(\d+) \+(\d+),(\d+) @@\n([^@]*)", unified("a", "".join(old), "".join(new)))
    for removed, start, added, body in hunks:
        at, lines = int(start) - (added != "0"), body.splitlines(keepends=True)
        assert patched[at : at + int(removed)] == [line[1:] for line in lines if line[0] != "+"]
        patched[at : at + int(removed)] = [line[1:] for line in lines if line[0] != "-"]
    assert patched == new
