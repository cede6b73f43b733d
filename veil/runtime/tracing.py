"""OpenTelemetry spans by the GenAI conventions, made from a session's events. Imported only when on."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.request import getproxies

import requests
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.util.types import AttributeValue

from veil.core.encoding import dumps
from veil.core.events import (
    AttemptStarted,
    Event,
    Recorded,
    ToolFinished,
    ToolStarted,
    TurnEnded,
    TurnStarted,
    Used,
)
from veil.core.messages import Message, ToolCall
from veil.core.tasks import Task
from veil.process.proxies import proxy_for
from veil.runtime.events import Published, Subscriber
from veil.settings.models import Telemetry
from veil.settings.providers import Provider

_FLUSH_SECONDS = 2
_VENDORS = {
    "claude-cli": "anthropic",
    "codex-cli": "openai",
    "claude": "anthropic",  # the names that detection gives
    "codex": "openai",
}
_VENDORS_BY_DOMAIN = {
    "anthropic.com": "anthropic",
    "azure.com": "azure.ai.openai",
    "amazonaws.com": "aws.bedrock",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "cohere.ai": "cohere",
    "deepseek.com": "deepseek",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "openrouter.ai": "openrouter",
    "perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
}


@contextmanager
def tracing(settings: Telemetry, providers: Mapping[str, Provider]) -> Iterator[Subscriber]:
    """Gives a subscriber for all sessions. Leaving the block sends what is left."""
    turns: dict[str, Span] = {}
    sessions: dict[str, _SessionSpans] = {}
    vendors = _VENDORS | {name: _vendor(provider) for name, provider in providers.items()}

    def hear(published: Published) -> None:
        id, event = published.session_id, published.event
        if isinstance(event, TurnStarted):
            sessions[id] = _SessionSpans(tracer, settings.capture_content, turns, vendors)
        if spans := sessions.pop(id, None) if isinstance(event, TurnEnded) else sessions.get(id):
            spans.hear(event)

    with _tracer(settings) as tracer:
        yield hear


def _vendor(provider: Provider) -> str:
    """By the conventions, a server that is not known goes by the maker of the API that it speaks."""
    host = str(getattr(provider, "base_url", "")).partition("://")[2].partition("/")[0].lower()
    known = (vendor for domain, vendor in _VENDORS_BY_DOMAIN.items() if host.endswith(domain))
    return next(known, _VENDORS.get(provider.type, provider.type))


class _ProxiedSession(requests.Session):
    """Keeps Veil's rule for proxies in place of that of `requests`."""

    def merge_environment_settings(self, url: Any, *args: Any, **options: Any) -> Any:
        proxy = proxy_for(url)
        found = super().merge_environment_settings(url, *args, **options)
        return {**found, "proxies": {"all": proxy} if proxy else {}}


@contextmanager
def _tracer(settings: Telemetry) -> Iterator[Tracer]:
    if not settings.endpoint and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        yield trace.get_tracer("veil")  # the program around Veil has set up its own export
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "veil"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    url = settings.endpoint and settings.endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    session = _ProxiedSession() if getproxies() else None  # any session replaces a credential provider's
    exporter = OTLPSpanExporter(url, timeout=_FLUSH_SECONDS, session=session)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield provider.get_tracer("veil")
    finally:
        provider.shutdown()


@dataclass(slots=True)
class _Attempt:
    span: Span
    provider: str
    model: str | None
    ended: int | None = None


