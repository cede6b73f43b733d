"""The contract suite on the three built-in engines, with the real `claude` and `codex` binaries."""

import pytest

pytest.register_assert_rewrite("veil.testing.contract")

from veil.testing.contract import EngineContract  # noqa: E402


class TestOpenAI(EngineContract):
    def provider(self, model):
        return model.provider("openai")


class TestOpenAIResponses(EngineContract):
    def provider(self, model):
        return model.provider("openai", api="responses")


class TestClaude(EngineContract):
    other_model = "claude-opus-4-6"

    def provider(self, model):
        return model.provider("claude-cli")


class TestCodex(EngineContract):
    other_model = "gpt-6-luna"

    def provider(self, model):
        return model.provider("codex-cli")
