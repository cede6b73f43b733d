"""What `veil doctor` can learn about a provider from its list of models."""

from difflib import get_close_matches
from typing import Any

from veil.core.engine import Finding
from veil.core.errors import EngineError
from veil.settings.providers import OpenAIProvider
from veil_engines.openai.connection import Connection


async def examine(provider: OpenAIProvider, connection: Connection) -> list[Finding]:
    try:
        listing = await connection.get("models")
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
    return [server, _account(provider), _model(provider.model, _names(listing))]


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
    if {model, f"{model}:latest", f"models/{model}"}.intersection(names):
        return Finding("model", "ok", f"{model} is listed.")
    nearest = get_close_matches(model, names, 3) or names[:3]
    hint = f" It has {', '.join(nearest)}." if nearest else ""
    return Finding("model", "warning", f"The server does not list {model}.{hint}")
