"""Veil's contract suite, less the tests that need tools."""

from veil.testing.contract import EngineContract


class TextOnly(EngineContract):
    test_tools_run_once_and_are_stored = None
    test_turns_add_up_also_in_a_fresh_runtime = None
    test_interrupt_in_a_tool = None
    test_steering_reaches_the_next_step = None
    test_images_in_prompts_and_results = None
    test_each_turn_is_charged_its_own_share = None


class TestPreset(TextOnly):
    def provider(self, model):
        return {"type": "acme-cli", "base_url": f"{model.url}/v1", "model": "acme-1"}


class TestEngine(TextOnly):
    def provider(self, model):
        return {"type": "acme-api", "base_url": f"{model.url}/v1", "model": "acme-1"}
