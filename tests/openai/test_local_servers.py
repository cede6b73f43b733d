"""The window that a server really gives, and what is done when it is too small."""

import pytest

from veil.core.engine import Site
from veil.settings.providers import OpenAIProvider
from veil.testing import End
from veil_engines.openai.engine import OpenAIEngine

PAGES = {
    "vLLM": ({"/v1/models": {"data": [{"id": "scripted", "max_model_len": 8192}]}}, "--max-model-len"),
    "OpenRouter": ({"/v1/models": {"data": [{"id": "scripted", "context_length": 8192}]}}, "larger one"),
    "Ollama": ({"/api/ps": {"models": [{"name": "scripted:latest", "context_length": 8192}]}}, "OLLAMA_CON"),
    "llama.cpp": ({"/props": {"default_generation_settings": {"n_ctx": 8192}}}, "--ctx-size"),
    "LM Studio": (
        {"/api/v0/models": {"data": [{"id": "scripted", "state": "loaded", "loaded_context_length": 8192}]}},
        "lms load",
    ),
}


@pytest.mark.parametrize(("pages", "advice"), PAGES.values(), ids=PAGES)
async def test_the_window_is_asked_of_the_server(model, project, children, pages, advice):
    model._rules.page = pages.get
    async with OpenAIEngine(OpenAIProvider(**model.provider()), Site("a", project, children)) as engine:
        assert await engine.context_window(None) == 8192
        finding = (await engine.check())[-1]
    assert finding.level == "warning" and "8,192" in finding.text and advice in finding.text
    assert model.requests == []


async def test_ollama_is_never_left_to_drop_the_conversation(serve, run, notices):
    model = serve(vendor="ollama")
    task, _ = await run("word " * 4000)
    assert task.error.kind == "overflow" and "OLLAMA_CONTEXT_LENGTH" in task.error.message
    assert "only 4,096 tokens" in notices[0]
    assert not any(seen.tools for seen in model.requests)


async def test_a_reply_to_a_conversation_that_was_cut_is_not_used(serve, run):
    serve(["From half of it.", End(input_tokens=900)], vendor="ollama", window=20_000)
    task, messages = await run("word " * 17_000)
    assert "Ollama has dropped part" in task.attempts[0].error.message
    assert not any(message.role == "assistant" and not message.partial for message in messages)


async def test_an_unknown_server_that_counts_too_little_gets_a_warning(serve, run, notices):
    serve(["Done.", End(input_tokens=2048)])
    task, _ = await run("word " * 8000)
    assert task.output == "Done." and "may be dropping the rest" in notices[0]


async def test_a_request_over_the_tokens_per_minute_is_an_overflow(serve, run):
    serve(vendor="groq", window=6000)
    assert (await run("word " * 8000))[0].attempts[0].error.kind == "overflow"
