"""A scripted server, on either API form, that has each conversation read some files and then answers.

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
from typing import Any, NamedTuple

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

    def reply(self, body: bytes, responses: bool) -> bytes:
        last = _CALL_ID.match(body, max(0, body.rfind(b"call_0")))
        done = int(last[1]) if last else 0
        self.asked(done)
        if done < self.reads:
            call = _Call(f"call_{done + 1:05}", self.tool, ('{"path"', ': "', str(done + 1), '.txt"}'))
            return _stream((_responses_call if responses else _chat_call)(call, len(body) // 4))
        self.endings.append(self._is_whole(json.loads(body)))
        return _stream((_responses_text if responses else _chat_text)(self.answer, len(body) // 4))

    def _is_whole(self, request: dict[str, Any]) -> bool:
        results = [str(m["content"]) for m in request.get("messages", ()) if m["role"] == "tool"]
        results += [str(item["output"]) for item in request.get("input", ()) if "output" in item]
        return len(results) == self.reads and all(
            line in result for number, result in enumerate(results, 1) for line in file_lines(number)
        )


class _Call(NamedTuple):
    id: str
    name: str
    pieces: Sequence[str]
    """Of its arguments."""


def _chat_call(call: _Call, tokens: int) -> list[str]:
    """Eight chunks: the role, five deltas, the finish reason and the usage."""
    opening = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}
    pieces: list[dict[str, Any]] = [opening, *({"function": {"arguments": piece}} for piece in call.pieces)]
    return _chat([{"tool_calls": [{"index": 0, **piece}]} for piece in pieces], "tool_calls", tokens)


def _chat_text(chunks: Sequence[str], tokens: int) -> list[str]:
    return _chat([{"content": chunk} for chunk in chunks], "stop", tokens)


def _chat(deltas: Sequence[dict[str, Any]], reason: str, tokens: int) -> list[str]:
    common = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": NAME}
    steps = [({"role": "assistant"}, None), *((delta, None) for delta in deltas), ({}, reason)]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]} for delta, finish in steps
    ]
    usage = {"prompt_tokens": tokens, "completion_tokens": 8, "total_tokens": tokens + 8}
    chunks.append({"choices": [], "usage": usage})
    return [*(f"data: {json.dumps(common | chunk)}\n\n" for chunk in chunks), "data: [DONE]\n\n"]


def _responses_call(call: _Call, tokens: int) -> list[str]:
    """Eight events: the response and its item each open and close, around four deltas."""
    item = {"type": "function_call", "id": f"fc_{call.id[-5:]}", "call_id": call.id, "name": call.name}
    whole = item | {"arguments": "".join(call.pieces)}
    return _responses(item | {"arguments": ""}, "function_call_arguments", call.pieces, whole, tokens)


def _responses_text(chunks: Sequence[str], tokens: int) -> list[str]:
    item: dict[str, Any] = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}
    whole = item | {"content": [{"type": "output_text", "text": "".join(chunks), "annotations": []}]}
    return _responses(item, "output_text", chunks, whole, tokens)


def _responses(
    empty: dict[str, Any], kind: str, pieces: Sequence[str], whole: dict[str, Any], tokens: int
) -> list[str]:
    response, first = {"id": "resp_1", "object": "response", "model": NAME}, {"output_index": 0}
    usage = {"input_tokens": tokens, "output_tokens": 8, "total_tokens": tokens + 8}
    events: list[tuple[str, dict[str, Any]]] = [
        ("created", {"response": response | {"status": "in_progress", "output": []}}),
        ("output_item.added", first | {"item": empty}),
        *((f"{kind}.delta", {**first, "item_id": empty["id"], "delta": piece}) for piece in pieces),
        ("output_item.done", first | {"item": whole}),
        ("completed", {"response": response | {"status": "completed", "output": [whole], "usage": usage}}),
    ]
    return [
        f"event: response.{name}\ndata: {json.dumps({'type': f'response.{name}', **fields})}\n\n"
        for name, fields in events
    ]


def _stream(events: Sequence[str]) -> bytes:
    return b"".join([_HEAD, *(b"%x\r\n%s\r\n" % (len(event), event.encode()) for event in (*events, ""))])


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
                while (line := self.rfile.readline()) and (body := self.rfile.read(self.content_length())):
                    self.wfile.write(script.reply(body, responses=b"/responses" in line))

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
