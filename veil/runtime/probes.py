"""`veil doctor --live`: a few real questions to one provider, outside any session and any project."""

import base64
import secrets
import struct
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import anyio

from veil.core.engine import Binding, Brief, Finding
from veil.core.errors import EngineError, ungrouped
from veil.core.events import Bound, EngineEvent, Said, Used
from veil.core.history import History
from veil.core.messages import Image, JsonObject, Message, ToolCall, ToolResult, user_message
from veil.core.tasks import TurnOptions
from veil.core.tools import ToolSpec, Verdict
from veil.gate.policy import Policy
from veil.runtime import router
from veil.runtime.compaction import reader_for
from veil.runtime.host import Host
from veil.runtime.router import Route
from veil.settings.loading import Configuration
from veil.store import usage
from veil.store.usage import Payer

_SECONDS = 180
_MOST_STEPS = 4
_TOOL = ToolSpec("probe_code", "Returns today's code.", {"type": "object", "properties": {}}, "internal")
_COLOURS = {"red": b"\xff\0\0", "green": b"\0\xb0\0", "blue": b"\0\0\xff", "yellow": b"\xff\xff\0"}


class _Conversation:
    """A `Turn` that is kept in memory, with one harmless tool."""

    def __init__(self, host: Host, route: Route, cwd: Path, guarded: bool) -> None:
        self.binding: Binding | None = None
        self.code = _code()
        self.brief = Brief(
            system_prompt="This is a connection test. Do just what is asked, and answer in a few words.",
            model=route.model,
            effort=route.effort,
            guarded=guarded,
        )
        self._host, self._route, self._cwd = host, route, cwd
        self._view = History(reader_for(route, host.engine(route, cwd).capabilities))
        self._messages: list[Message] = []
        self._journal: list[JsonObject] = []
        self._steps = 0

    async def ask(self, question: Message) -> str:
        """On a new engine each time, so that nothing but the CLI's own session carries over."""
        self._add(question)
        self._steps, start = 0, len(self._messages)
        with ungrouped(), anyio.move_on_after(_SECONDS):
            async with self._host.engine(self._route, self._cwd) as engine:
                await engine.run(self)
            return " ".join(message.text for message in self._messages[start:]).strip()
        raise EngineError("silent", f"No answer in {_SECONDS} s.")

    def _add(self, message: Message) -> None:
        self._messages.append(replace(message, seq=len(self._messages) + 1))

    def history(self) -> Sequence[Message]:
        return self._view.view(self._messages)

    def unseen(self) -> Sequence[Message]:
        return [m for m in self.history() if not self.binding or m.seq > self.binding.seen_seq]

    async def journal(self) -> Sequence[JsonObject]:
        return self._journal

    async def steering(self) -> Sequence[Message]:
        if self._steps >= _MOST_STEPS:
            raise EngineError("rejected", "The model kept calling tools.")
        return ()

    async def emit(self, *events: EngineEvent) -> None:
        route = self._route
        for event in events:
            match event:
                case Said() if event.parts:
                    self._add(Message("assistant", event.parts, route.provider, route.model, event.opaque))
                case Bound():
                    same = self.binding and self.binding.external_id == event.external_id
                    self._journal = [*(self._journal if same else ()), *event.entries]
                    self.binding = Binding(event.external_id, len(self._messages), event.state, True)
                case Used():
                    self._steps += event.steps
                    charge = replace(event, steps=0, model=event.model or route.model)
                    payer = Payer("doctor", "doctor", "doctor")
                    await self._host.database.run(usage.add, payer, route.provider, charge)

    async def call_tool(self, call: ToolCall) -> ToolResult:
        known = call.name == _TOOL.name
        return await self.observe(
            call, ToolResult(call.id, self.code if known else "No such tool.", not known)
        )

    async def authorize(self, call: ToolCall) -> Verdict:
        return Verdict(False, call.arguments, (await self.call_tool(replace(call, name=""))).text)

    async def observe(self, call: ToolCall, result: ToolResult) -> ToolResult:
        self._add(Message("tool", (result,)))
        return result


async def probe(host: Host, config: Configuration, name: str) -> list[Finding]:
    """Each probe passes only on an answer that the model could not have guessed. This spends tokens."""
    route, agent, redact = router.resolve(config, name), config.agent(), config.redactor()
    policy = Policy.of(config, agent, router.permission_mode(agent, TurnOptions(), route))
    reason = "it cannot run PreToolUse hooks" if policy.pre_hooks else policy.unguardable()
    with host.children.scratch() as cwd:
        capabilities = host.engine(route, cwd).capabilities
        if reason and not capabilities.gated:
            return [Finding("text", "error", f"Not run: it has tools that Veil cannot gate, and {reason}.")]

        def begin() -> _Conversation:
            return _Conversation(host, route, cwd, guarded=capabilities.gated)

        async def expect(topic: str, talk: _Conversation, question: Message, word: str, good: str) -> Finding:
            try:
                answer = await talk.ask(question)
            except EngineError as error:
                return Finding(topic, "error", redact(f"{error.kind}: {error}"))
            if word in answer.lower():
                return Finding(topic, "ok", good)
            return Finding(topic, "error", f"Expected {word!r}, and got {redact(answer)[:200]!r}.")

        talk, code = begin(), _code()
        findings = [
            await expect("text", talk, user_message(f"Repeat this code: {code}"), code, "It answers.")
        ]
        if findings[0].level == "error":
            return findings
        way = "its own session" if talk.binding else "the history that Veil sends, as it keeps no session"
        question = user_message("Which code did I give you?")
        findings.append(await expect("resume", talk, question, code, f"It remembers, through {way}."))
        if reader_for(route, capabilities).images:
            colour = secrets.choice(list(_COLOURS))
            question = user_message(
                "Name this image's colour in one English word.", _square(_COLOURS[colour])
            )
            findings.append(await expect("image", begin(), question, colour, "It sees images."))
        else:
            findings.append(Finding("image", "warning", "Not tried: it is not set up to take images."))
        if capabilities.tools:
            talk = begin()
            talk.brief = replace(talk.brief, tools=(_TOOL,))
            question = user_message(f"Call the tool {_TOOL.name}, and repeat the code that it returns.")
            findings.append(await expect("mcp", talk, question, talk.code, "It calls Veil's tools."))
        else:
            findings.append(Finding("mcp", "warning", "Not tried: it is not set up to take Veil's tools."))
    return findings


def _code() -> str:
    return f"veil-{secrets.token_hex(3)}"


def _square(pixel: bytes, side: int = 64) -> Image:
    """A PNG of one colour."""
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress((b"\0" + pixel * side) * side),
        b"IEND",
    )
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return Image("image/png", base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode())
