"""A JSON-RPC client for `codex app-server`: one JSON object a line, over the child's stdio."""

import itertools
import json
import math
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import Process

from veil.core.errors import EngineError
from veil.core.messages import JsonObject
from veil.process.stdio import Tail
from veil_engines.child import decode, lines


class RpcRefused(EngineError):
    """The app-server answered a request with an error. It is still running."""

    def __init__(self, method: str, error: object) -> None:
        reason = error.get("message") if isinstance(error, dict) else error
        super().__init__("rejected", f"Codex refused {method}: {reason}")


class AppServerConnection:
    """Once the child has gone or spoken nonsense, every wait raises a `crashed` `EngineError`."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._ids = itertools.count(1)
        self._waiting: dict[int, anyio.Event] = {}
        self._replies: dict[int, JsonObject] = {}
        self._deliver, self._inbox = anyio.create_memory_object_stream[JsonObject](math.inf)
        self._writing = anyio.Lock(fast_acquire=True)
        self._failure = "Codex was stopped."
        self.alive = True
        self.stderr = Tail()

    async def listen(self) -> None:
        """Read the child's output until it ends. It raises nothing: those who wait get the failure."""
        assert self._process.stdout
        assert self._process.stderr
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.stderr.follow, self._process.stderr)
                try:
                    async for line in lines(self._process.stdout):
                        self._route(line)
                except EngineError as error:
                    self._failure = f"Codex failed. {error}"
                else:
                    with anyio.move_on_after(1):
                        await self._process.wait()
                    status = self._process.returncode
                    self._failure = f"Codex ended unexpectedly (exit status {status}). {self.stderr}".strip()
                tasks.cancel_scope.cancel()
        finally:
            self.alive = False
            self._deliver.close()
            for event in self._waiting.values():
                event.set()

    def close(self) -> None:
        self._inbox.close()

    async def request(self, method: str, **params: Any) -> JsonObject:
        """Raises `RpcRefused` if the answer is an error."""
        number = next(self._ids)
        answered = self._waiting[number] = anyio.Event()
        try:
            await self.send(id=number, method=method, params=params)
            if self.alive:
                await answered.wait()
        finally:
            del self._waiting[number]
            reply = self._replies.pop(number, None)
        if reply is None:
            raise EngineError("crashed", self._failure)
        if not isinstance(result := reply.get("result"), dict):
            raise RpcRefused(method, reply.get("error"))
        return result

    async def refuse(self, request: Any) -> None:
        """Answer a request of the app-server's with an error."""
        await self.send(id=request, error={"code": -32601, "message": "Veil does not allow this."})

    async def send(self, **message: Any) -> None:
        assert self._process.stdin
        # An escaped lone surrogate would make Codex drop the line without an answer.
        data = json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
        async with self._writing:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError):
                await self._process.stdin.send(data)  # `listen` reports a child that has gone

    async def receive(self) -> JsonObject:
        """The next notification or request from the app-server. A request has an `id`."""
        try:
            return await self._inbox.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            raise EngineError("crashed", self._failure) from None

    def _route(self, line: bytes) -> None:
        match decode(line) or {}:
            case {"method": str()} as message:
                self._deliver.send_nowait(message)
            case {"id": int(number)} as reply if number in self._waiting:
                self._replies[number] = reply
                self._waiting[number].set()
