"""What is on stdin and stdout when the other side is no well-behaved editor."""

import json
import subprocess
import sys

from tests.settings.conftest import nothing_listens  # noqa: F401
from tests.support import VEIL
from veil.process.wire import MESSAGE_BYTES


def request(id, method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params})


def test_bad_lines_and_no_provider_get_answers(nothing_listens, project, tmp_path, home):  # noqa: F811
    broken = tmp_path / "broken"
    (broken / ".veil").mkdir(parents=True)
    (broken / ".veil/settings.json").write_text("{ not json")
    lines = [
        "\ufeff" + request(1, "initialize", protocolVersion=99),
        *("", "not json", "[" * 100_000, "[]", '{"id": 7, "error": "text"}', "x" * (MESSAGE_BYTES + 5)),
        request(2, "session/new"),
        request(3, "no/such"),
        request(4, "session/new", cwd=str(broken), mcpServers=[]),
        request(5, "session/list", cursor="-1"),
        request(6, "session/new", cwd=str(project), mcpServers=[]),
    ]
    process = subprocess.Popen([*VEIL, "acp"], stdin=-1, stdout=-1, stderr=-1, text=True)
    process.stdin.write("\r\n".join([*lines, ""]))
    process.stdin.flush()
    answers = [json.loads(process.stdout.readline()) for _ in range(len(lines) - 1)]
    process.terminate()  # with stdin still open
    assert process.wait() == 130
    rest, log = process.communicate()
    assert not rest and "Traceback" not in log

    assert [a["error"]["code"] for a in answers if a["id"] is None] == [-32700] * 2 + [-32600] * 3
    by_id = {answer["id"]: answer.get("error") or answer["result"] for answer in answers}
    assert by_id[1]["protocolVersion"] == 1
    assert [by_id[id]["code"] for id in (2, 3, 5)] == [-32602, -32601, -32602]
    assert "settings.json" in by_id[4]["message"]
    assert by_id[6]["data"] == {"kind": "settings"} and "provider" in by_id[6]["message"]


def test_nothing_else_reaches_the_wire(tmp_path):
    program = """
import anyio, os
from veil.process.wire import Wire

async def main():
    wire = Wire()
    print("from a user's tool")
    os.system("cat; echo from a child")
    async for line in wire:
        await wire.write(line.upper() + "\\ud83d\\n")

anyio.run(main)
"""
    (tmp_path / "in").write_text("a line\n")
    with (tmp_path / "in").open() as file:
        done = subprocess.run([sys.executable, "-c", program], stdin=file, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("A LINE\n?\n", "from a user's tool\nfrom a child\n")
