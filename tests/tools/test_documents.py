"""PDFs, notebooks, near misses, and pages that follow the window."""

import json
import os
import tracemalloc
from pathlib import Path

from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from tests.tools.calling import Caller, write
from veil.tools.ripgrep import LARGE_BYTES


def pdf(path, *pages, password=None):
    def named(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = named(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(200, 200), StreamObject()
        content.set_data(f"BT /F 12 Tf 10 100 Td ({text}) Tj ET".encode())
        page.update(named(Resources=named(Font=named(F=font))))
        page.replace_contents(content)
    if password:
        writer.encrypt(password)
    writer.write(path)


async def test_a_pdf_gives_its_text_by_page(call):
    pdf("a.pdf", "First", "Second", "")
    pdf("locked.pdf", "First", password="secret")
    write({"cut.pdf": Path("a.pdf").read_bytes()[:100]})
    text = await call("read_file", path="a.pdf", offset=2, limit=1)
    assert text == "[Page 2 of 3]\nSecond\n[The PDF goes on. Continue with offset=3.]"
    assert "scan" in await call("read_file", path="a.pdf", offset=3)
    assert "password" in await call.error("read_file", path="locked.pdf")
    assert "cannot be read as a PDF" in await call.error("read_file", path="cut.pdf")
    os.truncate("cut.pdf", 300 << 20)
    assert "over 256 MiB" in await call.error("read_file", path="cut.pdf")


async def test_a_notebook_is_read_and_edited_as_cells(call):
    picture = {"output_type": "display_data", "data": {"image/png": "A" * 5000}, "metadata": {}}
    cell = {"cell_type": "code", "execution_count": 1, "metadata": {}, "outputs": [picture]}
    cells = [cell | {"id": "a", "source": ['x = "é"\n', "y = 2"]}, cell | {"id": "b", "source": ["plot()"]}]
    book = {"cells": cells, "metadata": {"kept": 1}, "nbformat": 4, "nbformat_minor": 5}
    write({"n.ipynb": json.dumps(book, indent=1, ensure_ascii=False) + "\n"})
    text = await call("read_file", path="n.ipynb")
    assert '<cell id="a" type="code">\n2\tx = "é"' in text and "[image/png]" in text and "AAAA" not in text
    await call("edit_file", path="n.ipynb", old_string='"é"\ny', new_string='"é"\nz')
    cells[0] |= {"source": ['x = "é"\n', "z = 2"], "outputs": [], "execution_count": None}
    assert Path("n.ipynb").read_text() == json.dumps(book, indent=1, ensure_ascii=False) + "\n"
    await call(
        "notebook_edit",
        path="n.ipynb",
        cell_id="a",
        new_source="# T",
        cell_type="markdown",
        edit_mode="insert",
    )
    await call("notebook_edit", path="n.ipynb", cell_id="cell-0", edit_mode="delete")
    after = json.loads(Path("n.ipynb").read_text())["cells"]
    assert after[0]["source"] == ["# T"] and "outputs" not in after[0] and after[1] == cells[1]
    assert "Its cells are" in await call.error("notebook_edit", path="n.ipynb", cell_id="z", new_source="")


async def test_a_near_miss_says_how_it_differs(call):
    write({"a.md": "one\nsay \u201chi\u201d\n\tend\n", "Shot 1\u202fPM.txt": "", "app/[id]/page.tsx": ""})
    for old, words in {
        'say "hi"': "line 2. It has '\u201c' (U+201C LEFT DOUBLE QUOTATION MARK) where you wrote '\"'",
        "    end": "spaces, tabs",
        "ONE": "upper and lower case",
        "1\tone": "line numbers",
        "one\nother": "differs from line 2",
    }.items():
        assert words in await call.error("edit_file", path="a.md", old_string=old, new_string="x")
    assert "NARROW NO-BREAK SPACE" in await call.error("read_file", path="Shot 1 PM.txt")
    assert await call("glob", pattern="app/[id]/page.tsx") == "app/[id]/page.tsx"


async def test_pages_fit_a_small_window(children):
    write({"long": "".join(f"line {number} of the file\n" for number in range(1500))})
    call = Caller(children, result_limit=lambda: 3000)
    for text in (await call("read_file", path="long"), await call("grep", pattern="line")):
        assert 2000 < len(text) <= 3000 and "Continue with offset=" in text


async def test_grep_shows_the_match_in_a_long_line_and_takes_a_huge_one_in_pieces(call):
    write(
        {
            "min.js": "x" * 9000 + "needle" + "y" * 9000,
            "huge": "a\n" + "x" * LARGE_BYTES * 2 + "needley\nneedle\n",
        }
    )
    tracemalloc.start()
    lines = (await call("grep", pattern="needle")).splitlines()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [line.split(":")[:2] for line in lines] == [["huge", "2"], ["huge", "3"], ["min.js", "1"]]
    assert "xneedley" in lines[0] and "xneedley" in lines[2] and max(map(len, lines)) < 600
    assert peak < LARGE_BYTES
