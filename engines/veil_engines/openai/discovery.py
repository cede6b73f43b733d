"""What a server tells without spending tokens: its models and their context windows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from veil.core.engine import Brief, Finding
from veil.core.errors import EngineError
from veil.core.messages import JsonObject, Message, Text, ToolCall, ToolResult
from veil.settings.providers import OpenAIProvider
from veil_engines.openai.connection import ApiConnection
from veil_engines.openai.failures import RequestRefused

_SMALL = 16_000
_PATIENCE_SECONDS = 3
_LOAD_SECONDS = 600
_LISTED_AS = ("max_model_len", "context_length", "context_window", "max_context_length")
"""By vLLM, OpenRouter, Groq and Mistral."""
_HOW_TO_RAISE = {
    "Ollama": "Start Ollama with OLLAMA_CONTEXT_LENGTH=32768, or raise the context length in its app.",
    "LM Studio": "Load the model with a larger context length, as in `lms load --context-length 32768`.",
    "llama.cpp": "Start llama-server with --ctx-size 32768.",
    "vLLM": "Start vLLM with --max-model-len 32768.",
    "": "Choose a model with a larger one.",
}


@dataclass(frozen=True, slots=True)
class ServerWindow:
    """The context window that a server gives a model, which may be far less than the model could read."""

    tokens: int | None = None
    server: str = ""

    @property
    def truncates(self) -> bool:
        """It drops what does not fit, and reports no error."""
        return self.server in ("Ollama", "LM Studio")

    def warning(self) -> str | None:
        if self.tokens is None or self.tokens >= _SMALL:
            return None
        return f"The context window is only {self.tokens:,} tokens. {_HOW_TO_RAISE[self.server]}"


_found: dict[tuple[str, str | None], tuple[float, ServerWindow]] = {}
"""For all sessions of the process, with the time until which each holds."""


async def find_window(connection: ApiConnection, model: str | None, *, load: bool) -> ServerWindow:
    """Raises nothing. With `load`, Ollama is made to load the model, as it tells the window only then."""
    try:
        key = connection.address, model
    except EngineError:
        return ServerWindow()
    if key in _found and time.monotonic() < _found[key][0]:
        return _found[key][1]
    try:
        window = await _ask_for_window(connection, model, load)
    except EngineError as error:
        window = ServerWindow()
        if error.kind == "unavailable":  # not started yet
            return window
    awaits_loading = window.tokens is None and window.truncates and (window.server == "LM Studio" or not load)
    if not awaits_loading:
        _found[key] = time.monotonic() + (3600 if connection.is_hosted else 60), window
    return window


async def _ask_for_window(connection: ApiConnection, model: str | None, load: bool) -> ServerWindow:
    async def ask(path: str, post: JsonObject | None = None) -> JsonObject:
        try:
            answer = await connection.fetch(path, post, _LOAD_SECONDS if post else _PATIENCE_SECONDS)
        except RequestRefused:
            return {}
        return answer if isinstance(answer, dict) else {"data": answer}

    listed = _entry((await ask("models")).get("data"), model)
    if (tokens := _count(listed, *_LISTED_AS)) or connection.is_hosted:
        return ServerWindow(tokens, "vLLM" if "max_model_len" in listed else "")
    if isinstance(running := (await ask("/api/ps")).get("models"), list):
        if load and model and not _entry(running, model):
            await ask("/api/generate", {"model": model})
            running = (await ask("/api/ps")).get("models")
        return ServerWindow(_count(_entry(running, model), "context_length"), "Ollama")
    if tokens := _count((await ask("/props")).get("default_generation_settings"), "n_ctx"):
        return ServerWindow(tokens, "llama.cpp")
    if "state" in (studio := _entry((await ask("/api/v0/models")).get("data"), model)):
        return ServerWindow(_count(studio, "loaded_context_length"), "LM Studio")
    return ServerWindow()


def _entry(entries: Any, model: str | None) -> JsonObject:
    known = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    if model is None:
        return known[0] if len(known) == 1 else {}
    names = {name.lower() for name in _spellings(model)}
    return next((entry for entry in known if str(entry.get("id") or entry.get("name")).lower() in names), {})


def _spellings(model: str) -> set[str]:
    return {model, f"{model}:latest", f"models/{model}"}


def _count(entry: Any, *keys: str) -> int | None:
    values = (entry.get(key) for key in keys if isinstance(entry, dict))
    return next((value for value in values if isinstance(value, int) and value > 1), None)


class TruncationWatch:
    """Compares what a request holds with what the server says that it has read.

    Only what was added since the server's last count is estimated, so the error stays small.
    """

    def __init__(self) -> None:
        self.history_tokens = 0
        """An estimate for the latest request."""
        self._brief: Brief | None = None
        self._history: Sequence[Message] = ()
        self._brief_tokens = self._counted = self._uncounted = 0

    def before(self, brief: Brief, history: Sequence[Message], window: ServerWindow) -> None:
        """Raises an overflow if the server is sure to drop some of this request."""
        if brief != self._brief or history[: len(self._history)] != self._history:
            tools = (f"{tool.name}{tool.description}{tool.parameters}" for tool in brief.tools)
            self._brief_tokens = self._uncounted = sum(map(_estimate, (brief.system_prompt, *tools)))
            self._brief, self._history, self.history_tokens, self._counted = brief, (), 0, 0
        added = sum(map(_message_tokens, history[len(self._history) :]))
        self._history = history
        self.history_tokens += added
        self._uncounted += added
        if window.truncates and window.tokens and self._at_least > window.tokens:
            raise _truncated(window, "would drop")

    def after(self, counted: int, window: ServerWindow) -> str | None:
        """Raises an overflow if the server has dropped some. Gives a warning if it only seems so."""
        if window.truncates and window.tokens and counted:
            if counted < self._at_least and self._counted + self._uncounted > window.tokens:
                raise _truncated(window, "has dropped")
            self._counted, self._uncounted = counted, 0
        elif not window.tokens and 1024 <= counted < (self._brief_tokens + self.history_tokens) / 2:
            return (
                "The server counts less than half of what it is sent, so it may be dropping the rest. "
                "Raise its context window, and set the provider's context_window to match."
            )
        return None

    @property
    def _at_least(self) -> float:
        return self._counted + self._uncounted * 0.7


def _truncated(window: ServerWindow, verb: str) -> EngineError:
    problem = (
        f"{window.server} {verb} part of the conversation to fit its window of {window.tokens:,} tokens."
    )
    return EngineError("overflow", f"{problem} {_HOW_TO_RAISE[window.server]}", context_window=window.tokens)


def _message_tokens(message: Message) -> int:
    """Without images and reasoning, which servers count in their own ways or not at all."""
    texts = (part.text for part in message.parts if isinstance(part, Text | ToolResult))
    calls = (str(part.arguments) for part in message.parts if isinstance(part, ToolCall))
    return sum(map(_estimate, (*texts, *calls)))


def _estimate(text: str) -> int:
    return len(text) // 4 if text.isascii() else len(text.encode(errors="replace")) // 5


async def examine(provider: OpenAIProvider, connection: ApiConnection) -> list[Finding]:
    """The lines of `veil doctor`."""
    try:
        listing = await connection.fetch("models")
    except EngineError as error:
        if error.kind == "auth":
            return [Finding("login", "error", f"{error} Check the provider's api_key.")]
        if str(error).startswith(("HTTP 404", "HTTP 405")):
            text = f"{connection.address} lists no models. If requests fail, check that base_url ends in /v1."
            return [Finding("server", "warning", text), _account(provider)]
        return [Finding("server", "error", str(error))]
    if listing is None:
        return [Finding("server", "error", f"{connection.address} does not answer in JSON. Check base_url.")]
    server = Finding("server", "ok", f"{connection.address} answers.")
    window = _window(provider, await find_window(connection, provider.model, load=False))
    return [server, _account(provider), _model(provider.model, _names(listing)), *window]


def _window(provider: OpenAIProvider, window: ServerWindow) -> list[Finding]:
    if window.tokens is None:
        text = f"{window.server} tells the context window once the model is loaded. Its default may be 4,096."
        return [Finding("window", "ok", text)] if window.truncates else []
    if window.tokens < (provider.context_window or 0):
        text = f"context_window is set above the {window.tokens:,} tokens that the server gives."
        return [Finding("window", "warning", f"{text} {_HOW_TO_RAISE[window.server]}")]
    if warning := window.warning():
        return [Finding("window", "warning", warning)]
    return [Finding("window", "ok", f"The context window is {window.tokens:,} tokens.")]


def _account(provider: OpenAIProvider) -> Finding:
    if provider.api_key:
        return Finding("account", "ok", "The provider's api_key pays. Some servers verify it only in a turn.")
    if provider.headers or not provider.base_url.startswith("https://"):
        return Finding("account", "ok", "No api_key is sent.")
    text = 'No api_key is sent, whatever is exported. To use a key, set "api_key": "${NAME_OF_THE_VARIABLE}".'
    return Finding("account", "warning", text)


def _names(listing: Any) -> list[str]:
    entries = listing.get("data") if isinstance(listing, dict) else listing
    if not isinstance(entries, list):
        return []
    return [str(entry["id"]) for entry in entries if isinstance(entry, dict) and "id" in entry]


def _model(model: str | None, names: list[str]) -> Finding:
    if model is None:
        if len(names) == 1:
            return Finding("model", "ok", f"No model is set. The server has only {names[0]}.")
        return Finding("model", "warning", 'No model is set. Most servers need "model" in the settings.')
    if _spellings(model).intersection(names):
        return Finding("model", "ok", f"{model} is listed.")
    nearest = get_close_matches(model, names, 3) or names[:3]
    hint = f" It has {', '.join(nearest)}." if nearest else ""
    return Finding("model", "warning", f"The server does not list {model}.{hint}")
