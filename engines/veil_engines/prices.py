"""What a model costs and how much it can read: from the settings, else from genai-prices' bundled data."""

from functools import lru_cache
from typing import TYPE_CHECKING

from veil.core.usage import Usage
from veil.settings.providers import OpenAIProvider, Provider

if TYPE_CHECKING:
    from genai_prices import types

_VENDORS = {"claude-cli": "anthropic", "codex-cli": "openai"}


def cost(usage: Usage, model: str | None, provider: Provider) -> float | None:
    """One step's cost in US dollars: by the provider's `prices`, else as it was stated, else by list price.

    None if it is unknown, as it is when no tokens were reported.
    """
    if not usage.input_tokens and not usage.output_tokens:
        return usage.cost_usd
    cached = min(usage.cached_tokens, usage.input_tokens)
    if prices := provider.prices:
        cached_price = prices.input if prices.cached_input is None else prices.cached_input
        reading = (usage.input_tokens - cached) * prices.input + cached * cached_price
        return (reading + usage.output_tokens * prices.output) / 1e6
    if usage.cost_usd is not None or not (listing := _listing(model, provider)):
        return usage.cost_usd
    from genai_prices import Usage as Tokens

    seller, listed = listing
    tokens = Tokens(
        input_tokens=usage.input_tokens, cache_read_tokens=cached, output_tokens=usage.output_tokens
    )
    # A model that is listed with no price would come out as free.
    return float(listed.calc_price(tokens, seller).total_price) or None


def context_window(model: str | None, provider: Provider) -> int | None:
    """In tokens. None if it is unknown."""
    if provider.context_window:
        return provider.context_window
    listing = _listing(model, provider)
    return listing[1].context_window if listing else None


def _listing(model: str | None, provider: Provider) -> "tuple[types.Provider, types.ModelInfo] | None":
    if not model:
        return None
    if isinstance(provider, OpenAIProvider):
        # Every listed API is served over TLS, so a local server never costs the import.
        return _find(model, None, provider.base_url) if provider.base_url.startswith("https://") else None
    return _find(model, _VENDORS[provider.type], None) if provider.type in _VENDORS else None


@lru_cache(maxsize=256)
def _find(model: str, vendor: str | None, url: str | None) -> "tuple[types.Provider, types.ModelInfo] | None":
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, vendor, url)
    except LookupError:
        return None
