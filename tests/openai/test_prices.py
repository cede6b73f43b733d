"""Where a price comes from."""

import subprocess
import sys

import pytest

from veil.core.usage import Usage
from veil.settings.providers import ClaudeProvider, CodexProvider, OpenAIProvider, Prices
from veil_engines.prices import context_window, cost

STEP = Usage(input_tokens=1000, output_tokens=100, cached_tokens=400)
STATED = Usage(1000, 100, 400, cost_usd=7)


def test_the_settings_come_before_a_stated_cost_and_that_before_the_list():
    priced = OpenAIProvider(prices=Prices(input=10, output=100))
    assert cost(STATED, "gpt-4o", priced) == pytest.approx(0.02)
    assert cost(STATED, "gpt-4o", OpenAIProvider()) == 7
    assert cost(STEP, "gpt-4o", OpenAIProvider()) == pytest.approx((600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6)


def test_a_cli_has_the_prices_of_its_vendor():
    assert cost(STEP, "gpt-4o", CodexProvider()) == cost(STEP, "gpt-4o", OpenAIProvider())
    assert cost(STEP, "claude-sonnet-4-5", ClaudeProvider()) == pytest.approx((1800 + 120 + 1500) / 1e6)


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
import sys
from veil_engines.prices import OpenAIProvider, Usage, context_window, cost
local = OpenAIProvider(base_url="http://localhost:8080/v1")
print(cost(Usage(1, 1), "gpt-4o", local), context_window("gpt-4o", local), "genai_prices" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None None False\n"
