"""`veil doctor --live`: a few real questions to one provider, outside any session and any project."""

import secrets
from functools import partial
from io import BytesIO
from pathlib import Path

import anyio

from veil.core import images
from veil.core.engine import Brief, Capabilities, Finding
from veil.core.errors import EngineError
from veil.core.messages import Image, Message, ToolCall, ToolResult, user_message
from veil.core.tasks import TurnOptions
from veil.core.tools import ToolSpec
from veil.gate.policy import Policy
from veil.runtime import routing
from veil.runtime.conversation.compaction import audience_of
from veil.runtime.conversation.side_question import Exchange
from veil.runtime.host import Host
from veil.runtime.routing import Route
from veil.settings.loading import Configuration
from veil.store.usage import Payer

_SECONDS = 180
_TOOL = ToolSpec("probe_code", "Returns today's code.", {"type": "object", "properties": {}}, "internal")
_COLOURS = ("red", "green", "blue", "yellow")


class _Conversation:
    """Its one tool, if it is offered, returns `code`."""

    def __init__(
        self,
        host: Host,
        route: Route,
        cwd: Path,
        capabilities: Capabilities,
        tools: tuple[ToolSpec, ...] = (),
    ) -> None:
        self.code = _code()
        self._host, self._route, self._cwd = host, route, cwd
        brief = Brief(
            system_prompt="This is a connection test. Do just what is asked, and answer in a few words.",
            tools=tools,
            model=route.model,
            effort=route.effort,
            guarded=capabilities.gated,
        )
        self.exchange = Exchange(brief, audience_of(route, capabilities), self._answer)

    async def ask(self, question: Message) -> str:
        """On a new engine each time, so that nothing but the CLI's own session carries over."""
        engine, payer = await self._host.engine(self._route, self._cwd), Payer("doctor", "doctor", "doctor")
        with anyio.move_on_after(_SECONDS):
            replies = await self.exchange.ask(engine, question, self._host.database, payer)
            return " ".join(message.text for message in replies).strip()
        raise EngineError("silent", f"No answer in {_SECONDS} s.")

    def _answer(self, call: ToolCall) -> ToolResult:
        known = call.name == _TOOL.name
        return ToolResult(call.id, self.code if known else "No such tool.", not known)


async def probe(host: Host, config: Configuration, name: str) -> list[Finding]:
    """Each probe passes only on an answer that the model could not have guessed. This spends tokens."""
    route, agent, redact = routing.resolve(config, name), config.agent(), config.redactor()
    policy = Policy.of(config, agent, routing.permission_mode(agent, TurnOptions(), route))
    reason = "it cannot run PreToolUse hooks" if "PreToolUse" in agent.hooks else policy.unguardable()
    with host.children.scratch() as cwd:
        capabilities = (await host.engine(route, cwd)).capabilities
        if reason and not capabilities.gated:
            return [Finding("text", "error", f"Not run: it has tools that Veil cannot gate, and {reason}.")]

        begin = partial(_Conversation, host, route, cwd, capabilities)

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
        way = (
            "its own session"
            if talk.exchange.binding
            else "the history that Veil sends, as it keeps no session"
        )
        question = user_message("Which code did I give you?")
        findings.append(await expect("resume", talk, question, code, f"It remembers, through {way}."))
        if audience_of(route, capabilities).images:
            colour = secrets.choice(_COLOURS)
            question = user_message("Name this image's colour in one English word.", _square(colour))
            findings.append(await expect("image", begin(), question, colour, "It sees images."))
        else:
            findings.append(Finding("image", "warning", "Not tried: it is not set up to take images."))
        if capabilities.tools:
            talk = begin((_TOOL,))
            question = user_message(f"Call the tool {_TOOL.name}, and repeat the code that it returns.")
            findings.append(await expect("mcp", talk, question, talk.code, "It calls Veil's tools."))
        else:
            findings.append(Finding("mcp", "warning", "Not tried: it is not set up to take Veil's tools."))
    return findings


def _code() -> str:
    return f"veil-{secrets.token_hex(3)}"


def _square(colour: str) -> Image:
    from PIL import Image as pillow

    file = BytesIO()
    pillow.new("RGB", (64, 64), colour).save(file, "PNG")
    return images.encode(file.getvalue())
