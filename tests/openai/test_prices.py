"""Where a price comes from."""

import subprocess
import sys

import pytest

from veil.core.usage import Usage
from veil.settings.providers import ClaudeProvider, CodexProvider, OpenAIProvider, Prices
from veil_engines.prices import context_window, priced

STEP = Usage(input_tokens=1000, output_tokens=100, cached_tokens=400)
STATED = Usage(1000, 100, 400, cost_usd=7)


def cost(usage, model, provider):
    return priced(usage, model, provider).cost_usd


def test_the_settings_come_before_a_stated_cost_and_that_before_the_list():
    own = OpenAIProvider(prices=Prices(input=10, output=100))
    assert cost(STATED, "gpt-4o", own) == pytest.approx(0.02)
    assert cost(STATED, "gpt-4o", OpenAIProvider()) == 7
    assert cost(STEP, "gpt-4o", OpenAIProvider()) == pytest.approx((600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6)


def test_a_cli_has_the_prices_of_its_vendor():
    assert cost(STEP, "gpt-4o", CodexProvider()) == cost(STEP, "gpt-4o", OpenAIProvider())
    assert cost(STEP, "claude-sonnet-4-5", ClaudeProvider()) == pytest.approx((1800 + 120 + 1500) / 1e6)


def test_cache_writes_have_a_price_of_their_own():
    step = Usage(1000, 100, 400, cache_write_tokens=500)
    assert cost(step, "claude-sonnet-4-5", ClaudeProvider()) == pytest.approx((300 + 120 + 1875 + 1500) / 1e6)
    assert cost(step, "gpt-4o", OpenAIProvider()) == cost(STEP, "gpt-4o", OpenAIProvider())
    own = OpenAIProvider(prices=Prices(input=10, output=0, cached_input=1, cache_write=20))
    assert cost(step, None, own) == pytest.approx((1000 + 400 + 10_000) / 1e6)


OPENROUTER = OpenAIProvider(base_url="https://openrouter.ai/api/v1")
AZURE = OpenAIProvider(base_url="https://shop.openai.azure.com/openai/v1")


@pytest.mark.parametrize(
    ("model", "relative", "provider"),
    [
        ("claude-opus-5-6", "claude-opus-5-5", ClaudeProvider()),
        ("claude-opus-5-6[1m]", "claude-opus-5-5", ClaudeProvider()),
        ("claude-opus-5-6@20261101", "claude-opus-5-5", ClaudeProvider()),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5", ClaudeProvider()),
        ("claude-haiku-7", "claude-haiku-5-5", ClaudeProvider()),
        ("claude-saga-6", "claude-opus-5-5", ClaudeProvider()),
        ("gpt-7-luna", "gpt-6-luna", CodexProvider()),
        ("gpt-6.9-sol-2027-03-01", "gpt-6.2-sol", OpenAIProvider()),
        ("gpt-7", "gpt-6.3-astra", OpenAIProvider()),
        ("gpt-7-mini", "gpt-5.4-mini", AZURE),
        ("anthropic/claude-opus-5.6", "anthropic/claude-opus-5.5", OPENROUTER),
    ],
)
def test_a_model_that_the_list_lacks_is_estimated_by_its_nearest_relative(model, relative, provider):
    estimate, listed = priced(STEP, model, provider), priced(STEP, relative, provider)
    assert estimate.cost_usd == listed.cost_usd > 0
    assert estimate.estimated and not listed.estimated
    assert context_window(model, provider) is None


def test_local_and_free_models_get_no_estimate():
    for model in ("gpt-oss:20b", "qwen3-coder:30b", "llama3.2", "", "-"):
        assert cost(STEP, model, CodexProvider()) is cost(STEP, model, ClaudeProvider()) is None
    assert cost(STEP, "deepseek/deepseek-v9:free", OPENROUTER) is None


def test_unknown_is_not_free():
    assert cost(STEP, "no-such-model", OpenAIProvider()) is None
    assert cost(STEP, "gpt-4o", OpenAIProvider(base_url="https://gateway.example/v1")) is None
    assert cost(Usage(), "gpt-4o", OpenAIProvider(prices=Prices(input=1, output=1))) is None
    assert cost(STEP, "local", OpenAIProvider(prices=Prices(input=0, output=0))) == 0


def test_context_window():
    assert context_window("gpt-4o", OpenAIProvider()) == 128_000
    assert context_window("gpt-4o", OpenAIProvider(context_window=9)) == 9
    assert context_window(None, OpenAIProvider()) is None


def test_a_local_server_does_not_load_the_price_list():
    code = """
import anyio, sys
from veil_engines.prices import OpenAIProvider, Usage, context_window, load, priced
local = OpenAIProvider(base_url="http://localhost:8080/v1")
anyio.run(load, local)
print(priced(Usage(1, 1), "o3", local).cost_usd, context_window("o3", local), "genai_prices" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None None False\n"
