"""list_dir, glob and grep, on the real ripgrep."""

import os
import re
from pathlib import Path

import pytest

from tests.tools.calling import Caller, write


@pytest.fixture(autouse=True)
def tree(project):
    write(
        {
            ".gitignore": "build/\ngenerated.py\n",
            ".git/config": "needle\n",
            ".env": "needle secret\n",
            "build/out.py": "needle\n",
            "generated.py": "needle\n",
            "src/a.py": "one\nneedle\nthree\n",
            "src/deep/b.ts": b"\xef\xbb\xbfNeedle\r\nneedle\r\n",
            "blob.bin": b"\0needle\n",
        }
    )
    os.mkfifo("fifo")


async def test_glob(call):
    assert await call("glob", pattern="*.py") == "src/a.py"
    assert await call("glob", pattern="src/**/*.{py,ts}") == "src/a.py\nsrc/deep/b.ts"
    assert await call("glob", pattern=f"{Path.cwd()}/src/*") == "src/a.py"
    assert await call("glob", pattern="**/*") == ".env\n.gitignore\nblob.bin\nsrc/a.py\nsrc/deep/b.ts"
    assert await call("glob", pattern="*", path="build") == "build/out.py"
    assert await call("glob", pattern="./*.py") == "No files match. Files that .gitignore names are left out."
    assert "`path`" in await call.error("glob", pattern="../*")
    assert "cannot be used" in await call.error("glob", pattern="{1..99999999}")


async def test_grep(call):
    assert await call("grep", pattern="needle$") == "src/a.py:2:needle\nsrc/deep/b.ts:2:needle"
    assert await call("grep", pattern="^needle", glob="*.ts", ignore_case=True, output_mode="count") == (
        "src/deep/b.ts:2"
    )
    assert await call("grep", pattern="needle", glob="!*.{ts,py}", output_mode="files_with_matches") == ".env"
    assert await call("grep", pattern="ne(?=edle)", path="src/a.py", context=1) == (
        "src/a.py-1-one\nsrc/a.py:2:needle\nsrc/a.py-3-three"
    )
    assert await call("grep", pattern="one.needle", multiline=True) == "src/a.py:1:one\nsrc/a.py:2:needle"
    assert await call("grep", pattern="--files") == "No matches."
    assert "unclosed group" in await call.error("grep", pattern="(")
    assert "null" in await call.error("grep", pattern="\0")
    assert "not a file or folder" in await call.error("grep", pattern="x", path="fifo")
    assert "does not exist" in await call.error("grep", pattern="x", path="missing")


async def test_ignore_files_count_as_they_do_for_git(call, project):
    assert await call("glob", pattern="*.py", include_ignored=True) == "build/out.py\ngenerated.py\nsrc/a.py"
    write({"../.gitignore": "*.py"})
    assert await call("glob", pattern="*.py") == "src/a.py"
    (project.parent / ".gitignore").unlink()
    (project / ".git").rename(project.parent / "no-repository")
    assert await call("grep", pattern="needle", glob="*.py") == "src/a.py:2:needle"


async def test_odd_names_and_lines(call):
    write({"-": "odd\n", "--pre=x": "odd\n", "a b:1": b"odd \xe9\n", "long": "odd" + "x" * 1_000_000})
    *lines, long = (await call("grep", pattern="odd")).split("\n")
    assert lines == ["./-:1:odd", "--pre=x:1:odd", "a b:1:1:odd \ufffd"]
    assert long.startswith("long:1:oddxx") and len(long) < 600


async def test_pages_of_matches_join_up(call):
    write({f"many/{number:02}": "hit\n" * 7 for number in range(30)})
    seen, offset = [], 0
    while offset is not None:
        page = await call("grep", pattern="hit", limit=70, offset=offset)
        seen += re.findall("^many.*", page, re.MULTILINE)
        offset = (more := re.search(r"210 matching lines in 30 files.*offset=(\d+)", page)) and int(more[1])
    assert seen == [f"many/{number:02}:{line}:hit" for number in range(30) for line in range(1, 8)]


async def test_list_dir(call):
    Path("src/link").symlink_to("a.py")
    assert await call("list_dir", path="src") == "a.py\ndeep/\nlink -> a.py"
    write({f"many/{number:03}": "" for number in range(201)})
    assert (await call("list_dir", path="many")).endswith(
        "199\n[201 entries in all. Continue with offset=200.]"
    )
    assert await call("list_dir", path="many", offset=200) == "200"
    assert "Not a directory" in await call.error("list_dir", path=".env")


async def test_a_hidden_file_shows_nowhere(children, project):
    call = Caller(children, hidden=lambda path: path == project / ".env")
    Path("alias").symlink_to(".env")
    Path("here").symlink_to(".")
    for path in (".", "alias", "here", "src/.."):
        assert await call("grep", pattern="secret", path=path) == "No matches."
    assert ".env" not in await call("glob", pattern="*") + await call("list_dir", path="here")
