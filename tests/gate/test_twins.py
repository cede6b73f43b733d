"""The file tools can be trusted on each engine, whether it runs Veil's or its own."""

import re

import pytest

from tests.runtime.steps import run
from veil.testing import ENGINES, Call

KEY = "sk-dummy-0123456789abcdef"


@pytest.mark.parametrize("engine", ENGINES)
async def test_nothing_is_damaged_and_what_was_asked_for_is_found(chain, project, engine):
    files = {
        "form.txt": b"\xef\xbb\xbfone\r\ntwo\r\n",
        "stale.txt": b"one\n",
        "key.txt": f"key = {KEY}\ntwo\n".encode(),
        "latin.txt": b"caf\xe9\ntwo\n",
        "app/[id]/page.tsx": b"",
    }
    (project / "app/[id]").mkdir(parents=True)
    for name, data in files.items():
        (project / name).write_bytes(data)

    def write(path, content):
        if engine == "codex-cli":
            return Call.patch(f"*** Add File: {path}", *(f"+{line}" for line in content.splitlines()))
        return Call("write_file", path=path, content=content)

    def behind_its_back(seen):
        (project / "stale.txt").write_text("one\nmine\n")
        return write("stale.txt", "one\nthree\n")

    def middle(seen):
        return Call("read_file", path=re.search(r"saved in (\S+)", seen.results[-1])[1], offset=9999, limit=1)

    [model] = chain(
        [
            [Call("read_file", path=name) for name in list(files)[:4]],
            write("form.txt", "one\nthree\n"),
            behind_its_back,
            write("key.txt", "key = [redacted]\nthree\n"),
            write("latin.txt", "caf\ufffd\ntwo\n"),
            Call("edit_file", path="latin.txt", old_string="two", new_string="three"),
            Call("glob", pattern="app/[id]/page.tsx"),
            Call("bash", command="seq 20000"),
            middle,
            "Done.",
        ],
        engines=[engine],
        a={"api_key": KEY},
        mode="acceptEdits",
        permissions={"allow": ["bash(seq *)"]},
    )
    task, _ = await run()
    last, now = model.requests[-1], {name: (project / name).read_bytes() for name in files}
    assert (task.output, now["stale.txt"]) == ("Done.", b"one\nmine\n")
    changed = {name for name in files if b"three" in now[name]}
    assert all(now[name] == files[name].replace(b"two", b"three") for name in changed)
    assert all(now[name] == files[name] for name in files.keys() - changed - {"stale.txt"})
    made, advice = {
        "openai": ({"form.txt", "key.txt", "latin.txt"}, ["Read it again"]),
        "claude-cli": ({"form.txt"}, ["Read it again", "Use edit_file on text", "UTF-8"]),
        "codex-cli": ({"latin.txt"}, ["Read it again", "Use edit_file on text", "Use write_file"]),
    }[engine]
    assert changed == made and [text for text in advice if text not in last] == []
    assert last.results[-3].endswith("app/[id]/page.tsx") and last.results[-1].startswith("9999\t9999")
