"""What a model costs and how much it can read: from the settings, else from genai-prices' bundled data."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import anyio

from veil.core.usage import Usage
from veil.settings.providers import OpenAIProvider, Prices, Provider

if TYPE_CHECKING:
    from genai_prices import types

_VENDORS = {"claude-cli": "anthropic", "codex-cli": "openai"}
_Seller = tuple[str | None, str | None]
"""A vendor's id, or the URL of its API."""


@dataclass(frozen=True, slots=True)
class _Listing:
    seller: "types.Provider"
    model: "types.ModelInfo"
    exact: bool
    """False if `model` is only the nearest relative of the one that was asked for."""


async def load(provider: Provider) -> None:
    """Read the price list in a thread, if this provider may need it. Await it before the functions below."""
    if seller := _seller(provider):
        await anyio.to_thread.run_sync(_find, "", seller, abandon_on_cancel=True)


def priced(usage: Usage, model: str | None, provider: Provider) -> Usage:
    """One step with its cost: by the provider's `prices`, else as it was stated, else by list price.

    A model that the list lacks has the price of its nearest relative, and is marked `estimated`. The cost
    stays None if it is unknown, as it is for a local model and when no tokens were reported.
    """
    if not usage.input_tokens and not usage.output_tokens:
        return usage
    read = min(usage.cached_tokens, usage.input_tokens)
    written = min(usage.cache_write_tokens, usage.input_tokens - read)
    if provider.prices:
        return replace(usage, cost_usd=_by_settings(usage, read, written, provider.prices), estimated=False)
    if usage.cost_usd is not None or not (listing := _listing(model, provider)):
        return usage
    from genai_prices import Usage as Tokens

    tokens = Tokens(
        input_tokens=usage.input_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=usage.output_tokens,
    )
    total = float(listing.model.calc_price(tokens, listing.seller).total_price)
    # A model that is listed with no price would come out as free.
    return replace(usage, cost_usd=total, estimated=not listing.exact) if total else usage


def cost(usage: Usage, model: str | None, provider: Provider) -> float | None:
    return priced(usage, model, provider).cost_usd


def context_window(model: str | None, provider: Provider) -> int | None:
    """In tokens. None if it is unknown."""
    if provider.context_window:
        return provider.context_window
    listing = _listing(model, provider)
    return listing.model.context_window if listing and listing.exact else None


def _by_settings(usage: Usage, read: int, written: int, prices: Prices) -> float:
    return (
        (usage.input_tokens - read - written) * prices.input
        + read * (prices.input if prices.cached_input is None else prices.cached_input)
        + written * (prices.input if prices.cache_write is None else prices.cache_write)
        + usage.output_tokens * prices.output
    ) / 1e6


def _seller(provider: Provider) -> _Seller | None:
    if isinstance(provider, OpenAIProvider):
        # Every listed API is served over TLS, so a local server never costs the import.
        return (None, provider.base_url) if provider.base_url.startswith("https://") else None
    return (_VENDORS[provider.type], None) if provider.type in _VENDORS else None


def _listing(model: str | None, provider: Provider) -> _Listing | None:
    seller = _seller(provider)
    return _find(model.lower(), seller) if model and seller else None


@lru_cache(maxsize=256)
def _find(model: str, key: _Seller) -> _Listing | None:
    from genai_prices.data_snapshot import get_snapshot

    snapshot = get_snapshot()
    try:
        seller = snapshot.find_provider(None, *key)
    except LookupError:
        return None
    if listed := seller.find_model(model, all_providers=snapshot.providers):
        return _Listing(seller, listed, exact=True)
    makers = {seller.id, *(seller.fallback_model_providers or ())}  # Azure sells OpenAI's models
    models = [each for maker in snapshot.providers if maker.id in makers for each in maker.models]
    relative = _nearest(model, seller, models)
    return _Listing(seller, relative, exact=False) if relative else None


def _nearest(
    model: str, seller: "types.Provider", models: "list[types.ModelInfo]"
) -> "types.ModelInfo | None":
    """Of the same family: the most alike in name, then the latest that is no newer, then the dearest.

    So a tier that the list has never seen is priced like the dearest model of the latest version.
    """
    from genai_prices import Usage as Tokens

    family, words, version = _parts(model)
    if not version or "free" in words:
        return None
    sample = Tokens(input_tokens=10_000, output_tokens=1000)
    ranked = []
    for listed in models:
        its_family, its_words, its_version = _parts(listed.id)
        if its_family == family and its_version and (price := listed.calc_price(sample, seller).total_price):
            likeness = len(words & its_words), -max(len(its_words - words), 0 if words & its_words else 1)
            older = its_version <= version
            nearness = its_version if older else tuple(-number for number in its_version)
            ranked.append(((likeness, older, nearness, its_words == words, price), listed))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _parts(model: str) -> tuple[str, frozenset[str], tuple[int, ...]]:
    """`us.anthropic.claude-opus-5-6-20261101-v1:0` has the family claude, the word opus, the version 5.6."""
    name = re.sub(r"^.*/|^([a-z]+\.)+|\[.*|-v\d+:\d+$|[-@]20\d\d-?\d\d-?\d\d", "", model[:200])
    family, *rest = re.findall(r"\d+(?!\w)|(?<![^-_.:])[a-z]{1,12}(?=\d+(?:[-.]|$))|[a-z\d]+", name) or [""]
    words = frozenset(part for part in rest if not part.isdigit())
    return family, words, tuple(int(part) for part in rest if part.isdigit() and len(part) < 3)