class _SessionSpans:
    """A turn holds attempts, and an attempt holds steps and tools."""

    def __init__(
        self, tracer: Tracer, content: bool, turns: dict[str, Span], vendors: dict[str, str]
    ) -> None:
        self._tracer, self._content, self._turns, self._vendors = tracer, content, turns, vendors
        self._turn: Span | None = None
        self._earlier_attempts = 0
        self._attempts: list[_Attempt] = []
        self._tools: dict[str, Span] = {}
        self._idle_since = 0
        self._step: tuple[int, int] | None = None
        """When the model was asked and when it had replied. A CLI may count the step only later."""

    def hear(self, event: Event) -> None:
        now = time.time_ns()
        match event:
            case TurnStarted(task):
                self._begin(task)
            case _ if self._turn is None:
                pass
            case AttemptStarted(provider, model):
                if self._attempts:
                    self._attempts[-1].ended = now
                span = self._start(f"attempt {provider}", self._turn, self._model(provider, model))
                self._attempts.append(_Attempt(span, provider, model))
                self._idle_since, self._step = now, None
            case Recorded(message):
                self._recorded(message, now)
            case Used() if event.steps and self._attempts:
                self._count(event, now)
            case ToolStarted(call):
                self._tools[call.id] = self._tool(call)
            case ToolFinished(call, result):
                span = self._tools.pop(call.id) if call.id in self._tools else self._tool(call)
                if self._content:
                    span.set_attribute("gen_ai.tool.call.result", dumps(result.text))
                _finish(span, "tool_error" if result.is_error else None)
                self._idle_since = now
            case TurnEnded(task):
                self._end(self._turn, task)

    def _start(
        self,
        name: str,
        parent: Span | None,
        attributes: dict[str, AttributeValue],
        kind: SpanKind = SpanKind.INTERNAL,
        at: int | None = None,
    ) -> Span:
        context = trace.set_span_in_context(parent) if parent else None
        return self._tracer.start_span(name, context, kind, attributes, start_time=at)

    def _begin(self, task: Task) -> None:
        attributes: dict[str, AttributeValue] = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": task.agent,
            "gen_ai.conversation.id": task.session_id,
            "veil.task.id": task.task_id,
        }
        parent = self._turns.get(task.parent_id or "")
        self._turn = self._turns[task.task_id] = self._start(f"invoke_agent {task.agent}", parent, attributes)
        self._earlier_attempts, self._attempts = len(task.attempts), []

    def _recorded(self, message: Message, now: int) -> None:
        if message.role == "assistant" and self._step is None:
            self._step = self._idle_since, now
        if self._content and self._turn and message.role == "user" and not self._attempts:
            self._turn.set_attribute("gen_ai.input.messages", _said("user", message.text))

    def _count(self, used: Used, now: int) -> None:
        attempt = self._attempts[-1]
        asked, replied = self._step or (self._idle_since, now)
        attributes: dict[str, AttributeValue] = {
            **self._model(attempt.provider, attempt.model),
            "gen_ai.operation.name": "chat",
            "gen_ai.usage.input_tokens": used.usage.input_tokens,
            "gen_ai.usage.output_tokens": used.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": used.usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": used.usage.cache_write_tokens,
        }
        if used.model:
            attributes["gen_ai.response.model"] = used.model
        if used.usage.cost_usd is not None:
            attributes["veil.cost_usd"] = used.usage.cost_usd
            attributes["veil.cost_estimated"] = used.usage.estimated
        name = f"chat {attempt.model or ''}".strip()
        self._start(name, attempt.span, attributes, SpanKind.CLIENT, asked).end(replied)
        self._idle_since, self._step = now, None

    def _tool(self, call: ToolCall) -> Span:
        attributes: dict[str, AttributeValue] = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
        }
        if self._content:
            attributes["gen_ai.tool.call.arguments"] = dumps(call.arguments)
        parent = self._attempts[-1].span if self._attempts else self._turn
        return self._start(f"execute_tool {call.name}", parent, attributes)

    def _end(self, turn: Span, task: Task) -> None:
        outcomes = iter(task.attempts[self._earlier_attempts :])  # those that were skipped have no span
        for attempt in self._attempts:
            error = next(
                (o.error for o in outcomes if (o.provider, o.model) == (attempt.provider, attempt.model)),
                None,
            )
            _finish(attempt.span, error.kind if error else None, attempt.ended)
        while self._tools:
            _finish(self._tools.popitem()[1], None)
        turn.set_attribute("veil.task.status", task.status)
        if task.provider:
            turn.set_attributes(self._model(task.provider, task.model))
        if self._content and task.output is not None:
            text = task.output if isinstance(task.output, str) else dumps(task.output)
            turn.set_attribute("gen_ai.output.messages", _said("assistant", text))
        _finish(turn, task.error.kind if task.error else None)
        self._turn = None
        self._turns.pop(task.task_id, None)

    def _model(self, provider: str, model: str | None) -> dict[str, AttributeValue]:
        names = {"gen_ai.provider.name": self._vendors.get(provider, provider), "veil.provider": provider}
        return {**names, **({"gen_ai.request.model": model} if model else {})}


def _said(role: str, text: str) -> str:
    return dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])


def _finish(span: Span, error: str | None, at: int | None = None) -> None:
    """Only the kind of an error is recorded: its message may quote the conversation."""
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(at)
