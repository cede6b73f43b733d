"""The engine `acme-api`: the least that an engine has to do."""

import json
from collections.abc import Sequence
from typing import Self

import httpx2

from veil.plugin import (
    Capabilities,
    EngineError,
    Finding,
    JsonObject,
    PluginProvider,
    ReasoningDelta,
    Said,
    Site,
    Stop,
    Text,
    TextDelta,
    Turn,
    Usage,
    Used,
    Watchdog,
    classify,
    quote,
)


class AcmeEngine:
    capabilities = Capabilities(images=False, tools=False)

    def __init__(self, settings: PluginProvider, site: Site) -> None:
        self._settings = settings
        self._url = (settings.model_extra or {}).get("base_url")
        if not isinstance(self._url, str):
            raise EngineError("unsupported", f"Give providers.{site.provider} a base_url.")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    async def check(self) -> Sequence[Finding]:
        return [Finding("address", "ok", str(self._url))]

    async def run(self, turn: Turn) -> Stop:
        watchdog = Watchdog(self._settings.idle_timeout)
        try:
            with watchdog.watching():
                async with (
                    httpx2.AsyncClient(timeout=None) as client,
                    client.stream("POST", f"{self._url}/chat/completions", json=_request(turn)) as response,
                ):
                    await _read(response, turn, watchdog)
        except (httpx2.HTTPError, ValueError) as error:
            raise EngineError("transient", f"Acme's server broke off: {error}") from error
        return "done"


def _request(turn: Turn) -> JsonObject:
    brief = turn.brief
    messages = [{"role": "system", "content": brief.system_prompt}]
    for message in turn.history():
        # Another engine may have called tools in this conversation. This one gets those as quotes.
        quoted = message.calls or message.results
        role, content = ("user", quote([message])) if quoted else (message.role, message.text)
        messages.append({"role": role, "content": content})
    effort = {"reasoning_effort": brief.effort} if brief.effort else {}
    return {"model": brief.model, "messages": messages, "stream": True, **effort}


async def _read(response: httpx2.Response, turn: Turn, watchdog: Watchdog) -> None:
    if response.is_error:
        error = json.loads(await response.aread()).get("error", {})
        raise EngineError(classify(response.status_code, error.get("code")), str(error.get("message")))
    answer, usage = "", Usage()
    async for line in response.aiter_lines():
        if line == "data: [DONE]":
            return await turn.emit(Said((Text(answer),)), Used(usage))
        if not line.startswith("data:"):
            continue
        watchdog.feed()
        chunk = json.loads(line[5:])
        delta = chunk["choices"][0]["delta"] if chunk.get("choices") else {}
        if thought := delta.get("reasoning_content"):
            await turn.emit(ReasoningDelta(thought))
        if text := delta.get("content"):
            answer += text
            await turn.emit(TextDelta(text))
        if counted := chunk.get("usage"):
            usage = Usage(counted["prompt_tokens"], counted["completion_tokens"])
    raise EngineError("transient", "Acme's server broke off.")
