"""A scripted Chat Completions server that has each conversation read some files, and then answers.

`veil.testing.ScriptedModel` decodes every request, which at 1,000 steps costs more than any client does.
This one looks only at the end of a request, and checks the whole of the last.
"""

import json
import re
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Any

ANSWER = ("Every ", "file ", "has ", "been ", "read.")
NAME = "scripted"

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_CALL_ID = re.compile(rb"call_(\d{5})")


def file_lines(number: int) -> list[str]:
    """2 KB. Each file differs, since Veil stops an agent that keeps getting the same result."""
    return [f"file {number:05} line {line:02} {'lorem ipsum dolor sit amet ' * 2}"[:63] for line in range(32)]


def write_files(folder: Path, count: int) -> None:
    for number in range(1, count + 1):
        (folder / f"{number}.txt").write_text("\n".join(file_lines(number)) + "\n")


@dataclass
class Script:
    reads: int
    tool: str = "read_file"
    answer: Sequence[str] = ANSWER
    """Its chunks."""
    asked: Callable[[int], None] = lambda reads: None
    """Called as each request arrives, with the number of reads that it answers."""
    url: str = ""

    def __post_init__(self) -> None:
        self.endings: list[bool] = []
        """For each conversation that got the answer, whether its last request held every file, whole."""

    def reply(self, body: bytes) -> bytes:
        last = _CALL_ID.match(body, max(0, body.rfind(b"call_")))
        done = int(last[1]) if last else 0
        self.asked(done)
        if done < self.reads:
            return _stream(self._call(done + 1), "tool_calls", len(body))
        self.endings.append(self._is_whole(json.loads(body)["messages"]))
        return _stream([{"content": chunk} for chunk in self.answer], "stop", len(body))

    def _call(self, number: int) -> list[dict[str, Any]]:
        named = {"name": self.tool, "arguments": ""}
        opening = {"id": f"call_{number:05}", "type": "function", "function": named}
        pieces: list[dict[str, Any]] = [
            {"function": {"arguments": piece}} for piece in ('{"path"', ': "', str(number), '.txt"}')
        ]
        return [{"tool_calls": [{"index": 0, **piece}]} for piece in (opening, *pieces)]

    def _is_whole(self, messages: list[dict[str, Any]]) -> bool:
        results = [str(message["content"]) for message in messages if message["role"] == "tool"]
        return len(results) == self.reads and all(
            line in result for number, result in enumerate(results, 1) for line in file_lines(number)
        )


def _stream(deltas: Sequence[dict[str, Any]], reason: str, size: int) -> bytes:
    """A call makes eight chunks: the role, five deltas, the finish reason and the usage."""
    common = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": NAME}
    steps = [({"role": "assistant"}, None), *((delta, None) for delta in deltas), ({}, reason)]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]} for delta, finish in steps
    ]
    usage = {"prompt_tokens": size // 4, "completion_tokens": 8, "total_tokens": size // 4 + 8}
    chunks.append({"choices": [], "usage": usage})
    events = [*(f"data: {json.dumps(common | chunk)}\n\n".encode() for chunk in chunks), b"data: [DONE]\n\n"]
    return b"".join([_HEAD, *(b"%x\r\n%s\r\n" % (len(event), event) for event in (*events, b""))])


class _Server(ThreadingTCPServer):
    request_queue_size = socket.SOMAXCONN
    daemon_threads = True


@contextmanager
def serving(script: Script) -> Iterator[Script]:
    """Serve on loopback at `script.url`, from threads of this process."""

    class Handler(StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(ConnectionError):
                while body := self.rfile.read(self.content_length()):
                    self.wfile.write(script.reply(body))

        def content_length(self) -> int:
            length = 0
            while line := self.rfile.readline().strip().lower():
                if line.startswith(b"content-length:"):
                    length = int(line.partition(b":")[2])
            return length

    with _Server(("127.0.0.1", 0), Handler) as server:
        script.url = f"http://127.0.0.1:{server.server_address[1]}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield script
        finally:
            server.shutdown()
